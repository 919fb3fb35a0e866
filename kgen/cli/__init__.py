"""The `kgen` command. Each subcommand has a file."""

import io
import sys
from contextlib import suppress
from typing import Any

import click

from kgen import __version__
from kgen.cli import accept, adopt, bench, check, emit, list_ops, scan, tune, update
from kgen.errors import Refusal, UsageError


class Commands(click.Group):
    """Shows a user's mistake in any command as a message and an exit code."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # As stderr does.
        try:
            return super().main(*args, **kwargs)
        except OSError as error:  # Such as output that goes to a full disk.
            _drop_unwritten_output()
            sys.exit(f"Error: {error}")

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UsageError as error:
            raise click.UsageError(str(error)) from None
        except Refusal as error:
            raise click.ClickException(str(error)) from None


def _drop_unwritten_output() -> None:
    """Or Python would try again on its way out, and exit with 120."""
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError):
            sys.stdout.close()


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="kgen %(version)s")
def main() -> None:
    """Write standalone Triton modules that replace torch's matrix products."""


for command in (emit.emit, list_ops.list_ops, check.check, update.update, accept.accept):
    main.add_command(command)
for command in (adopt.adopt, scan.scan, bench.bench, tune.tune):
    main.add_command(command)
