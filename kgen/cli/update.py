"""The `kgen update` command."""

from pathlib import Path

import click

from kgen.cli.found import count, find, paths_argument, report_written
from kgen.errors import Refusal, UsageError
from kgen.vendor import renewal


@click.command()
@paths_argument
@click.option("--merge", is_flag=True, help="Carry edits to the new version. Needs git.")
@click.option("--force", is_flag=True, help="Discard edits, and restore kgen's own layout.")
def update(paths: tuple[Path, ...], merge: bool, force: bool) -> None:
    """Regenerate files from their own headers.

    Each PATH is a file, or a folder to search. The default is the current folder. A module and
    its shim are renewed together, and so are files that share a runtime.
    """
    if merge and force:
        raise UsageError("--merge keeps edits and --force discards them. Give only one.")
    seen = updated = refused = conflicts = 0
    for result in renewal.update(find(paths).files, paths, force=force, merge=merge):
        seen += len(result.paths)
        updated += len(result.written)
        refused += len(result.refused)
        conflicts += sum(bool(each.new_conflict) for each in result.written)
        report_written(result.written)
        for path in result.kept:
            click.echo(f"Kept the edit in {path}")
        for reason in result.reasons:
            click.echo(reason, err=True)

    faults = []
    if refused:
        faults.append(f"{refused} of {count(seen)} could not be updated.")
    if conflicts:
        faults.append(
            f"Resolve the conflicts in {count(conflicts)}, and then run `kgen accept` there. "
            "`kgen check` shows your edit in each conflict."
        )
    if faults:
        raise Refusal(" ".join(faults))
    if seen:
        click.echo(f"{updated} of {count(seen)} updated.")
