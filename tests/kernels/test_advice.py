"""The command in an error or a warning can be pasted, and then serves old calls and new."""

import re
import shlex

import pytest
import torch
from catalogue import CAPPED, ROW
from losses import LOSS, assert_right, loss_inputs
from subject import Subject
from support import import_file

from kgen.spec.flags import parse_command

ADVICE = re.compile(r"import (\w+) from (\w+) after you run: kgen (.*)")


@pytest.fixture
def emitted(kgen, tmp_path):
    """Emits a command's function into a folder that needs quotes, or follows some advice."""
    folder = tmp_path / "Jo's {kernels}"

    def function_in(name, function):
        return getattr(import_file(folder / f"{name}.py", f"advised_{name}"), function)

    def emit(command):
        if advice := ADVICE.search(command):
            kgen(advice[3])
            return function_in(advice[2], advice[1])
        kgen(f"emit {command} --no-shim -o {shlex.quote(str(folder))}")
        spec = parse_command(command)
        return function_in(spec.name, spec.function)

    return emit


@pytest.mark.slow
@pytest.mark.parametrize("command", [ROW, CAPPED, f"{ROW} --shared"])
def test_for_a_dtype(emitted, command):
    subject = Subject(command.removesuffix(" --shared"))
    with pytest.raises(RuntimeError) as refusal:
        emitted(command)(**subject.inputs(dtype=torch.float16))
    advised = emitted(str(refusal.value))
    for dtype in (torch.bfloat16, torch.float16):
        inputs = subject.inputs(dtype=dtype)
        subject.check_result(advised(**inputs), **inputs)


@pytest.mark.slow
def test_for_a_dtype_of_the_loss(emitted):
    inputs = loss_inputs(24, 70, 16, torch.float16)
    with pytest.raises(RuntimeError) as refusal:
        emitted(LOSS)(**inputs)
    assert_right(emitted(str(refusal.value)), inputs)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("flags", ["", "--shared --name fused"])
def test_for_a_bias(emitted, flags, trains):
    subject, function = Subject(ROW), emitted(f"{ROW} {flags}")
    with pytest.warns(UserWarning, match="fast for a row bias only") as caught:
        function(**subject.inputs(bias="column", requires_grad=trains))
    assert [warning.filename for warning in caught] == [__file__]
    advised = emitted(str(caught[0].message))
    for form in ("row", "column"):
        inputs = subject.inputs(bias=form)
        subject.check_result(advised(**inputs), **inputs)


def test_a_dtype_that_no_module_takes_gets_no_command():
    subject = Subject(ROW)
    with pytest.raises(RuntimeError, match=r"got torch.float64. Convert it with \.to\(\)$"):
        subject(**subject.inputs(dtype=torch.float64))
