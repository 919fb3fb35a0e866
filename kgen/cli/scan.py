"""The `kgen scan` command."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import click
from packaging.version import Version

from kgen.cli.options import OUTPUT_FILE
from kgen.errors import Refusal, UsageError
from kgen.measure import machine
from kgen.scan.report import HEADER, as_csv, as_text
from kgen.scan.rows import Row, tally
from kgen.scan.script import run_script
from kgen.vendor import disk
from kgen.vendor.snapshot import Snapshot


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-o",
    "--output",
    metavar="CSV",
    type=OUTPUT_FILE,
    help="Write the rows here, for the --cases of bench, tune and the shims.",
)
@click.argument("script", type=click.Path(exists=True))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def scan(output: Path | None, script: str, args: tuple[str, ...]) -> None:
    """Run a Python script, and list its matrix products by their share of FLOPs.

    Everything after SCRIPT goes to the script, and the exit code is the script's.
    """
    before = Snapshot()
    if output:
        _check_output(output, [script, *args])
        before.content(output)  # The script may write a file of this name.
    _check_machine()
    exit_code, events = run_script(script, args)
    found = tally(events)
    try:
        outcome = f"\n\n{_save(found.rows, output, before)}" if output else ""
    except Refusal as error:
        click.echo(f"Error: {error}", err=True)
        outcome, exit_code = "", exit_code or 1
    click.echo(f"\n{as_text(found)}{outcome}")
    raise SystemExit(exit_code)


def _check_output(path: Path, command: Sequence[str]) -> None:
    """Refuses now what would otherwise fail after the script's whole run."""
    target = disk.real(path)
    # A path may be part of a word, as in --data=a.csv or files=[a.csv,b.csv].
    words = [part for word in command for part in (word, *re.split(r"[=,:\[\]]", word))]
    if target.suffix.lower() == ".py" or any(disk.is_same(path, Path(word)) for word in words):
        raise UsageError(
            f"-o {path} would overwrite a script or one of its arguments. "
            "Choose another name, such as cases.csv"
        )
    if disk.exists(path) and not path.is_file():
        raise UsageError(f"-o {path} is not a plain file. Choose another name")
    if (opening := disk.opening(path)) and not opening.startswith(HEADER):
        raise UsageError(
            f"-o {path} is not a table that `kgen scan` wrote, and the script may need it. "
            "Choose another name, or delete it"
        )
    if not target.parent.is_dir():
        raise UsageError(f"-o {path}: there is no folder {target.parent}. Create it first")
    if not os.access(target.parent, os.W_OK):
        raise UsageError(f"-o {path}: {target.parent} is read-only. Choose another folder")


def _check_machine() -> None:
    from importlib.metadata import version  # Slow to import, and no other command needs it.

    if os.name != "posix":
        raise Refusal("scanning needs named pipes, which Windows lacks. Run it in WSL")
    machine.require_packages("scanning", ["torch"])
    if Version(found := version("torch")).release < (2, 11):
        raise Refusal(f"scanning needs torch 2.11 or later, and this is {found}. Upgrade it")


def _save(rows: Sequence[Row], path: Path, before: Snapshot) -> str:
    served = [row for row in rows if not row.obstacle]
    if not served:
        return f"There is no row to write, so {path} was not touched."
    before.write({path: as_csv(served)})
    return f"Wrote {path}" if served == rows else f"Wrote {path}, without what is not served"
