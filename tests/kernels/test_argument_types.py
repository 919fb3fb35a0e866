"""An argument of the wrong type gets an error that names it, before any launch."""

import numpy as np
import pytest
import torch
from catalogue import BADDBMM, BMM, CAPPED, GATE, LINEAR, MM, MUL_RELU, ROW, SWIGLU
from paths import launches
from subject import Subject

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

NOT_TENSORS = {
    "None": lambda tensor: None,
    "str": lambda tensor: "3",
    "list": torch.Tensor.tolist,
    "number": lambda tensor: 3.0,
    "array": lambda tensor: tensor.float().cpu().numpy(),
    "sparse": torch.Tensor.to_sparse,
}


def assert_named(subject, function, inputs, name):
    with (
        launches(subject.module, run=False) as launched,
        pytest.raises((TypeError, RuntimeError), match=rf"\b{name}\b"),
    ):
        function(**inputs)
    assert not launched


@pytest.mark.parametrize("kind", NOT_TENSORS)
@pytest.mark.parametrize("command", [MM, ROW, BMM, BADDBMM, LINEAR, CAPPED, SWIGLU, MUL_RELU, GATE])
def test_each_tensor(command, kind):
    subject = Subject(command)
    inputs = subject.inputs()
    if subject.op.product and not subject.op.weighted:
        inputs["out"] = subject.by_torch(**inputs)
    for name, tensor in inputs.items():
        optional = name in ("bias", "out")
        if torch.is_tensor(tensor) and not (optional and kind == "None"):
            wrong = {name: NOT_TENSORS[kind](tensor)}
            assert_named(subject, subject, inputs | wrong, name)
            without_out = {key: value for key, value in inputs.items() if key != "out"}
            assert_named(subject, subject, without_out | wrong, name)


@pytest.mark.parametrize("command, name", [(MM, "input"), (ROW, "mat2"), (LINEAR, "weight")])
def test_compressed_sparse_operand(command, name):
    subject = Subject(command)
    inputs = subject.inputs()
    assert_named(subject, subject, inputs | {name: inputs[name].to_sparse_csr()}, name)


@pytest.mark.parametrize("kind", ["None", "list", "sparse"])
@pytest.mark.parametrize("command", [MM, ROW, MUL_RELU])
def test_each_tensor_of_a_backward_function(command, kind):
    subject = Subject(command)
    inputs = subject.inputs()
    inputs["grad"] = subject.by_torch(**inputs)
    backward = getattr(subject.module, f"{subject.op.name}_backward")
    for name, tensor in inputs.items():
        if kind == "None" and name == subject.op.bias:  # It then gets no gradient.
            continue
        assert_named(subject, backward, inputs | {name: NOT_TENSORS[kind](tensor)}, name)


@pytest.mark.parametrize("wrong", [None, "3", b"3", [3], 3j, torch.ones(2)], ids=repr)
@pytest.mark.parametrize("command, name", [(ROW, "alpha"), (BADDBMM, "beta"), (CAPPED, "cap")])
def test_each_number(command, name, wrong):
    subject = Subject(command)
    assert_named(subject, subject, subject.inputs() | {name: wrong}, name)


@pytest.mark.parametrize("number", [True, np.float32(1), np.int64(1), torch.tensor(1.0)], ids=repr)
def test_what_torch_takes_for_a_number_is_taken(number):
    subject = Subject(ROW)
    inputs = subject.inputs()
    subject.check_result(subject(**inputs, alpha=number, beta=number), **inputs)


@pytest.mark.parametrize("wrong", ["float32", 0, [torch.float32]], ids=repr)
@pytest.mark.parametrize("command", [MM, LINEAR])
def test_out_dtype(command, wrong):
    subject = Subject(command)
    assert_named(subject, subject, subject.inputs() | {"out_dtype": wrong}, "out_dtype")
