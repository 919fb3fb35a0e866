"""TRITON_INTERPRET=1 without the tests' patch, which users do not have."""

import pytest
from catalogue import BMM, FP32, GATE, LINEAR_GELU, MM, MUL_RELU, SWIGLU
from support import run_script

OTHERS = [BMM, FP32, LINEAR_GELU, SWIGLU, MUL_RELU, GATE]


@pytest.mark.parametrize("commands", [[MM], pytest.param(OTHERS, marks=pytest.mark.slow)])
def test_right_values_or_an_error_that_names_the_remedy(commands):
    bare = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    outcomes = run_script("script_bare_interpreter.py", *commands, **bare).splitlines()
    assert len(outcomes) == 2 * len(commands)
    assert set(outcomes) <= {"right", "refused"}, outcomes
