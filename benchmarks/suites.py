"""Measures the project's suites, and holds each against its floor in suites.csv."""

import csv
import importlib.util
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click
from model_cases import TORCHAO_RECIPES, ModelJob, model_jobs
from pointer import PointerTarget
from real_layers import real_cases
from unlisted import unlisted_cases

from kgen.cases.case import NO_BIAS, Case
from kgen.cases.jobs import Job, Target, make_job
from kgen.cases.sheet import read_sheet
from kgen.cli.options import check_outputs, output_options
from kgen.errors import Refusal, UsageError
from kgen.measure import machine
from kgen.measure.results import Result, Timing, summarise
from kgen.spec.flags import parse_command
from kgen.spec.ops import OPS
from kgen.spec.weights import WEIGHTS
from kgen.vendor.files import generate, read_spec

FOLDER = Path(__file__).parent
CASE_FILES = ("speed-cases.csv", "further-cases.csv")
DROPOUTS = {"peft": 0.0, "peft_dropout": 0.05}
WITH_BACKWARD = {"training", "backward_function", "memory", "liger", "masked", "torch_loss"}
WITH_BACKWARD |= {"new_rows_training", "trained_layer", "experts_memory", *DROPOUTS}
EXPERTS = ("experts_layer", "trained_layer", "experts_memory")
MODELS = ("model", "model_memory")
# The package that a method, a baseline or a model's choice needs.
NEEDS = {"liger": "liger_kernel"} | dict.fromkeys((*EXPERTS, *MODELS), "transformers")
NEEDS |= dict.fromkeys((*DROPOUTS, "lora"), "peft")
NEEDS |= dict.fromkeys(("bitsandbytes", "nf4"), "bitsandbytes")
NEEDS |= dict.fromkeys(TORCHAO_RECIPES, "torchao")
LONG_US = 100
VERDICT_HEADS = ("suite", "baseline", "geomean", "floor", "goal", "worst", "case floor", "verdict")


@dataclass(frozen=True)
class Suite:
    floor: float | None  # For the geometric mean against the first baseline.
    goal: float | None
    case_floor: float | None
    long_floor: float | None  # For each case that takes its baseline LONG_US or more.
    method: str  # Which by_method reads.
    baselines: tuple[str, ...]  # `plain` lacks the emit_flags. `mm` and `loss` are kgen's own.
    emit_flags: str


def read_suites() -> dict[str, Suite]:
    def limit(cell: str) -> float | None:
        return float(cell) if cell else None

    with (FOLDER / "suites.csv").open(encoding="utf-8", newline="") as file:
        return {
            row["suite"]: Suite(
                limit(row["floor"]),
                limit(row["goal"]),
                limit(row["case_floor"]),
                limit(row["long_floor"]),
                row["method"],
                tuple(row["baselines"].split()),
                row["emit_flags"],
            )
            for row in csv.DictReader(file)
        }


SUITES = read_suites()


def choose_suites(names: Sequence[str]) -> list[str]:
    """A name also chooses its family: `large` is large_full, large_row and so on."""
    chosen = []
    for name in names or SUITES:
        family = [suite for suite in SUITES if f"{suite}_".startswith(f"{name}_")]
        if not family:
            raise UsageError(f"there is no suite {name}. Choose from: {', '.join(SUITES)}")
        chosen += family
    return list(dict.fromkeys(chosen))


@dataclass(frozen=True)
class Modules:
    """The folder that the suites' modules are emitted into, or are taken from if `ready`."""

    folder: Path
    ready: bool = False

    def target(self, command: str, pointer: bool = False) -> Target:
        spec = parse_command(command)
        folder = self.folder / "pointer" if pointer else self.folder
        path = folder / f"{spec.name}.py"
        if self.ready:
            if pointer:
                raise UsageError("--modules cannot run the suite pointer. Choose others by --suite")
            if not path.is_file():
                raise UsageError(
                    f"there is no {path}. Choose other suites, or add it: "
                    f"kgen emit {command.strip()} -o {self.folder}"
                )
            return Target(path, read_spec(path))
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text(generate(spec)[path.name], encoding="utf-8")
        return (PointerTarget if pointer else Target)(path, spec)


def make_jobs(
    names: Sequence[str],
    seed: int,
    modules: Modules,
    torch_us: Callable[[Job], float] | None = None,
) -> list[Job]:
    def job(case: Case) -> Job:
        return _job(SUITES[str(case.suite)], case, modules)

    cases = [case for name in CASE_FILES for case in read_sheet(FOLDER / name).cases]
    timer = (lambda case: torch_us(job(case))) if torch_us else None
    cases += unlisted_cases(seed, cases, timer, names) + real_cases(seed, names)
    return [job(case) for name in names for case in cases if case.suite == name]


def _job(suite: Suite, case: Case, modules: Modules) -> Job:
    op, _, suffix = (case.op, "", "") if case.op in OPS else str(case.op).partition("_")
    flags = {"--dtype": case.dtype, "--bias": None if case.bias == NO_BIAS else case.bias}
    flags["--weights" if suffix in WEIGHTS else "--activation"] = suffix
    command = " ".join([str(op), *(f"{flag} {value}" for flag, value in flags.items() if value)])
    target = modules.target(f"{command} {suite.emit_flags}", suite.method == "pointer")
    own = {"plain": command, "mm": f"mm --dtype {case.dtype}"}
    own["loss"] = f"linear_cross_entropy --dtype {case.dtype}"
    return replace(
        make_job(target, case),
        backward=suite.method in WITH_BACKWARD,
        tf32=suite.method == "tf32",
        baselines=tuple(modules.target(own[b]) if b in own else b for b in suite.baselines),
    )


def by_method(job: Job) -> Iterator[Timing]:
    from methods import (
        against_liger,
        against_own_mm,
        against_torchs_loss,
        backward_function,
        host_time,
        layer_time,
        masked_loss,
        new_rows,
        peak_memory,
    )

    from kgen.bench.run import device_time

    method = SUITES[job.suite].method
    if method.startswith("host"):
        return host_time(job, requires_grad=method == "host_grad")
    if method.startswith("layer"):
        return layer_time(job, grad_enabled=method == "layer_grad")
    if method.startswith("new_rows"):
        return new_rows(job)
    if method in MODELS:
        from whole_models import against_model

        return against_model(job, memory=method == "model_memory")
    if method in EXPERTS:
        from experts import against_transformers, their_layer

        if method == "experts_memory":
            return peak_memory(job, their_layer(job, compiled=False))
        return against_transformers(job)
    if method == "bitsandbytes":
        from nf4 import against_bitsandbytes

        return against_bitsandbytes(job)
    if method in DROPOUTS:
        from lora import against_peft

        return against_peft(job, DROPOUTS[method])
    own = {"backward_function": backward_function, "memory": peak_memory, "liger": against_liger}
    own |= {"masked": masked_loss, "torch_loss": against_torchs_loss, "mm": against_own_mm}
    return own.get(method, device_time)(job)


def _missing(words: Sequence[str]) -> str | None:
    packages = [NEEDS[word] for word in words if word in NEEDS]
    return next((package for package in packages if not importlib.util.find_spec(package)), None)


def _why_skipped(method: str) -> str | None:
    import torch

    if package := _missing([method]):
        return f"{package} is not installed"
    if method == "torch_loss" and not hasattr(torch.nn.functional, "linear_cross_entropy"):
        return f"torch {torch.__version__} has no F.linear_cross_entropy"
    return None


def _model_jobs(name: str) -> Iterator[ModelJob]:
    """A further baseline is left out if it is not installed, and so is a case that needs one."""
    first, *further = SUITES[name].baselines
    for job in model_jobs(name, (first, *(each for each in further if not _missing([each])))):
        if package := _missing([first, *job.choices]):
            click.echo(f"Skipped {name}, {job.label}: {package} is not installed", err=True)
        else:
            yield job


def judge(results: Sequence[Result]) -> tuple[list[tuple[str, ...]], list[str]]:
    """A row under VERDICT_HEADS for each suite that has a floor, and the suites that miss it."""
    failed = {result.job.suite for result in results if result.error}
    rows, missed = [], []
    summaries = summarise(results)
    for name, suite in SUITES.items():
        # The first of a suite's summaries is that of its first baseline.
        summary = next((each for each in summaries if each.suite == name), None)
        if summary is None or suite.floor is None:
            continue
        under = sum(ratio < (suite.case_floor or 0) for ratio in summary.ratios)
        firsts = [x.timings[0] for x in results if x.job.suite == name and x.timings]
        long = [timing.ratio for timing in firsts if timing.baseline_us >= LONG_US]
        long_under = sum(ratio < (suite.long_floor or 0) for ratio in long)
        faults = {
            "CASES FAILED": name in failed,
            "UNDER THE FLOOR": summary.mean < suite.floor,
            f"{under} UNDER THE CASE FLOOR": under > 0,
            f"{long_under} LONG UNDER {suite.long_floor}": long_under > 0,
        }
        if verdict := ", ".join(fault for fault, found in faults.items() if found):
            missed.append(name)
        else:
            verdict = "goal met" if suite.goal and summary.mean >= suite.goal else "floor met"
        figures = (summary.mean, suite.floor, suite.goal, summary.worst, suite.case_floor)
        rows.append((name, summary.baseline, *(f"{f:.3f}" if f else "" for f in figures), verdict))
    return rows, missed


def run(
    chosen: Sequence[str],
    seed: int,
    ready: Path | None,
    json_path: Path | None,
    plot_path: Path | None,
) -> None:
    names = choose_suites(chosen)
    check_outputs(json_path, plot_path)
    if ready:  # Finds a missing module, with no need of a GPU.
        make_jobs(names, seed, Modules(ready, ready=True))
        if any(SUITES[name].method in MODELS for name in names):
            raise UsageError("--modules cannot run the model suites. Choose others by --suite")
    machine.require_gpu()
    for name in list(names):
        if reason := _why_skipped(SUITES[name].method):
            click.echo(f"Skipped {name}: {reason}", err=True)
            names.remove(name)
    models = [job for name in names for job in _model_jobs(name)]
    if not models and all(SUITES[name].method in MODELS for name in names):
        raise Refusal("no suite is left to run")

    from methods import torch_us

    from kgen.bench.report import Report
    from kgen.bench.run import attempt, measure

    with tempfile.TemporaryDirectory(prefix="kgen-bench-") as folder:
        jobs = make_jobs(names, seed, Modules(ready or Path(folder), bool(ready)), torch_us)
        report = Report([*jobs, *models], json_path)
        if jobs:
            measure(jobs, report, by_method)
    for job in models:
        report.add(attempt(job, by_method))
    report.finish(plot_path)
    rows, missed = judge(report.results)
    if rows:
        report.print_table(VERDICT_HEADS, rows)
    report.raise_failures()
    if missed:
        raise Refusal(f"under a floor: {', '.join(missed)}")


@click.command(help=__doc__, epilog=f"The suites: {', '.join(SUITES)}.")
@click.option(
    "--suite",
    "chosen",
    metavar="NAME",
    multiple=True,
    help="A suite, or a family such as large or unlisted. Repeatable. Default all.",
)
@click.option("--seed", default=1, help="Draws the unlisted shapes and real layers. Default 1.")
@click.option(
    "--modules",
    "ready",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Measure the modules in this folder, such as another version's, and emit none.",
)
@output_options
def main(**options: Any) -> None:
    try:
        run(**options)
    except UsageError as error:
        raise click.UsageError(str(error)) from None
    except Refusal as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
