"""The options that say which products to measure, for any command that measures."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from kgen.cases.case import parse_bias, parse_dtype, parse_layout, parse_shape, shape_form
from kgen.cases.jobs import Job, Target, misfit, plan_jobs
from kgen.cases.sheet import read_sheet
from kgen.errors import UsageError
from kgen.measure import machine
from kgen.vendor import disk

Command = TypeVar("Command", bound=Callable[..., Any])

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
REPORT_OPENING = re.compile(rb'\s*\{\s*"gpu"')
INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, readable=False, writable=True, path_type=Path)

_CASE_OPTIONS = (
    click.option(
        "--shape",
        "shapes",
        metavar="M,N,K",
        multiple=True,
        help="A product's sizes; B,M,N,K for a batched op, G,T,N,K for grouped_mm, "
        "G,T,I,H,top for experts. Repeatable.",
    ),
    click.option(
        "--layout",
        metavar="NT",
        help="A then B: N is row-major, T a transposed view. Default NT with a weight, else NN.",
    ),
    click.option(
        "--cases",
        metavar="CSV",
        type=INPUT_FILE,
        help="A table with the columns m, n, k, and any of batch, top, layout, op, dtype, bias "
        "and suite, as `kgen adopt` and `kgen scan` write it.",
    ),
    click.option("--dtype", metavar="DTYPE", help="For a module of any dtype. Default bf16."),
    click.option(
        "--bias",
        metavar="FORM",
        help="For a module of any bias: row (M, 1), column (N,) (default) or full (M, N). "
        "none calls linear without one.",
    ),
)
_OUTPUT_OPTIONS = (
    click.option("--json", "json_path", type=OUTPUT_FILE, help="Write every figure here."),
    click.option("--plot", "plot_path", type=OUTPUT_FILE, help="Draw the ratios: png, svg or pdf."),
)


def case_options(command: Command) -> Command:
    """Adds the keyword arguments that `select_jobs` takes."""
    for option in reversed(_CASE_OPTIONS):
        command = option(command)
    return command


def output_options(command: Command) -> Command:
    """Adds `json_path` and `plot_path`."""
    for option in reversed(_OUTPUT_OPTIONS):
        command = option(command)
    return command


def select_jobs(
    targets: Sequence[Target],
    *,
    shapes: Sequence[str] = (),
    layout: str | None = None,
    cases: Path | None = None,
    dtype: str | None = None,
    bias: str | None = None,
) -> tuple[list[Job], list[str]]:
    """The jobs that the options ask for, and a line on whatever is left out."""
    chosen, ignored = [parse_shape(shape) for shape in shapes], []
    for case in chosen:
        if all(misfit(target.spec, case) for target in targets):
            forms = "; ".join(f"{t} takes {shape_form(t.spec.op)}" for t in targets)
            raise UsageError(f"{case.origin} fits no FILE: {forms}")
    if cases:
        products_only = all(target.spec.op.product for target in targets)
        sheet = read_sheet(cases, ("m", "n", "k") if products_only else ("m", "n"))
        chosen += sheet.cases
        ignored = [f"{cases}, column {name}: not one of kgen's" for name in sheet.ignored_columns]
    jobs, skipped = plan_jobs(
        targets, chosen, parse_layout(layout), parse_dtype(dtype), parse_bias(bias)
    )
    return jobs, ignored + skipped


def check_outputs(
    json_path: Path | None, plot_path: Path | None, inputs: Sequence[Path | None] = ()
) -> None:
    """Refuses now what would otherwise fail after minutes of timing."""
    if plot_path and plot_path.suffix.lower() not in PLOT_SUFFIXES:
        raise UsageError(f"--plot {plot_path} must end in one of {', '.join(PLOT_SUFFIXES)}")
    taken = [path for path in inputs if path]
    for flag, path in (("--json", json_path), ("--plot", plot_path)):
        if path is None:
            continue
        if any(disk.is_same(path, other) for other in taken):
            raise UsageError(f"{flag} {path} would overwrite a file in use. Choose another name")
        if not path.parent.is_dir():
            raise UsageError(f"{flag} {path}: there is no folder {path.parent}. Create it first")
        if not (disk.exists(path) or os.access(path.parent, os.W_OK)):
            raise UsageError(f"{flag} {path}: {path.parent} is read-only. Choose another folder")
        taken.append(path)
    if json_path and (opening := disk.opening(json_path)) and not REPORT_OPENING.match(opening):
        raise UsageError(
            f"--json {json_path} is not a report that `kgen bench` wrote. "
            "Choose another name, or delete it"
        )
    if plot_path:
        machine.require_packages("--plot", ["matplotlib"])
