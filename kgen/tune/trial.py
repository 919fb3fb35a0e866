"""A scratch copy of a module, whose table is swapped so that it runs one candidate at a time.

A candidate thus takes the very path that it will take once it is written into the module.
This is the only file of kgen that knows a module's private names.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from kgen.cases.jobs import Job, Target
from kgen.codegen import tuned_table
from kgen.codegen.render import formatted, render_module
from kgen.measure.contenders import contender, load_module, step
from kgen.measure.inputs import make_grad, make_inputs
from kgen.spec.tuning import BY_TORCH, Entry, Product, Schedule, Tile
from kgen.spec.tuning_rules import misfit, why_not_aten
from kgen.spec.variant import Spec
from kgen.tune.ranges import Coarse


@dataclass(frozen=True)
class Trial(Target):
    entries: tuple[Entry, ...] = ()

    @property
    def coarse(self) -> Coarse:
        coarse: Coarse = load_module(self.path)._coarse
        return coarse

    def function(self, module: ModuleType) -> Callable[..., Any]:
        call = super().function(module)
        table = tuple(module._Tuned(**tuned_table.row(entry)) for entry in self.entries)

        def steered(**arguments: Any) -> Any:
            if table != module._TUNED:
                vars(module).update(_TUNED=table)
                module._machine.plans.clear()
            return call(**arguments)

        return steered


@dataclass(frozen=True)
class Task:
    """One of the products in a job. The whole job is checked and timed for it."""

    job: Job
    product: Product
    problem: Any  # The module's own `_Problem`.
    tiles: tuple[Tile, ...]  # What the planner chooses among,
    planned: Schedule  # and what it chose.

    @property
    def shared(self) -> int:
        """The bytes of shared memory in an SM."""
        return int(self.problem.gpu.shared)

    def entry(self, schedule: Schedule) -> Entry:
        return Entry(self.product, range(self.product.m, self.problem.m + 1), schedule)

    def trying(self, schedule: Schedule | None) -> Job:
        """The job with this product on `schedule`, or on the planner's own for None."""
        return steer(self.job, {self: schedule} if schedule else {})

    def fitted(self, tile: Tile) -> Tile | None:
        """With the stages that fit its share of an SM, or None if this GPU cannot run it."""
        gpu = self.problem.gpu._replace(shared=self.shared // tile.per_sm)
        found = self.problem._replace(gpu=gpu).fitted(self._own([tile]))
        return next(map(_stored_tile, found), None)

    def ranked(self, *groups: Sequence[Tile]) -> list[Schedule]:
        """The planner's ways to use each group of tiles, by its cost model and the best first."""
        cost = getattr(type(self.problem), "cost", load_module(self.job.target.path)._cost)
        found = [each for tiles in groups for each in self.problem.schedules(self._own(tiles))]
        schedules = []
        for each in sorted(found, key=lambda each: cost(self.problem, each)):
            with suppress(ValueError):  # A header could not hold it.
                if not misfit(self.job.spec, self.entry(schedule := _stored(each))):
                    schedules.append(schedule)
        return schedules

    def _own(self, tiles: Iterable[Tile]) -> list[Any]:
        module = load_module(self.job.target.path)
        return [module._Tile(*astuple(tile)) for tile in tiles]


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
    products, tasks, choose = list[Product](), list[Task](), module._choose

    def look_up(problem: Any, a: Any, b: Any) -> None:
        layout = "".join("T" if module._is_transposed(x) else "N" for x in (a, b))
        kind = getattr(problem, "math", "half"), layout, problem.aligned
        epilogue = problem.epilogue_bytes, problem.epilogue_loads
        batch, (m, k), n = len(a) if a.dim() == 3 else 0, a.shape[-2:], b.shape[-1]
        gpu = problem.gpu
        products.append(Product(gpu.arch, gpu.sms, *kind, *epilogue, batch=batch, m=m, n=n, k=k))

    def note(problem: Any, tiles: Any = None, **options: Any) -> Any:
        tiles = tiles or module._TILES
        planned = choose(problem, tiles, **options)
        offered = tuple(map(_stored_tile, tiles))
        tasks.append(Task(job, products.pop(), problem, offered, _stored(planned)))
        return planned

    def note_narrow(problem: Any, wide: Any) -> Any:
        product, planned = products.pop(), choose_narrow(problem, wide)
        if planned:  # Otherwise the weight is widened, and a plain product follows.
            offered = tuple(map(_stored_tile, module._NARROW_TILES))
            tasks.append(Task(job, product, problem, offered, _stored(planned)))
        return planned

    choose_narrow: Any = getattr(module, "_choose_narrow", None)
    with (
        mock.patch.multiple(module, _tuned_schedule=look_up, _choose=note),
        mock.patch.object(module, "_choose_narrow", note_narrow, create=True),
        mock.patch.multiple(module._machine, plans={}, launch=lambda *arguments: None),
    ):
        step(contender(job, job.target), make_inputs(job, seed=None), make_grad(job, seed=None))
    return tasks


def _stored(schedule: Any) -> Schedule:
    tail = _stored_tile(schedule.tail) if schedule.tail else None
    return Schedule(_stored_tile(schedule.tile), schedule.slices, tail)


def _stored_tile(tile: Any) -> Tile:
    return Tile(*(getattr(tile, field.name) for field in fields(Tile)))
