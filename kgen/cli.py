"""The `kgen` command."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from kgen import __version__, disk, files
from kgen.bench.command import bench
from kgen.errors import Refusal, UsageError
from kgen.flags import SPEC_PARAMETERS, make_spec
from kgen.interface import usage
from kgen.listing import listing
from kgen.ops import OPS
from kgen.tune.command import tune

DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}

paths_argument = click.argument(
    "paths", nargs=-1, metavar="[PATH]...", type=click.Path(exists=True, path_type=Path)
)


class Commands(click.Group):
    """Shows a user's mistake in any command as a message and an exit code."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UsageError as error:
            raise click.UsageError(str(error)) from None
        except Refusal as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="kgen %(version)s")
def main() -> None:
    """Write standalone Triton modules that replace torch's matrix products."""


@main.command(params=list(SPEC_PARAMETERS), epilog=f"OP is one of {', '.join(OPS)}.")
@click.option(
    "-o",
    "--output",
    "folder",
    metavar="DIR",
    default="generated",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder to write to (default generated).",
)
@click.option("--stdout", is_flag=True, help="Print the module, and write nothing.")
@click.option("--force", is_flag=True, help="Overwrite a file that was edited, or is not kgen's.")
def emit(folder: Path, stdout: bool, force: bool, **flags: Any) -> None:
    """Write the module NAME.py and its shim NAME_precompile.py."""
    spec = make_spec(**flags)
    if stdout:
        click.echo(files.generate(spec)[f"{spec.name}.py"], nl=False)
        return
    written = files.emit(spec, folder, force=force)
    _report_written(written)
    for path in files.paths_of(spec, folder):
        if all(comparison.path != path for comparison in written):
            click.echo(f"Unchanged {path}")
    click.echo(usage(spec))


@main.command("list")
def list_ops() -> None:
    """Show the ops, their flags and signatures, and the epilogue language."""
    click.echo(listing())


@main.command()
@paths_argument
def check(paths: tuple[Path, ...]) -> None:
    """Check that generated files are current and unedited.

    Each PATH is a file, or a folder to search. The default is the current folder.
    """
    found = _find(paths)
    failed = sum(not _check_file(path) for path in found)
    if failed:
        raise Refusal(f"{failed} of {_count(found)} failed the check.")
    if found:
        click.echo(f"{_count(found)} checked: all current.")


@main.command()
@paths_argument
@click.option("--force", is_flag=True, help="Discard edits, and restore kgen's own layout.")
def update(paths: tuple[Path, ...], force: bool) -> None:
    """Regenerate files from their own headers.

    Each PATH is a file, or a folder to search. The default is the current folder.
    """
    found, updated, refused = _find(paths), 0, 0
    for path in found:
        try:
            written = files.update(path, force=force)
        except Refusal as refusal:
            click.echo(refusal, err=True)
            refused += 1
        else:
            _report_written(written)
            updated += len(written)
    if refused:
        raise Refusal(f"{refused} of {_count(found)} could not be updated.")
    if found:
        click.echo(f"{updated} of {_count(found)} updated.")


main.add_command(bench)
main.add_command(tune)


def _find(paths: tuple[Path, ...]) -> list[Path]:
    paths = paths or (Path(),)
    found = disk.find_generated(paths)
    if not found:
        click.echo(f"No generated files under {', '.join(str(path.absolute()) for path in paths)}.")
    return found


def _check_file(path: Path) -> bool:
    try:
        comparison = files.inspect(path)
    except Refusal as refusal:
        click.echo(f"{refusal}\n")
        return False
    if comparison.state is files.State.CURRENT:
        return True
    click.secho(f"{path} is {comparison.state.value}.", bold=True)
    for line in comparison.diff():
        click.secho(line, fg=DIFF_COLOURS.get(line[0]))
    effect = "discard the edit" if comparison.state is files.State.EDITED else "mend it"
    click.echo(f"To {effect}, run: {comparison.mending_command()}\n")
    return False


def _report_written(written: Iterable[files.Comparison]) -> None:
    for comparison in written:
        click.echo(f"Wrote {comparison.path}")
        if comparison.replaced_command:
            click.echo(f"  in place of: {comparison.replaced_command}")
        for line in comparison.dropped_tuning():
            click.echo(f"  dropped its tuning: {line}")


def _count(found: list[Path]) -> str:
    return f"{len(found)} file{'' if len(found) == 1 else 's'}"
