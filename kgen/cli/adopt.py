"""The `kgen adopt` command."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from kgen.cases.case import parse_size
from kgen.cli.found import folder_option, force_option, report_written
from kgen.errors import UsageError
from kgen.measure import machine
from kgen.spec.adoption import SITES, Adoption
from kgen.spec.flags import make_spec
from kgen.spec.weights import WEIGHTS
from kgen.vendor import adopted
from kgen.vendor.folder import Folder

if TYPE_CHECKING:
    from kgen.adopt.sites import Findings


@click.command()
@click.argument("model")
@folder_option
@click.option(
    "--dtype",
    metavar="DTYPE",
    default="bf16",
    help="The one that products run in, so autocast's if that is on: bf16 (default), fp16, fp32, "
    "or any for all three.",
)
@click.option(
    "--weights", metavar="KIND", help=f"Also quantise linear layers. One of {', '.join(WEIGHTS)}."
)
@click.option("--lora/--no-lora", default=True, help="Serve peft's LoRA layers too (default).")
@click.option(
    "--tokens",
    metavar="RANGE",
    default="1-8192",
    help="The tokens in a call, for cases.csv (default 1-8192).",
)
@force_option
def adopt(
    model: str, folder: Path, dtype: str, weights: str | None, lora: bool, tokens: str, force: bool
) -> None:
    """Write the modules that a transformers model gains from, and swap.py to use them.

    MODEL is a folder, a config file or a name on the hub. Only its config is read.
    """
    flags = make_spec("linear", dtype=dtype, weights=weights)
    counts = _parse_tokens(tokens)
    machine.require_packages("adopting", ["torch", "transformers"], extra="adopt")

    from kgen.adopt import sites, table
    from kgen.adopt.model import build

    built = build(model)
    findings = sites.find(built, flags.dtype, flags.weights.name if flags.weights else None, lora)
    adoption = Adoption(flags.dtype, tuple(site for site in SITES if site in findings.shapes))
    _show_findings(type(built).__name__, findings, adoption)
    cases = table.cases_text(adoption, findings.shapes, counts)
    _show_written(adopted.write(adoption, cases, folder, force=force), folder)


def _parse_tokens(text: str) -> range:
    try:
        ends = [parse_size(end.strip()) for end in text.split("-", 1)]
    except UsageError as error:
        raise UsageError(
            f"--tokens {text} must be a number or a range such as 1-8192: {error}"
        ) from None
    if ends[0] > ends[-1]:
        raise UsageError(f"--tokens {text} runs backwards. Write {ends[-1]}-{ends[0]}")
    return range(ends[0], ends[-1] + 1)


def _show_findings(model: str, findings: "Findings", adoption: Adoption) -> None:
    from kgen.adopt.sites import engine

    click.echo(f"{model} has these sites:" if findings.sites else f"{model} has nothing to swap.")
    names = engine()._grouped(findings.sites)
    for kind in adoption.sites:
        later = (
            "peft's layers, if you add adapters before the swap" if kind.startswith("lora") else ""
        )
        click.echo(f"  {kind}: {names.get(kind, later or 'the head, outside the loss')}")
    for reason, skipped in engine()._grouped(findings.skipped).items():
        click.echo(f"  skipped {skipped}: {reason}")
    if adoption.weights:
        click.echo(f"swap will quantise layers to {adoption.weights}, which cannot be undone.")


def _show_written(written: adopted.Written, folder: Path) -> None:
    report_written(written.changed)
    for path in written.unchanged:
        click.echo(f"Unchanged {path}")
    click.echo(f"{written.cases} {folder / adopted.CASES}")
    for path in written.left_over:
        click.echo(f"swap.py no longer uses {path}.")
    for path in Folder(folder).unused:
        click.echo(f"Nothing needs {path} any more, so you may delete it.")
    is_importable = not folder.is_absolute() and all(map(str.isidentifier, folder.parts))
    module = ".".join([*(folder.parts if is_importable else ["your_package"]), "swap"])
    click.echo(f"In your code:\n  from {module} import swap\n  print(swap(model))")
