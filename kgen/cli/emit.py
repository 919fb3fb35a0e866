"""The `kgen emit` command."""

from pathlib import Path
from typing import Any

import click

from kgen.cli.found import folder_option, force_option, report_written
from kgen.spec.flags import SPEC_PARAMETERS, make_spec
from kgen.spec.interface import usage
from kgen.spec.ops import OPS
from kgen.spec.variant import Spec
from kgen.vendor import files
from kgen.vendor.folder import Folder
from kgen.vendor.kinds import MODULE, RUNTIME, Recipe


@click.command(params=list(SPEC_PARAMETERS), epilog=f"OP is one of {', '.join(OPS)}.")
@folder_option
@click.option("--stdout", is_flag=True, help="Print the module, and write nothing.")
@force_option
def emit(folder: Path, stdout: bool, force: bool, **flags: Any) -> None:
    """Write the module NAME.py and its shim NAME_precompile.py."""
    spec = make_spec(**flags)
    if stdout:
        _print_module(spec)
        return
    written = files.emit(spec, folder, force=force)
    report_written(written)
    for path in files.paths_of(spec, folder):
        if all(comparison.path != path for comparison in written):
            click.echo(f"Unchanged {path}")
    for path in Folder(folder).unused:
        click.echo(f"Nothing needs {path} any more, so you may delete it.")
    click.echo(usage(spec))


def _print_module(spec: Spec) -> None:
    # As bytes, so that they are the file's on any console.
    click.echo(files.text_of(Recipe.of(MODULE, spec)).encode(), nl=False)
    if spec.shared:
        runtime = Recipe.of(RUNTIME, spec).file_name
        click.echo(f"This module needs {runtime} beside it. `kgen update` writes that.", err=True)
