"""The `kgen adopt` command."""

import shlex
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kgen.adopt.imports import Importing
from kgen.cases.case import parse_size
from kgen.cli.found import folder_option, force_option, report_written
from kgen.errors import Refusal, UsageError
from kgen.measure import machine
from kgen.spec.adoption import QUANTISED_BY_SWAP, Adoption, in_order
from kgen.spec.flags import make_spec
from kgen.spec.variant import MATHS
from kgen.spec.weights import WEIGHTS
from kgen.vendor import adopted
from kgen.vendor.folder import Folder

if TYPE_CHECKING:
    from kgen.adopt.script.learning import Lesson
    from kgen.adopt.sites import Findings


@click.command()
@click.argument("words", metavar="MODEL | --script FILE [-- ARGS]", nargs=-1)
@click.option(
    "--script",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False),
    help="Learn the model from a run of this script, and write a patch for what swap cannot reach.",
)
@folder_option
@click.option(
    "--dtype",
    metavar="DTYPE",
    help="The one that products run in, so autocast's if that is on: bf16, fp16, fp32, or any "
    "for all three. The default is the run's or the config's, but bf16 for a config in fp32 "
    "without --weights.",
)
@click.option(
    "--weights",
    metavar="KIND",
    help=f"Make swap quantise linear layers to one of {', '.join(QUANTISED_BY_SWAP)}. "
    "With nf4, serve a model that bitsandbytes quantises as it loads.",
)
@click.option(
    "--math",
    metavar="KIND",
    help=f"Make blocks and MLPs multiply in {' or '.join(MATHS)}. It changes results.",
)
@click.option("--lora/--no-lora", default=True, help="Serve peft's LoRA layers too (default).")
@click.option(
    "--tokens",
    metavar="RANGE",
    help="The tokens in a call, for cases.csv, such as 1-8192. The default is the run's, "
    "or else what swap fuses.",
)
@click.option("--cpu", metavar="torch", help="Let the modules run CPU tensors through torch.")
@click.option("--shim/--no-shim", default=True, help="Write the precompile shims (default).")
@force_option
def adopt(
    words: tuple[str, ...],
    script: str | None,
    folder: Path,
    dtype: str | None,
    weights: str | None,
    math: str | None,
    lora: bool,
    tokens: str | None,
    cpu: str | None,
    shim: bool,
    force: bool,
) -> None:
    """Write the modules that a model gains from, and swap.py to use them.

    MODEL is a model of transformers or diffusers: a folder, a config file or a name on the hub.
    Only its config is read. For a model of your own, give its training script.
    """
    flags = make_spec(
        "linear", dtype="bf16" if dtype is None else dtype, weights=weights, math=math, cpu=cpu
    )
    counts = None if tokens is None else _parse_tokens(tokens)
    _check_words(words, script, weights)
    lesson = None
    if script:
        machine.require_packages("adopting", ["torch", "triton"], extra="adopt")
        importing = Importing(folder, Path(script).resolve().parent)
        lesson = _learn(script, words, importing, force)
        findings, usual, counts = lesson.findings, lesson.seen.dtype, counts or lesson.tokens
    else:
        importing = Importing(folder, Path.cwd())
        rounds_to = flags.weights if flags.weights and flags.weights.has_layer else None
        built, usual = _build(words[0], is_quantised=bool(rounds_to))
        from kgen.adopt import quantised, sites

        stored = quantised.stored_weights(built.config, flags.weights)
        for scheme in stored.skipped:
            click.echo(f"The model is quantised in {scheme}, which swap does not serve.")
        findings = sites.find(
            built, flags.dtype if dtype else usual, rounds_to, lora, stored.served
        )

    from kgen.adopt import table

    dtype = flags.dtype if dtype else usual
    math = flags.math.name if flags.math else None
    adoption = Adoption(dtype, in_order(findings.shapes), cpu=flags.cpu, shim=shim, math=math)
    _refuse_idle_math(adoption)
    if not script:
        _show_findings(type(built).__name__, findings, adoption)
    if math:
        _show_math(math)
    cases, patch = table.cases_text(adoption, findings, counts), lesson.patch if lesson else ""
    _show_written(adopted.write(adoption, cases, folder, force=force, patch=patch), folder)
    _show_next_steps(importing, script, has_patch=bool(patch))


def _check_words(words: tuple[str, ...], script: str | None, weights: str | None) -> None:
    if script and weights:
        raise UsageError("--weights needs a model's config, so give MODEL in place of --script")
    if not script and len(words) != 1:
        raise UsageError("Give one MODEL, or --script FILE with the script's arguments after --")
    if not script and words[0].endswith(".py"):
        raise UsageError(f"{words[0]} is no config. Write --script {words[0]}")


def _refuse_idle_math(adoption: Adoption) -> None:
    if adoption.math and not adoption.modules_with_math:
        raise Refusal(
            f"--math {adoption.math} serves blocks and MLPs whose weights are wide or in "
            f"{adoption.math}, and this model has none. Leave it out."
        )


def _build(name: str, is_quantised: bool) -> tuple[Any, str]:
    """The model of a config, and the dtype of its products."""
    machine.require_packages("adopting", ["torch"], extra="adopt")
    from kgen.adopt import diffusers_model

    if config := diffusers_model.config_of(name):
        return diffusers_model.build(config, name), "bf16"  # Such a config names no dtype.
    machine.require_packages("adopting", ["transformers"], extra="adopt")
    from kgen.adopt import model

    built = model.build(name)
    return built, model.usual_dtype(built, is_quantised)


def _learn(script: str, args: tuple[str, ...], importing: Importing, force: bool) -> "Lesson":
    from kgen.adopt.script import learning, summary

    lesson = learning.learn(script, args, importing, partial(click.echo, err=True))
    for line in *summary.table(lesson, importing.folder / adopted.PATCH), *summary.verdict(lesson):
        click.echo(line)
    if lesson.check.has_failed and not force:
        raise Refusal(
            "The two runs differ by more than rounding should, so nothing was written. If the "
            "script draws numbers that its seeds do not fix, fix them, or add --force."
        )
    return lesson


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
        wide_kind = kind.rpartition("_")[0] if kind.endswith(tuple(WEIGHTS)) else kind
        if kind in names or wide_kind in names:
            where = names.get(kind) or names[wide_kind]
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


def _show_math(math: str) -> None:
    from kgen.runtime.swap.eight_bit import _ROWS_FOR_8_BITS

    click.echo(
        f"Blocks and MLPs will multiply in {math}, from {_ROWS_FOR_8_BITS} tokens in a call. "
        "That changes results."
    )


def _show_written(written: adopted.Written, folder: Path) -> None:
    report_written(written.changed)
    for path in written.unchanged:
        click.echo(f"Unchanged {path}")
    click.echo(f"{written.cases} {folder / adopted.CASES}")
    for path in written.left_over:
        click.echo(f"swap.py no longer uses {path}.")
    for path in Folder(folder).unused:
        click.echo(f"Nothing needs {path} any more, so you may delete it.")


def _show_next_steps(importing: Importing, script: str | None, has_patch: bool) -> None:
    if has_patch:
        patch = importing.folder / adopted.PATCH
        click.echo(f"Wrote {patch}. Read it, and then run:")
        click.echo(f"  git apply {shlex.quote(str(patch))}")
    click.echo("In your code:")
    lines = importing.lines("swap", Path(script).resolve() if script else None)
    for line in *lines, "print(swap(model))":
        click.echo(f"  {line}")
