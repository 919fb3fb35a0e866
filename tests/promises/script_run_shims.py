"""Runs many shims in one process, since each new one would import torch again.

Reads pairs of a shim's path and a use as JSON, and prints their outcomes. A use is the shim's
command line, or an expression that calls `precompile`.
"""

import contextlib
import io
import json
import os
import runpy
import sys
from unittest import mock


def run_command(shim, flags):
    with mock.patch("sys.argv", [shim, *flags.split()]):
        try:
            runpy.run_path(shim, run_name="__main__")
        except SystemExit as stop:
            return f"exit {stop.code or 0}"
    return "exit 0"


def evaluate(shim, expression):
    try:
        return repr(eval(expression, runpy.run_path(shim, run_name="shim")))
    except ValueError:
        return "ValueError"


def outcome(shim, use):
    run = evaluate if use.startswith("precompile(") else run_command
    with (
        mock.patch("sys.path", [os.path.dirname(shim), *sys.path]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        result = run(shim, use)
    # This tells a --check that found a kernel missing from a failure, which exits 1 too.
    names_cache = printed.getvalue().strip() == os.environ["TRITON_CACHE_DIR"]
    return f"{result}, prints the cache" if names_cache else result


if __name__ == "__main__":
    print(json.dumps([outcome(shim, use) for shim, use in json.load(sys.stdin)]))
