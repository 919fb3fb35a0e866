"""Finding generated files and reporting on them, for the commands that do either."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import click

from kgen.errors import Refusal
from kgen.vendor import originals, search
from kgen.vendor.comparison import Comparison

paths_argument = click.argument(
    "paths", nargs=-1, metavar="[PATH]...", type=click.Path(exists=True, path_type=Path)
)
folder_option = click.option(
    "-o",
    "--output",
    "folder",
    metavar="DIR",
    default="generated",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder to write to (default generated).",
)
force_option = click.option(
    "--force", is_flag=True, help="Overwrite a file that was edited, or is not kgen's."
)


class Found(NamedTuple):
    files: list[Path]
    skipped: int  # Files and folders that may be generated, or hold some that are.


def find(paths: tuple[Path, ...]) -> Found:
    paths = paths or (Path(),)
    skipped: list[Refusal] = []
    files = search.find_generated(paths, skipped.append)
    for reason in skipped:
        click.echo(f"{reason} It was skipped.", err=True)
    if not files:
        click.echo(f"No generated files under {', '.join(str(path.absolute()) for path in paths)}.")
    return Found(files, len(skipped))


def report_written(written: Iterable[Comparison]) -> None:
    for comparison in written:
        click.echo(f"{comparison.action} {comparison.path}")
        if comparison.replaced_command:
            click.echo(f"  in place of: {comparison.replaced_command}")
        for line in comparison.dropped_tuning():
            click.echo(f"  dropped its tuning: {line}")
        if comparison.discards_edit:
            click.echo("  discarded its edit")
        if comparison.new_conflict:
            click.echo(f"  with a conflict at line {comparison.new_conflict}")
        if copy := originals.new_copy_path(comparison):
            click.echo(f"  commit its original with it: {copy}")


def count(files: int) -> str:
    return f"{files} file{'' if files == 1 else 's'}"
