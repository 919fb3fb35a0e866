import os
import subprocess
import sys

import click
import pytest

from kgen import __version__
from kgen.cli import main
from kgen.epilogue import LANGUAGE
from kgen.errors import Refusal, UsageError
from kgen.spec.ops import OPS


def python(*arguments, **options) -> subprocess.CompletedProcess:
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


def test_version(kgen):
    assert kgen("--version") == f"kgen {__version__}\n"


def test_list_shows_ops_flags_shapes_and_the_language(kgen):
    output = kgen("list")
    assert set(OPS) <= set(output.splitlines())
    assert "beta" in output and "(M, 1)" in output and "--batch-invariant" in output
    assert LANGUAGE.strip() in output


def test_help_shows_the_bias_shapes(kgen):
    assert "row (M, 1), column (N,) as in nn.Linear" in " ".join(kgen("emit --help").split())


@pytest.mark.parametrize(
    ("error", "exit_code", "message"),
    [
        (UsageError("Use less."), 2, "Error: Use less."),
        (Refusal("Not now."), 1, "Error: Not now."),
    ],
)
def test_any_commands_error_becomes_an_exit_code(kgen, monkeypatch, error, exit_code, message):
    def fail():
        raise error

    monkeypatch.setitem(main.commands, "fail", click.Command("fail", callback=fail))
    assert message in kgen("fail", exit_code)


@pytest.mark.slow
def test_the_generator_imports_neither_torch_nor_triton(tmp_path):
    script = """
import sys
from kgen.cli import main
for command in ("emit mm --no-backward", "list", "check", "update", "--help"):
    main(command.split(), standalone_mode=False)
assert not {"torch", "triton", "numpy"} & set(sys.modules)
"""
    python("-c", script, cwd=tmp_path)


@pytest.mark.slow
def test_emit_gives_the_same_bytes_in_any_process(kgen, tmp_path):
    command = "emit addmm --bias row --stdout"
    environment = os.environ | {"PYTHONHASHSEED": "1", "LC_ALL": "C"}
    printed = python("-m", "kgen", *command.split(), cwd=tmp_path, env=environment).stdout
    assert printed == kgen(command)


def test_a_check_that_passes_formats_nothing(kgen):
    """Black is nine tenths of the time that it takes to write a file."""
    kgen("emit mul_relu --no-backward --shared")
    script = """
import sys
from kgen.cli import main
for command in ("check", "update", "emit mul_relu --no-backward --shared"):
    main(command.split(), standalone_mode=False)
assert "black" not in sys.modules
"""
    python("-c", script)
