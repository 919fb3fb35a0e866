"""Finding generated files and reporting on them, for the commands that do either."""

from collections.abc import Iterable
from pathlib import Path

import click

from kgen.vendor import disk, files

paths_argument = click.argument(
    "paths", nargs=-1, metavar="[PATH]...", type=click.Path(exists=True, path_type=Path)
)


def find(paths: tuple[Path, ...]) -> list[Path]:
    paths = paths or (Path(),)
    found = disk.find_generated(paths)
    if not found:
        click.echo(f"No generated files under {', '.join(str(path.absolute()) for path in paths)}.")
    return found


def report_written(written: Iterable[files.Comparison]) -> None:
    for comparison in written:
        click.echo(f"Wrote {comparison.path}")
        if comparison.replaced_command:
            click.echo(f"  in place of: {comparison.replaced_command}")
        for line in comparison.dropped_tuning():
            click.echo(f"  dropped its tuning: {line}")


def count(found: list[Path]) -> str:
    return f"{len(found)} file{'' if len(found) == 1 else 's'}"
