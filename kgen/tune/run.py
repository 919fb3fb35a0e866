"""Takes jobs through planning, compiling and timing, and reports each product as it ends."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import click

from kgen.cases.jobs import Job
from kgen.measure.compiling import compile_ahead
from kgen.measure.contenders import matmul_precision
from kgen.measure.results import describe
from kgen.spec.tuning import BY_TORCH, Product, Schedule
from kgen.spec.variant import Spec
from kgen.tune import ranges
from kgen.tune.search import Finding, reason, search, verify
from kgen.tune.space import candidates
from kgen.tune.trial import Task, find_tasks, steer, write_trial


@dataclass
class Results:
    winners: dict[Product, Schedule | None] = field(default_factory=dict)  # None: the planner.
    failures: list[str] = field(default_factory=list)

    def fail(self, label: str, error: str) -> None:
        self.failures.append(f"{label}: {error}")
        click.secho(f"{label}: FAILED. {error}", fg="red")

    @contextmanager
    def attempt(self, job: Job, label: str, preface: str = "") -> Iterator[None]:
        """What fails does not stop the rest."""
        try:
            with matmul_precision(job):
                yield
        except Exception as error:
            self.fail(label, preface + describe(error))


def run(
    spec: Spec, jobs: Sequence[Job], space: str, backends: Sequence[str], folder: Path
) -> Results:
    """`folder` is for scratch files."""
    trial = write_trial(spec, folder)
    results = Results()
    tasks = _distinct_tasks([replace(job, target=trial) for job in jobs], results)
    if "triton" in backends:
        _compete(spec, tasks, space, backends, results)
    else:
        _leave_to_torch(tasks, results)
    return results


def _distinct_tasks(jobs: Sequence[Job], results: Results) -> list[Task]:
    tasks: dict[Product, Task] = {}
    for job in jobs:
        with results.attempt(job, job.label):
            for task in find_tasks(job):
                first = tasks.setdefault(ranges.rounded(task.product), task)
                if first.product != task.product:
                    click.echo(f"{task.product.label}: shares the entry of {first.product.label}")
    return list(tasks.values())


def _compete(
    spec: Spec, tasks: Sequence[Task], space: str, backends: Sequence[str], results: Results
) -> None:
    seeded = {task: _seeded(spec, task, backends) for task in tasks}
    fields = {task: [*dict.fromkeys(seeded[task] + candidates(task, space))] for task in tasks}
    trials = [*dict.fromkeys(task.trying(each) for task in tasks for each in (None, *fields[task]))]
    with _progress("Compiling", len(trials)) as advance:
        errors = compile_ahead(trials, advance)
    for task in tasks:
        label = task.product.label
        if error := errors.get(task.trying(None)):
            results.fail(label, error)
            continue
        with results.attempt(task.job, label):
            with _progress(f"Timing {label}", len(fields[task])) as advance:
                finding = search(task, fields[task], seeded[task], errors, advance)
            results.winners[task.product] = finding.winner
            _report(label, finding)


def _seeded(spec: Spec, task: Task, backends: Sequence[str]) -> list[Schedule]:
    """torch, and what serves this product now: a wider search may have found that."""
    own = ranges.rounded(task.product)
    present = [
        entry.schedule
        for entry in spec.tuning
        if own.m in entry.rows and replace(ranges.rounded(entry.product), m=own.m) == own
    ]
    return [schedule for schedule in (*present, BY_TORCH) if schedule.backend in backends]


def _leave_to_torch(tasks: Sequence[Task], results: Results) -> None:
    routes = dict.fromkeys(tasks, BY_TORCH)
    for task in tasks:
        label = task.product.label
        with results.attempt(task.job, label, "No backend in --backends can run it. aten: "):
            verify(steer(task.job, routes))
            results.winners[task.product] = BY_TORCH
            click.echo(f"{label}: goes to torch, the only backend listed")


def _report(label: str, finding: Finding) -> None:
    if best := finding.best:
        verdict = f"{best.schedule.backend} candidate wins" if best.wins else "planner stays"
        click.echo(
            f"{label}: the {verdict}. The best takes {best.us:.1f} us against the planner's "
            f"{best.us * best.ratio:.1f}: ratio {best.ratio:.3f}, noise {best.noise:.3f}"
        )
    else:
        click.echo(f"{label}: the planner stays, as no candidate is left")
    click.echo(f"  {finding.tried} candidates, {len(finding.dropped)} dropped")
    examples = {reason(error): (each, error) for each, error in finding.dropped.items()}
    for why, number in Counter(map(reason, finding.dropped.values())).items():
        click.echo("  {} {}, such as {} ({})".format(number, why, *examples[why]))


@contextmanager
def _progress(label: str, length: int) -> Iterator[Callable[[], None]]:
    with click.progressbar(
        length=length, label=label, show_pos=True, file=sys.stderr, hidden=not sys.stderr.isatty()
    ) as bar:
        yield lambda: bar.update(1)
