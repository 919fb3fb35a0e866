"""The `kgen adopt` command."""

import keyword
import os
import sys
from importlib.machinery import PathFinder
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
    help="The one that products run in, so autocast's if that is on: bf16, fp16, fp32, or any "
    "for all three. The default is the config's, but bf16 for fp32 without --weights.",
)
@click.option(
    "--weights", metavar="KIND", help=f"Also quantise linear layers. One of {', '.join(WEIGHTS)}."
)
@click.option("--lora/--no-lora", default=True, help="Serve peft's LoRA layers too (default).")
@click.option(
    "--tokens",
    metavar="RANGE",
    help="The tokens in a call, for cases.csv, such as 1-8192. The default is what swap fuses.",
)
@force_option
def adopt(
    model: str,
    folder: Path,
    dtype: str | None,
    weights: str | None,
    lora: bool,
    tokens: str | None,
    force: bool,
) -> None:
    """Write the modules that a transformers model gains from, and swap.py to use them.

    MODEL is a folder, a config file or a name on the hub. Only its config is read.
    """
    flags = make_spec("linear", dtype="bf16" if dtype is None else dtype, weights=weights)
    counts = None if tokens is None else _parse_tokens(tokens)
    machine.require_packages("adopting", ["torch", "transformers"], extra="adopt")

    from kgen.adopt import sites, table
    from kgen.adopt.model import build, usual_dtype

    built = build(model)
    dtype = usual_dtype(built, is_quantised=bool(weights)) if dtype is None else flags.dtype
    findings = sites.find(built, dtype, flags.weights, lora)
    adoption = Adoption(dtype, tuple(site for site in SITES if site in findings.shapes))
    _show_findings(type(built).__name__, findings, adoption)
    cases = table.cases_text(adoption, findings, counts)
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
    from kgen.runtime.swap.report import _grouped, _outside_blocks

    if findings.sites:
        click.echo(f"{model} has these sites, for products in {adoption.dtype}:")
    else:
        click.echo(f"{model} has nothing to swap.")
    names = _grouped(_outside_blocks(findings.sites))
    for kind in adoption.sites:
        if "lora" in kind:
            continue
        if kind in names:
            where = names[kind]
        elif kind.endswith("log_probs"):
            where = "the head, under TRL's trainers"
        elif kind == "unaligned":
            where = "the head, outside the loss"
        else:
            where = "in the blocks"
        min_rows = findings.min_rows[kind]
        limit = f", from {min_rows} tokens in a call" if min_rows else ""
        click.echo(f"  {kind}: {where}{limit}")
    if adapted := [kind for kind in adoption.sites if "lora" in kind]:
        click.echo(f"  {', '.join(adapted)}: if you add peft's adapters")
    for reason, skipped in _grouped(findings.skipped).items():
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
    click.echo("In your code:")
    for line in *_import_lines(folder), "print(swap(model))":
        click.echo(f"  {line}")


def _import_lines(folder: Path) -> list[str]:
    """What imports swap.py in a program that runs from the current folder."""
    parts = Path(os.path.relpath(folder)).parts
    are_names = all(part.isidentifier() and not keyword.iskeyword(part) for part in parts)
    if are_names and not _is_hidden(parts):
        return [f"from {'.'.join([*parts, 'swap'])} import swap"]
    return ["import sys", f"sys.path.append({str(folder)!r})", "from swap import swap"]


def _is_hidden(parts: tuple[str, ...]) -> bool:
    """Whether Python finds something else by one of these folders' names."""
    if parts and parts[0] in sys.stdlib_module_names:
        return True
    search = [os.getcwd(), *sys.path]
    for depth, part in enumerate(parts, 1):
        found = PathFinder.find_spec(part, search)
        search = list(found.submodule_search_locations or []) if found else []
        if os.path.abspath(Path(*parts[:depth])) not in search:
            return True
    return False
