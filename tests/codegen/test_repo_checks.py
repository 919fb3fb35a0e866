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
    "swiglu --activation gelu_tanh",
    "mul_relu --cpu torch",
    "pointwise --name power --epilogue 'x ** p + y' --input p:scalar --input y:row",
]
OWN_KINDS = [
    "linear_cross_entropy",
    "linear_log_probs",
    "linear_log_probs --no-backward --cpu torch --name warm_logs --epilogue x/t --input t:scalar",
    "linear_cross_entropy --dtype fp32 --no-backward --cpu torch",
    "linear_cross_entropy --dtype any --cpu torch --name a_soft_cap_with_a_name_that_breaks_lines "
    "--epilogue 'cap * tanh(x / cap)' --input cap:scalar",
    "linear_cross_entropy --dtype fp16 --no-backward --name warm --epilogue x/t --input t:scalar",
    "grouped_mm",
    "grouped_mm --dtype any --cpu torch --name groups_with_a_name_that_breaks_lines",
    "grouped_mm --dtype fp32 --no-backward",
    "experts",
    "experts --lora --dtype any --cpu torch",
    "experts --dtype any --activation gelu --cpu torch",
    "experts --dtype fp16 --activation relu --no-backward",
    "experts --dtype fp32 --activation gelu_tanh --name experts_with_a_name_that_breaks_lines",
]
LAYERS = [
    "linear --weights int4",
    "linear --weights nf4 --activation silu --cpu torch",
    "linear --weights nf4 --lora --dtype any",
    "mlp --weights nf4 --lora --cpu torch",
    "qkv --weights fp8 --dtype any",
    "linear --lora",
    "linear --lora --dtype fp32 --no-backward --cpu torch",
    "linear --lora --weights fp8 --dtype any --activation silu --cpu torch",
    "linear --weights fp8 --dtype any --activation gelu --cpu torch",
    "linear --weights int8 --dtype fp32 --no-backward",
    "linear --weights int4 --dtype fp16 --name a_quantised_layer_with_a_name_that_breaks_lines "
    "--epilogue 'x * y + s' --input y:full --input s:scalar",
]
CHECKS = [
    "mypy --ignore-missing-imports",
    "ruff check --isolated --extend-select B,I,UP",
    "ruff format --isolated --check",
    "pyupgrade --py310-plus",
]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["", "--shared"])
@pytest.mark.parametrize(
    "commands", [COMMANDS, OWN_KINDS, LAYERS], ids=["products", "own kinds", "layers"]
)
def test_a_repos_checks_find_nothing(kgen, tmp_path, commands, form):
    for command in commands:
        kgen(f"emit {command} {form} -o kernels")
    files = sorted(tmp_path.glob("kernels/*.py"))
    for check in CHECKS:
        command = [sys.executable, "-m", *check.split(), *files]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
