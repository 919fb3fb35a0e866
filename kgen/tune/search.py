"""Checks and times one product's candidates, and finds whether any beats the planner."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from statistics import median, stdev

import torch

from kgen.cases.jobs import Job
from kgen.measure import timing
from kgen.measure.accuracy import WrongResult, check
from kgen.measure.contenders import RESULT, contender, step
from kgen.measure.inputs import Tensors, make_grad, make_inputs, make_sets
from kgen.measure.results import describe
from kgen.spec.tuning import BY_TORCH, Schedule
from kgen.tune.trial import Task, steer

FINALISTS = 3
LEAST_NOISE = 0.01  # Two graphs of the same kernels can differ steadily, by where memory lies.

# New inputs for each check: else a result could be right by what the last one left in memory.
_seeds = count(1000)


class OtherBits(Exception):
    """A batch-invariant module's candidate differs from the planner's choice."""


@dataclass(frozen=True)
class Duel:
    """A candidate, timed in turns with the planner's own choice."""

    schedule: Schedule
    us: float
    ratio: float  # The planner's time over the candidate's.
    noise: float

    @property
    def wins(self) -> bool:
        return self.ratio > 1 + self.noise

    @property
    def merit(self) -> float:
        """torch must beat the best kernel by more than the noise, too."""
        return self.ratio - self.noise * (self.schedule == BY_TORCH)


@dataclass
class Finding:
    tried: int = 0
    dropped: dict[Schedule, str] = field(default_factory=dict)  # With the error of each.
    best: Duel | None = None
    winner: Schedule | None = None


def search(
    task: Task,
    candidates: Sequence[Schedule],
    seeded: Sequence[Schedule],
    errors: Mapping[Job, str],
    advance: Callable[[], None],
) -> Finding:
    """Glances at every candidate, and then times the best few and the `seeded` ones in pairs."""
    verify(task.trying(None))
    finding, sets = Finding(len(candidates)), make_sets(task.job)

    def calls(schedule: Schedule | None) -> timing.Calls:
        job = task.trying(schedule)
        return [partial(step, contender(job, job.target), *each) for each in sets]

    def passes(schedule: Schedule, test: Callable[[Schedule], object]) -> bool:
        try:
            test(schedule)
            return True
        except Exception as error:
            finding.dropped[schedule] = describe(error)
        gc.collect()  # A traceback's cycles hold on to tensors and graphs.
        return False

    glances: dict[Schedule, float] = {}
    duels: list[Duel] = []

    def screen(schedule: Schedule) -> None:
        verify(task.trying(schedule))
        glances[schedule] = timing.glance(calls(schedule))

    def confirm(schedule: Schedule) -> None:
        duels.append(judge(schedule, timing.read_pair(calls(None), calls(schedule))))

    def verify_uncut(schedule: Schedule) -> None:
        """At another M in its range, a winner's tile may run with no slices."""
        if schedule.slices > 1:
            verify(task.trying(Schedule(schedule.tile)))

    for schedule in candidates:
        # A kernel that faulted in a worker would take this process's CUDA context down too.
        if error := errors.get(task.trying(schedule)):
            finding.dropped[schedule] = error
        else:
            passes(schedule, screen)
        advance()
    for rank, schedule in enumerate(sorted(glances, key=glances.__getitem__)):
        if rank < FINALISTS or schedule in seeded:
            passes(schedule, confirm)
    for duel in sorted(duels, key=lambda duel: (duel.wins, duel.merit), reverse=True):
        if not duel.wins or passes(duel.schedule, verify_uncut):
            finding.best, finding.winner = duel, duel.schedule if duel.wins else None
            break
    if finding.dropped:  # If a fault has ruined the GPU's context, nothing was learned.
        verify(task.trying(None))
    return finding


def judge(schedule: Schedule, readings: timing.Readings) -> Duel:
    """The noise is three standard errors of the rounds' ratios."""
    ratios = [planner / candidate for planner, candidate in zip(*readings, strict=True)]
    noise = max(LEAST_NOISE, 3 * stdev(ratios) / len(ratios) ** 0.5)
    return Duel(schedule, median(readings[1]), median(ratios), noise)


def verify(job: Job) -> None:
    """Raises unless the result is right and, where that is promised, has the planner's bits."""
    seed = next(_seeds)
    inputs = make_inputs(job, seed), make_grad(job, seed)
    ours = partial(step, contender(job, job.target))
    check(job, ours, *inputs)
    if job.spec.batch_invariant and job != (planned := steer(job, {})):
        got, expected = ours(*inputs), step(contender(planned, planned.target), *inputs)
        if not _same_bits(got, expected, [RESULT, *job.spec.op.operands]):
            raise OtherBits("its bits differ from the planner's")


def reason(error: str) -> str:
    """Why a candidate was dropped, in a few words."""
    reasons = {
        "OutOfResources": "did not fit",
        "OutOfMemoryError": "did not fit",
        WrongResult.__name__: "gave a wrong result",
        OtherBits.__name__: "gave other bits",
    }
    return reasons.get(error.partition(":")[0], "failed to compile or run")


def _same_bits(got: Tensors, expected: Tensors, names: Sequence[str]) -> bool:
    """Only `names` count, since a broadcast input's gradient is summed by atomic adds."""
    return all(
        torch.equal(*(each[name].flatten().view(torch.uint8) for each in (got, expected)))
        for name in names
        if name in got
    )
