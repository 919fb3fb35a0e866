"""The `kgen check` command."""

from pathlib import Path

import click

from kgen.cli.found import count, find, paths_argument
from kgen.errors import Refusal
from kgen.vendor import files

DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


@click.command()
@paths_argument
def check(paths: tuple[Path, ...]) -> None:
    """Check that generated files are current and unedited.

    Each PATH is a file, or a folder to search. The default is the current folder.
    """
    found = find(paths)
    failed = sum(not _check_file(path) for path in found)
    if failed:
        raise Refusal(f"{failed} of {count(found)} failed the check.")
    if found:
        click.echo(f"{count(found)} checked: all current.")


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
