"""The `kgen update` command."""

from pathlib import Path

import click

from kgen.cli.found import count, find, paths_argument, report_written
from kgen.errors import Refusal
from kgen.vendor import files


@click.command()
@paths_argument
@click.option("--force", is_flag=True, help="Discard edits, and restore kgen's own layout.")
def update(paths: tuple[Path, ...], force: bool) -> None:
    """Regenerate files from their own headers.

    Each PATH is a file, or a folder to search. The default is the current folder.
    """
    found, updated, refused = find(paths), 0, 0
    for path in found:
        try:
            written = files.update(path, force=force)
        except Refusal as refusal:
            click.echo(refusal, err=True)
            refused += 1
        else:
            report_written(written)
            updated += len(written)
    if refused:
        raise Refusal(f"{refused} of {count(found)} could not be updated.")
    if found:
        click.echo(f"{updated} of {count(found)} updated.")
