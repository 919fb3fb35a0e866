"""The `kgen check` command."""

from pathlib import Path

import click

from kgen.cli.found import count, find, paths_argument
from kgen.errors import Refusal
from kgen.vendor import checking, edits, originals
from kgen.vendor.comparison import Comparison, State, command_line

DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


@click.command()
@paths_argument
def check(paths: tuple[Path, ...]) -> None:
    """Check that generated files are current, and have no edit that was not accepted.

    Each PATH is a file, or a folder to search. The default is the current folder.
    """
    found = find(paths)
    checked = failed = 0
    for result in checking.check(found.files):
        checked += 1
        if isinstance(result, Refusal):
            failed += 1
            click.echo(f"{result}\n")
        elif result.cures:
            failed += 1
            _show(result)
        elif result.comparison.state is State.ACCEPTED:
            _note_acceptance(result.comparison)
    if failed:
        raise Refusal(f"{failed} of {count(checked)} failed the check.")
    if found.skipped:
        click.echo(f"{count(checked)} checked and current, and {found.skipped} skipped unchecked.")
    elif checked:
        click.echo(f"{count(checked)} checked: all current.")


def _note_acceptance(accepted: Comparison) -> None:
    """A lost copy is easy to write again now, and may be beyond reach after an upgrade."""
    assert accepted.found
    click.echo(f"{accepted.path} has an accepted edit.")
    copy = originals.copy_path(accepted.path, accepted.found.checksum)
    if not copy.exists():
        command = command_line("accept", [accepted.path])
        click.echo(f"  An upgrade needs its original, {copy}. Run `{command}`, and commit that.")


def _show(finding: checking.Finding) -> None:
    comparison = finding.comparison
    click.secho(f"{comparison.path} {comparison.verdict}.", bold=True)
    if comparison.has_edit:
        _show_edit(comparison)
    for effect, command in finding.cures.items():
        click.echo(f"To {effect}, run: {command}")
    click.echo()


def _show_edit(edited: Comparison) -> None:
    try:
        lines = edits.diff(edited)
    except Refusal as refusal:
        click.echo(f"The edit cannot be shown: {refusal}")
        return
    for line in lines:
        click.secho(line, fg=DIFF_COLOURS.get(line[0]))
