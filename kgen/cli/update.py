"""The `kgen update` command."""

from pathlib import Path

import click

from kgen.cli.found import count, find, paths_argument, report_written
from kgen.errors import Refusal
from kgen.vendor import upkeep


@click.command()
@paths_argument
@click.option("--force", is_flag=True, help="Discard edits, and restore kgen's own layout.")
def update(paths: tuple[Path, ...], force: bool) -> None:
    """Regenerate files from their own headers.

    Each PATH is a file, or a folder to search. The default is the current folder. A module and
    its shim are renewed together, and so are files that share a runtime.
    """
    seen = updated = refused = 0
    for result in upkeep.update(find(paths).files, force=force):
        seen += len(result.paths)
        updated += len(result.written)
        report_written(result.written)
        if result.refusal:
            click.echo(result.refusal, err=True)
            refused += len(result.paths)
    if refused:
        raise Refusal(f"{refused} of {count(seen)} could not be updated.")
    if seen:
        click.echo(f"{updated} of {count(seen)} updated.")
