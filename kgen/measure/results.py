"""What was measured, and its summary for each suite."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import geometric_mean

from kgen.cases.jobs import Job


@dataclass(frozen=True)
class Timing:
    """One pair. Each baseline has its own reading of our time."""

    baseline: str
    baseline_us: float
    kgen_us: float
    whole_call: bool = True  # Otherwise the job's FLOPs and bytes say nothing about this time.
    unit: str = "us"  # Of both readings. A suite may hold memory in MB instead.

    @property
    def ratio(self) -> float:
        return self.baseline_us / self.kgen_us


@dataclass
class Result:
    job: Job
    timings: list[Timing] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True)
class Summary:
    suite: str
    baseline: str
    ratios: tuple[float, ...]
    worst_case: str

    @property
    def mean(self) -> float:
        return geometric_mean(self.ratios)

    @property
    def worst(self) -> float:
        return min(self.ratios)


def summarise(results: Iterable[Result]) -> list[Summary]:
    """One for each suite and baseline, in the order in which they were measured."""
    groups: dict[tuple[str, str], list[tuple[float, str]]] = defaultdict(list)
    for result in results:
        for timing in result.timings:
            groups[result.job.suite, timing.baseline].append((timing.ratio, result.job.label))
    return [
        Summary(suite, baseline, tuple(ratio for ratio, _ in cases), min(cases)[1])
        for (suite, baseline), cases in groups.items()
    ]


def describe(error: BaseException) -> str:
    """One line. Triton's compile errors keep their cause for the last, after the source."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" ^")] or [""]
    ends = dict.fromkeys((lines[0], lines[-1]))
    return f"{type(error).__name__}: {' ... '.join(end[:300] for end in ends)}"
