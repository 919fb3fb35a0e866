"""The `kgen accept` command."""

from pathlib import Path

import click

from kgen.cli.found import count
from kgen.errors import Refusal
from kgen.vendor import accepting, disk
from kgen.vendor.comparison import command_line


@click.command()
@click.argument(
    "files",
    nargs=-1,
    required=True,
    metavar="FILE...",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
)
def accept(files: tuple[Path, ...]) -> None:
    """Record that the edit in a generated file is meant.

    `kgen check` then passes it until it changes again, and `kgen update --merge` carries the
    edit to later versions.
    """
    paths, refused = disk.distinct(map(disk.followed, files)), 0
    for path in paths:
        try:
            _report(path, accepting.accept(path))
        except Refusal as refusal:
            click.echo(refusal, err=True)
            refused += 1
    if refused:
        raise Refusal(f"{refused} of {count(len(paths))} could not be accepted.")


def _report(path: Path, acceptance: accepting.Acceptance | None) -> None:
    if acceptance is None:
        click.echo(f"{path} has no edit.")
        return
    click.echo(f"Accepted the edit in {path}")
    if acceptance.new_copy:
        click.echo(f"  commit its original with it: {acceptance.new_copy}")
    if acceptance.no_original:
        click.echo(f"  but it cannot be merged yet: {acceptance.no_original}")
    if acceptance.comparison.is_behind:
        merge = command_line("update --merge", [path])
        click.echo(f"  it is also stale, so `kgen check` fails until you run: {merge}")
