"""TRITON_INTERPRET=1 without the tests' patch, which users do not have."""

from support import run_script


def test_right_values_or_an_error_that_names_the_remedy():
    printed = run_script(
        "script_bare_interpreter.py", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES=""
    )
    assert printed
    assert set(printed.splitlines()) <= {"right", "refused"}
