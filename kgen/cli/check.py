"""The `kgen check` command."""

from pathlib import Path

import click

from kgen.cli.found import count, find, paths_argument
from kgen.errors import Refusal
from kgen.vendor import upkeep
from kgen.vendor.comparison import State

DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
EFFECTS = {State.MISSING: "restore it", State.STALE: "mend it", State.EDITED: "discard the edit"}


@click.command()
@paths_argument
def check(paths: tuple[Path, ...]) -> None:
    """Check that generated files are current and unedited.

    Each PATH is a file, or a folder to search. The default is the current folder.
    """
    found = find(paths)
    checked = failed = 0
    for result in upkeep.check(found.files):
        checked += 1
        if result is not None:
            failed += 1
            _show(result)
    if failed:
        raise Refusal(f"{failed} of {count(checked)} failed the check.")
    if found.skipped:
        click.echo(f"{count(checked)} checked and current, and {found.skipped} skipped unchecked.")
    elif checked:
        click.echo(f"{count(checked)} checked: all current.")


def _show(result: upkeep.Fault | Refusal) -> None:
    if isinstance(result, Refusal):
        click.echo(f"{result}\n")
        return
    comparison = result.comparison
    click.secho(f"{comparison.path} {comparison.verdict}.", bold=True)
    for line in comparison.diff():
        click.secho(line, fg=DIFF_COLOURS.get(line[0]))
    effect = EFFECTS[comparison.state] if comparison.recipe else "remove it"
    click.echo(f"To {effect}, run: {result.command}\n")
