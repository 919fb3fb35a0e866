"""Generated files pass the checks of a user's repo as they are. `make lint` has the catalogue."""

import subprocess
import sys

import pytest

COMMANDS = [
    "addmm --bias row",
    "linear --dtype any --activation gelu --cpu torch",
    "baddbmm --dtype fp32 --no-backward --cpu torch",
    "mm --batch-invariant",
    "addmm --name a_name_that_is_long_enough_to_break_lines",
    "swiglu --dtype fp16 --cpu torch",
    "mul_relu --cpu torch",
    "pointwise --name power --epilogue 'x ** p + y' --input p:scalar --input y:row",
]
CHECKS = [
    "mypy --ignore-missing-imports",
    "ruff check --isolated --extend-select B,I,UP",
    "ruff format --isolated --check",
    "pyupgrade --py310-plus",
]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["", "--shared"])
def test_a_repos_checks_find_nothing(kgen, tmp_path, form):
    for command in COMMANDS:
        kgen(f"emit {command} {form} -o kernels")
    files = sorted(tmp_path.glob("kernels/*.py"))
    for check in CHECKS:
        command = [sys.executable, "-m", *check.split(), *files]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
