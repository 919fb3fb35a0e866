"""What kgen and a run of the script tell each other."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kgen.cases.case import Case

if TYPE_CHECKING:
    from kgen.adopt.sites import Findings

RESULT = "result.pickle"  # In a run's scratch folder.


class Place(NamedTuple):
    file: Path
    line: int

    def __str__(self) -> str:
        here = Path.cwd()
        if "site-packages" in self.file.parts:
            here = Path(*self.file.parts[: self.file.parts.index("site-packages") + 1])
        shown = self.file.relative_to(here) if self.file.is_relative_to(here) else self.file
        return f"{shown.as_posix()}:{self.line}"


class Job(NamedTuple):
    script: str
    args: tuple[str, ...]
    swap_module: str  # The name by which the script would import swap.py.
    scratch: Path
    patched: dict[Path, bytes] | None = None  # The second run's sources.
    dtype: str = ""  # That of the first run's products.


@dataclass
class Product:
    """The calls that one line makes with one weight."""

    op: str
    module: str  # The name of the innermost module that was running.
    weight: str | None  # The parameter's name.
    stack: list[tuple[Place, str]]  # From the innermost line, each with the module that it called.
    columns: int
    dtype: str
    flops: int = 0
    rows: set[int] = field(default_factory=set)
    next_op: str = ""  # The first that does arithmetic on its result.
    loss: str = ""  # The loss that its result reached.

    @property
    def place(self) -> Place:
        return self.stack[0][0]


@dataclass
class Step:
    """What both runs must agree on. The tensors are samples, each with its whole one's size."""

    start: list[float] = field(default_factory=list)  # Sums of the weights and of the inputs.
    loss: float | None = None
    tensors: dict[str, tuple[Any, int]] = field(default_factory=dict)
    has_backward: bool = False  # The tensors are gradients, or else the first call's results.
    device: str = "cpu"


@dataclass
class Observation:
    """Of the first run."""

    step: Step
    models: list[tuple[str, Place, str]]  # Each class's name, its line, and its parameters' dtype.
    products: list[Product]
    lines: set[Place]  # Of the user's, under which an op ran.
    dtype: str
    findings: "Findings"
    places: dict[str, Place]  # Of the forward of each site, and of each module that is skipped.
    was_compiled: bool
    has_autocast: bool
    is_quantised: bool  # By transformers.


@dataclass
class Outcome:
    """What became of some calls in the second run."""

    counts: Counter[tuple[str, str | None]] = field(default_factory=Counter)  # By kind and reason.
    cases: list[tuple[str, Case | None]] = field(default_factory=list)  # Each after its kind.
    weights: set[str] = field(default_factory=set)  # The parameters that kernels took.
    owners: list[str] = field(default_factory=list)  # The modules that the calls were for.

    @property
    def fused(self) -> list[str]:
        return [kind for kind, reason in self.counts if reason is None]

    @property
    def reason(self) -> str | None:
        return next((reason for (_, reason), _ in self.counts.most_common() if reason), None)


@dataclass
class Trial:
    """Of the second run."""

    step: Step
    of_swap: Outcome
    of_edits: dict[tuple[Place, str], Outcome]  # By the patched line, and the method of `fused`.


class Failure(NamedTuple):
    message: str
