"""A scratch copy of a module, whose table is replaced so that it runs one candidate at a time.

A candidate thus takes the very path that it will take once it is written into the module.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from kgen.cases.jobs import Job, Target
from kgen.codegen import tuned_table
from kgen.codegen.render import formatted, render_module
from kgen.measure.contenders import contender, load_module, step
from kgen.measure.inputs import make_grad, make_inputs
from kgen.runtime.planner.problems import _coarse
from kgen.runtime.planner.tiles import _Tile
from kgen.runtime.planner.tuned import _Tuned
from kgen.runtime.tools import _choosing, _recording, _retune
from kgen.spec.tuning import BY_TORCH, Entry, Product, Schedule, Tile
from kgen.spec.tuning_rules import misfit, why_not_aten
from kgen.spec.variant import Spec


@dataclass(frozen=True)
class Trial(Target):
    entries: tuple[Entry, ...] = ()

    def function(self, module: ModuleType) -> Callable[..., Any]:
        call = super().function(module)
        table = tuple(_Tuned(**tuned_table.row(entry)) for entry in self.entries)

        def steered(**arguments: Any) -> Any:
            _retune(module, table)
            return call(**arguments)

        return steered


@dataclass(frozen=True)
class Task:
    """One of the products in a job. The whole job is checked and timed for it."""

    job: Job
    product: Product
    problem: Any  # The module's own `_Problem`.
    cost: Callable[[Any, Any], float]  # Its cost model, from that and a schedule.
    tiles: tuple[Tile, ...]  # What the planner chooses among,
    planned: Schedule  # and what it chose.

    @property
    def shared(self) -> int:
        """The bytes of shared memory in an SM."""
        return int(self.problem.gpu.shared)

    def entry(self, schedule: Schedule) -> Entry:
        return Entry(self.product, range(self.product.m, _coarse(self.problem.m) + 1), schedule)

    def trying(self, schedule: Schedule | None) -> Job:
        """The job with this product on `schedule`, or on the planner's own for None."""
        return steer(self.job, {self: schedule} if schedule else {})

    def fitted(self, tile: Tile) -> Tile | None:
        """With the stages that fit its share of an SM, or None if this GPU cannot run it."""
        gpu = self.problem.gpu._replace(shared=self.shared // tile.per_sm)
        found = self.problem._replace(gpu=gpu).fitted(_own([tile]))
        return next(map(_stored_tile, found), None)

    def ranked(self, *groups: Sequence[Tile]) -> list[Schedule]:
        """The planner's ways to use each group of tiles, by its cost model and the best first."""
        found = [each for tiles in groups for each in self.problem.schedules(_own(tiles))]
        schedules = []
        for each in sorted(found, key=lambda each: self.cost(self.problem, each)):
            with suppress(ValueError):  # A header could not hold it.
                if not misfit(self.job.spec, self.entry(schedule := _stored(each))):
                    schedules.append(schedule)
        return schedules


def write_trial(spec: Spec, folder: Path) -> Trial:
    """It is one file even for a --shared module, whose planner and kernels are the same."""
    path, spec = folder / f"{spec.name}.py", replace(spec, shared=False, tuning=())
    # Only a tuned module has a table, and only one with such an entry can call torch.
    anything = Product("interpreter", 1, "half", "NN", True, 2, False, 1, 1, 1, 1)
    tile = Tile(16, 32, 32, 1, 2, 1, False, False)
    schedule = Schedule(tile) if why_not_aten(spec) else BY_TORCH
    tuned = replace(spec, tuning=(Entry(anything, range(1, 2), schedule),))
    path.write_text(formatted(render_module(tuned)), encoding="utf-8")
    return Trial(path, spec)


def steer(job: Job, schedules: Mapping[Task, Schedule]) -> Job:
    entries = tuple(task.entry(schedule) for task, schedule in schedules.items())
    return replace(job, target=Trial(job.target.path, job.spec, entries))


def find_tasks(job: Job) -> list[Task]:
    """Calls the module with its launches switched off, and notes what it plans."""
    module = load_module(job.target.path)
    tasks = []

    def note(product: Any, planned: Any) -> Any:
        # With no schedule, a quantised weight is widened, and a plain product follows.
        if planned and product.is_tunable:
            offered = tuple(map(_stored_tile, product.tiles))
            kind = _stored_product(product)
            tasks.append(Task(job, kind, product.problem, product.cost, offered, _stored(planned)))
        return planned

    with _choosing(module, note), _recording(module, lambda *launch: None, run=False):
        step(contender(job, job.target), make_inputs(job, seed=None), make_grad(job, seed=None))
    return tasks


def _own(tiles: Iterable[Tile]) -> list[_Tile]:
    return [_Tile(*astuple(tile)) for tile in tiles]


def _stored_product(product: Any) -> Product:
    problem, a, b = product.problem, product.a.view, product.b.view
    kind = problem.gpu.arch, problem.gpu.sms, problem.math, product.layout, problem.aligned
    epilogue = problem.epilogue_bytes, problem.epilogue_loads
    batch, (m, k) = len(a) if a.dim() == 3 else 0, a.shape[-2:]
    return Product(*kind, *epilogue, batch=batch, m=m, n=b.shape[-1], k=k)


def _stored(schedule: Any) -> Schedule:
    tail = _stored_tile(schedule.tail) if schedule.tail else None
    return Schedule(_stored_tile(schedule.tile), schedule.slices, tail)


def _stored_tile(tile: Any) -> Tile:
    return Tile(*(getattr(tile, field.name) for field in fields(Tile)))
