"""The `kgen bench` command."""

from pathlib import Path
from typing import Any

import click

from kgen.cases.jobs import BASELINES, Target, with_flags
from kgen.cli.options import INPUT_FILE, case_options, check_outputs, output_options, select_jobs
from kgen.measure import machine
from kgen.vendor.files import read_spec


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...", type=INPUT_FILE)
@case_options
@click.option("--backward", is_flag=True, help="Time forward and backward together.")
@click.option("--tf32", is_flag=True, help="Switch on torch's TF32 setting for fp32 products.")
@click.option(
    "--baseline",
    "baselines",
    multiple=True,
    type=click.Choice(BASELINES[1:], case_sensitive=False),
    help="Also time against torch.compile, Inductor's max-autotune, or cuBLASLt's fused "
    "activation. Repeatable.",
)
@output_options
def bench(
    files: tuple[Path, ...],
    backward: bool,
    tf32: bool,
    baselines: tuple[str, ...],
    json_path: Path | None,
    plot_path: Path | None,
    **selection: Any,
) -> None:
    """Check generated modules against float64, and time them against torch.

    With neither --shape nor --cases, a few common shapes are measured. For mul_relu and
    pointwise, a shape is M,N.
    """
    targets = [Target(path, read_spec(path)) for path in dict.fromkeys(files)]
    jobs, skipped = select_jobs(targets, **selection)
    jobs = with_flags(jobs, backward, tf32, baselines)
    check_outputs(json_path, plot_path, [*files, selection["cases"]])
    for line in skipped:
        click.echo(f"Skipped {line}", err=True)
    machine.require_packages("measuring", machine.EXTRA)
    machine.require_gpu()

    from kgen.bench.report import Report
    from kgen.bench.run import measure

    report = Report(jobs, json_path, skipped)
    measure(jobs, report)
    report.finish(plot_path)
    report.raise_failures()
