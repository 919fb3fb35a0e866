"""The `kgen tune` command."""

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kgen.cases.case import shape_form
from kgen.cases.jobs import Target, with_flags
from kgen.cli.options import INPUT_FILE, case_options, select_jobs
from kgen.errors import Refusal, UsageError
from kgen.measure import machine
from kgen.spec.tuning import BACKENDS
from kgen.spec.tuning_rules import why_not_aten
from kgen.spec.variant import Spec
from kgen.tune.ranges import merge
from kgen.vendor import disk, files
from kgen.vendor.stamp import TUNED

if TYPE_CHECKING:
    from kgen.tune.run import Results


@click.command()
@click.argument("file", type=INPUT_FILE)
@case_options
@click.option("--backward", is_flag=True, help="Tune a training step: the gradients' products too.")
@click.option("--tf32", is_flag=True, help="Tune fp32 products with torch's TF32 setting on.")
@click.option(
    "--space",
    type=click.Choice(["default", "full"], case_sensitive=False),
    default="default",
    help="How wide to search: about 20 candidates for each product, or up to 300.",
)
@click.option(
    "--backends",
    "backend_list",
    metavar="LIST",
    default="triton",
    help="What may run a shape: triton (default), aten, or triton,aten. aten is torch's own op.",
)
def tune(
    file: Path, backward: bool, tf32: bool, space: str, backend_list: str, **selection: Any
) -> None:
    """Time other tiles for your shapes on this GPU, and write the winners into a module."""
    spec = files.read_spec(file)
    if not spec.op.product:
        raise UsageError(
            f"{file} has nothing to tune: {spec.op.name} has no matrix product, and only a "
            "product has a choice of tiles. `kgen bench` measures it"
        )
    if spec.math:
        raise UsageError(
            f"{file} has nothing to tune: a module with --math holds no tuning, and always "
            "chooses its own tiles. `kgen bench` measures it"
        )
    if spec.op.is_head and not spec.backward:
        raise UsageError(
            f"{file} has nothing to tune: only the gradients of {spec.op.name} can be tuned, "
            "and it was emitted with --no-backward"
        )
    if spec.op.is_head and not backward:
        raise UsageError(f"only the gradients of {spec.op.name} can be tuned. Add --backward")
    backends = _backends(backend_list, spec)
    if not (selection["shapes"] or selection["cases"]):
        raise UsageError(f"give the shapes to tune: --shape {shape_form(spec.op)} or --cases CSV")
    jobs, skipped = select_jobs([Target(file, spec)], **selection)
    jobs = with_flags(jobs, backward, tf32, ())
    _check_writable(file)
    for line in skipped:
        click.echo(f"Skipped {line}", err=True)
    machine.require_gpu()

    from kgen.tune.run import run

    with tempfile.TemporaryDirectory(prefix="kgen-tune-") as folder:
        results = run(spec, jobs, space, backends, Path(folder))
    if results.winners:
        _store(file, spec, results)
    if results.failures:
        raise Refusal(
            f"{len(results.failures)} could not be tuned, and their entries were left as they "
            f"were. The first is {results.failures[0]}"
        )


def _backends(text: str, spec: Spec) -> list[str]:
    backends = [name.strip().lower() for name in text.split(",")]
    if not set(backends) <= set(BACKENDS):
        raise UsageError(f"--backends takes triton, aten, or triton,aten; got {text!r}")
    if "aten" in backends and (reason := why_not_aten(spec)):
        subject = "aten cannot" if "triton" in backends else "no listed backend can"
        raise UsageError(f"{subject} run {spec.name}: {reason}. Use --backends triton")
    return backends


def _check_writable(file: Path) -> None:
    """Refuses now what would otherwise fail after minutes of timing."""
    files.check_tunable(file)
    if not os.access(folder := disk.real(file).parent, os.W_OK):
        raise Refusal(f"{folder} is read-only. Tune a copy of {file.name} in another folder")


def _store(file: Path, spec: Spec, results: "Results") -> None:
    """Prints the entries first, so that a refused write loses none."""
    for entry in merge(spec.tuning, results.winners):
        if entry not in spec.tuning:
            click.echo(f"{TUNED} {entry}")
    written = files.retune(file, spec, lambda old: merge(old, results.winners))
    for line in dict.fromkeys(line for each in written for line in each.dropped_tuning()):
        click.echo(line.replace(TUNED, "Removed:"))
    for comparison in written:
        click.echo(f"{comparison.action} {comparison.path}")
    if not written:
        click.echo(f"Unchanged {file}")
