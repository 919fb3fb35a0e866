"""Runs kgen's commands, and skips the tests that need a GPU where there is none."""

import os
import shlex
from functools import cache
from importlib.util import find_spec

import pytest
from click.testing import CliRunner

from kgen.cli import main

NEEDS_GPU = "needs a GPU"


@cache
def has_gpu():
    import torch  # Late, since the generator's tests run without it.

    return torch.cuda.is_available()


if find_spec("torch") and not has_gpu():  # Triton reads it when any test first imports it.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail if there is no GPU")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not has_gpu():
        raise pytest.UsageError("--require-gpu: torch finds no GPU on this machine")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason=NEEDS_GPU))


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum(NEEDS_GPU in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(
            f"Tests that need a GPU and were skipped: {count}. `make test-gpu` runs them."
        )


@pytest.fixture
def kgen(tmp_path, monkeypatch):
    """Runs a command in an empty folder, asserts its exit code, and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run(command: str, exit_code: int = 0) -> str:
        result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.output

    return run


@pytest.fixture
def snapshot(tmp_path):
    """Every file's bytes and identity, to show that a command wrote nothing."""
    return lambda: {
        path: (path.read_bytes(), path.stat().st_ino, path.stat().st_mtime_ns)
        for path in tmp_path.rglob("*")
        if path.is_file()
    }
