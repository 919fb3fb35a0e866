"""The `kgen bench` command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from kgen.bench import machine
from kgen.bench.jobs import BASELINES, Job, Target, has_baseline
from kgen.bench.options import INPUT_FILE, case_options, check_outputs, output_options, select_jobs
from kgen.errors import UsageError
from kgen.files import read_spec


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
    machine.require_gpu()

    from kgen.bench.measure import measure
    from kgen.bench.report import Report

    report = Report(jobs, json_path, skipped)
    measure(jobs, report)
    report.finish(plot_path)
    report.raise_failures()


def with_flags(
    jobs: Sequence[Job], backward: bool, tf32: bool, baselines: Sequence[str]
) -> list[Job]:
    flagged = []
    for job in jobs:
        if backward and not job.spec.backward:
            raise UsageError(
                f"{job.target.path} has no backward. Emit it without --no-backward, "
                "or leave out --backward"
            )
        rounds_to_tf32 = tf32 and job.case.dtype == "fp32" and job.spec.op.product
        job = replace(job, backward=backward, tf32=rounds_to_tf32)
        further = [name for name in dict.fromkeys(baselines) if has_baseline(job, name)]
        flagged.append(replace(job, baselines=("torch", *further)))
    if tf32 and not any(job.tf32 for job in flagged):
        raise UsageError("--tf32 needs an fp32 product. Give an fp32 module, or --dtype fp32")
    if "cublaslt" in baselines and not any("cublaslt" in job.baselines for job in flagged):
        raise UsageError(
            "--baseline cublaslt needs linear or addmm with a column bias (N,) and --activation "
            "relu or gelu_tanh, and no --backward"
        )
    return flagged
