"""A scratch copy of a module, whose table is swapped so that it runs one candidate at a time.

A candidate thus takes the very path that it will take once it is written into the module.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from kgen.cases.jobs import Job, Target
from kgen.codegen import tuned_table
from kgen.codegen.render import render_module
from kgen.measure.contenders import contender, load_module, step
from kgen.measure.inputs import make_grad, make_inputs
from kgen.spec.tuning import BY_TORCH, Entry, Product, Schedule, Tile
from kgen.spec.tuning_rules import why_not_aten
from kgen.spec.variant import Spec


@dataclass(frozen=True)
class Trial(Target):
    entries: tuple[Entry, ...] = ()

    def function(self, module: ModuleType) -> Callable[..., Any]:
        call = super().function(module)
        table = tuple(module._Tuned(**tuned_table.row(self.spec, e)) for e in self.entries)

        def steered(**arguments: Any) -> Any:
            if table != module._TUNED:
                vars(module).update(_TUNED=table, _PLANS={})
                module._choose.cache_clear()
            return call(**arguments)

        return steered


@dataclass(frozen=True)
class Task:
    """One of the products in a job. The whole job is checked and timed for it."""

    job: Job
    product: Product
    problem: Any  # The module's own `_Problem`,
    gpu: Any  # and its `_Gpu`.

    @property
    def module(self) -> ModuleType:
        return load_module(self.job.target.path)

    def entry(self, schedule: Schedule) -> Entry:
        return Entry(self.product, range(self.product.m, self.problem.m + 1), schedule)

    def trying(self, schedule: Schedule | None) -> Job:
        """The job with this product on `schedule`, or on the planner's own for None."""
        return steer(self.job, {self: schedule} if schedule else {})


def write_trial(spec: Spec, folder: Path) -> Trial:
    path = folder / f"{spec.name}.py"
    # Only a tuned module has a table, and only one with such an entry can call torch.
    anything = Product("interpreter", 1, "half", "NN", True, 2, False, 1, 1, 1, 1)
    tile = Tile(16, 32, 32, 1, 2, 1, False, False)
    schedule = Schedule(tile) if why_not_aten(spec) else BY_TORCH
    tuned = replace(spec, tuning=(Entry(anything, range(1, 2), schedule),))
    path.write_text(render_module(tuned), encoding="utf-8")
    return Trial(path, replace(spec, tuning=()))


def steer(job: Job, schedules: Mapping[Task, Schedule]) -> Job:
    entries = tuple(task.entry(schedule) for task, schedule in schedules.items())
    return replace(job, target=Trial(job.target.path, job.spec, entries))


def find_tasks(job: Job) -> list[Task]:
    """Calls the module with its launches switched off, and notes what it plans."""
    module, tasks = load_module(job.target.path), []
    describe = module._describe

    def note(a: Any, b: Any, *rest: Any) -> Any:
        problem, gpu = describe(a, b, *rest), module._gpu(a.device)
        known = {"math": "half", "loads": False} | problem._asdict()
        kind = {name: known[name] for name in ("math", "layout", "aligned", "staged", "loads")}
        batch, (m, k), n = len(a) if a.dim() == 3 else 0, a.shape[-2:], b.shape[-1]
        product = Product(gpu.arch, gpu.sms, batch=batch, m=m, n=n, k=k, **kind)
        tasks.append(Task(job, product, problem, gpu))
        return problem

    with (
        mock.patch.multiple(module, _describe=note, _PLANS={}),
        mock.patch.object(module._Launch, "__call__", lambda *values: None),
    ):
        step(contender(job, job.target), make_inputs(job, seed=None), make_grad(job, seed=None))
    return tasks
