import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from kgen.cli import main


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
def module(kgen) -> Path:
    kgen("emit mm --no-backward")
    return Path("generated/mm_bf16.py")


@pytest.fixture
def shim(module) -> Path:
    return Path("generated/mm_bf16_precompile.py")


@pytest.fixture
def snapshot(tmp_path):
    """Every file's bytes and identity, to show that a command wrote nothing."""
    return lambda: {
        path: (path.read_bytes(), path.stat().st_ino, path.stat().st_mtime_ns)
        for path in tmp_path.rglob("*")
        if path.is_file()
    }
