"""Measures the project's suites, and holds each against its floor in suites.csv."""

import csv
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import click
from unlisted import unlisted_cases

from kgen.cases.case import Case
from kgen.cases.jobs import Job, Target, make_job
from kgen.cases.sheet import read_sheet
from kgen.cli.options import check_outputs, output_options
from kgen.errors import Refusal, UsageError
from kgen.measure import machine
from kgen.measure.results import Result, Timing, summarise
from kgen.spec.flags import parse_command
from kgen.spec.ops import OPS
from kgen.vendor.files import generate

FOLDER = Path(__file__).parent
CASE_FILES = ("speed-cases.csv", "further-cases.csv")
VERDICT_HEADS = ("suite", "baseline", "geomean", "floor", "goal", "worst", "case floor", "verdict")


@dataclass(frozen=True)
class Suite:
    floor: float | None  # For the geometric mean against the first baseline.
    goal: float | None
    case_floor: float | None
    method: str  # forward, training, tf32, host, host_grad or backward_function.
    baselines: tuple[str, ...]  # `plain` is the same module without the emit_flags.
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


def make_jobs(names: Sequence[str], seed: int, folder: Path) -> list[Job]:
    """Emits the modules that the suites need into the folder."""
    cases = [case for name in CASE_FILES for case in read_sheet(FOLDER / name).cases]
    cases += unlisted_cases(seed, cases)
    return [_job(SUITES[name], c, folder) for name in names for c in cases if c.suite == name]


def _job(suite: Suite, case: Case, folder: Path) -> Job:
    op, _, activation = (case.op, "", "") if case.op in OPS else str(case.op).partition("_")
    flags = {"--dtype": case.dtype, "--bias": case.bias, "--activation": activation}
    command = " ".join([str(op), *(f"{flag} {value}" for flag, value in flags.items() if value)])
    return replace(
        make_job(_emit(f"{command} {suite.emit_flags}", folder), case),
        backward=suite.method in ("training", "backward_function"),
        tf32=suite.method == "tf32",
        baselines=tuple(_emit(command, folder) if b == "plain" else b for b in suite.baselines),
    )


def _emit(command: str, folder: Path) -> Target:
    spec = parse_command(command)
    path = folder / f"{spec.name}.py"
    if not path.exists():
        path.write_text(generate(spec)[path.name], encoding="utf-8")
    return Target(path, spec)


def by_method(job: Job) -> Iterator[Timing]:
    from methods import backward_function, host_time

    from kgen.bench.run import device_time

    method = SUITES[job.suite].method
    if method.startswith("host"):
        return host_time(job, requires_grad=method == "host_grad")
    return backward_function(job) if method == "backward_function" else device_time(job)


def judge(results: Sequence[Result]) -> tuple[list[tuple[str, ...]], list[str]]:
    """A row under VERDICT_HEADS for each suite that has a floor, and the suites that miss it."""
    summaries = {(summary.suite, summary.baseline): summary for summary in summarise(results)}
    failed = {result.job.suite for result in results if result.error}
    rows, missed = [], []
    for name, suite in SUITES.items():
        summary = summaries.get((name, suite.baselines[0]))
        if summary is None or suite.floor is None:
            continue
        under = sum(ratio < (suite.case_floor or 0) for ratio in summary.ratios)
        faults = {
            "CASES FAILED": name in failed,
            "UNDER THE FLOOR": summary.mean < suite.floor,
            f"{under} UNDER THE CASE FLOOR": under > 0,
        }
        if verdict := ", ".join(fault for fault, found in faults.items() if found):
            missed.append(name)
        else:
            verdict = "goal met" if suite.goal and summary.mean >= suite.goal else "floor met"
        figures = (summary.mean, suite.floor, suite.goal, summary.worst, suite.case_floor)
        rows.append((name, summary.baseline, *(f"{f:.3f}" if f else "" for f in figures), verdict))
    return rows, missed


def run(names: Sequence[str], seed: int, json_path: Path | None, plot_path: Path | None) -> None:
    names = choose_suites(names)
    check_outputs(json_path, plot_path)
    machine.require_gpu()

    from kgen.bench.report import Report
    from kgen.bench.run import measure

    with tempfile.TemporaryDirectory(prefix="kgen-bench-") as folder:
        jobs = make_jobs(names, seed, Path(folder))
        report = Report(jobs, json_path)
        measure(jobs, report, by_method)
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
    "names",
    metavar="NAME",
    multiple=True,
    help="A suite, or a family such as large or unlisted. Repeatable. Default all.",
)
@click.option("--seed", default=0, help="Draws the unlisted shapes. Default 0.")
@output_options
def main(names: Sequence[str], seed: int, json_path: Path | None, plot_path: Path | None) -> None:
    try:
        run(names, seed, json_path, plot_path)
    except UsageError as error:
        raise click.UsageError(str(error)) from None
    except Refusal as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
