"""A wrong argument gets a clear error before any launch."""

import re

import pytest
import torch
from catalogue import BADDBMM, BMM, CAPPED, FULL, LINEAR, MM, MUL_RELU, ROW, SWIGLU
from paths import launches
from subject import BATCH, K, M, N, Subject
from support import randn


def assert_refused(subject, inputs, *words):
    with launches(subject.module) as launched, pytest.raises(RuntimeError) as refusal:
        subject(**inputs)
    assert not launched
    for word in words:
        assert re.search(word, str(refusal.value)), str(refusal.value)


@pytest.mark.parametrize(
    "command, name, shape",
    [
        (MM, "input", (K,)),
        (MM, "input", (1, M, K)),
        (MM, "mat2", (K + 1, N)),
        (MM, "mat2", ()),
        (MM, "out", (M, N + 1)),
        (MM, "out", (M * N,)),
        (ROW, "mat1", (M, K + 1)),
        (ROW, "input", (M,)),
        (ROW, "input", (M + 1, 1)),
        (ROW, "input", (1, M, N)),
        (ROW, "input", (0,)),
        (BMM, "input", (M, K)),
        (BMM, "mat2", (1, K, N)),
        (BADDBMM, "batch2", (BATCH, K + 1, N)),
        (BADDBMM, "input", (BATCH + 1, M, N)),
        (LINEAR, "input", ()),
        (LINEAR, "input", (M // 2, 2 * K)),
        (LINEAR, "weight", (K,)),
        (LINEAR, "weight", (K, N)),
        (LINEAR, "bias", (N + 1,)),
        (SWIGLU, "gate_weight", (N, K + 1)),
        (SWIGLU, "up_weight", (N + 1, K)),
        (MUL_RELU, "x", (M,)),
        (MUL_RELU, "y", (N,)),
        (CAPPED, "skip", (M + 1, N)),
    ],
    ids=str,
)
def test_wrong_shape_is_named(command, name, shape):
    subject = Subject(command)
    inputs = subject.inputs() | {name: randn(*shape, dtype=subject.dtype)}
    assert_refused(subject, inputs, rf"\b{name}\b", ", ".join(map(str, shape)))


def test_bias_is_checked_even_if_beta_is_zero():
    subject = Subject(ROW)
    assert_refused(subject, subject.inputs(bias=(M,)) | {"beta": 0}, "input")


@pytest.mark.parametrize(
    "command, name, dtype",
    [
        (MM, "mat2", torch.float16),
        (MM, "out", torch.float32),
        (ROW, "input", torch.float16),
        (ROW, "mat1", torch.int16),
        (BADDBMM, "batch2", torch.float16),
        (LINEAR, "bias", torch.float16),
        (SWIGLU, "up_weight", torch.float32),
        (CAPPED, "skip", torch.float64),
    ],
    ids=str,
)
def test_wrong_dtype_is_named(command, name, dtype):
    subject = Subject(command)
    inputs = subject.inputs()
    wrong = inputs.get(name, randn(M, N)).to(dtype)
    assert_refused(subject, inputs | {name: wrong}, rf"\b{name}\b", str(dtype).split(".")[1])


@pytest.mark.parametrize("command", [MM, ROW, LINEAR, MUL_RELU])
def test_missing_dtype_names_the_flag_that_serves_it(command):
    subject = Subject(command)
    assert_refused(subject, subject.inputs(dtype=torch.float16), "kgen emit", "--dtype (fp16|any)")


def test_float64_is_refused():
    subject = Subject(BADDBMM)
    assert_refused(subject, subject.inputs(dtype=torch.float64), "float64")


@pytest.mark.parametrize("out_dtype", [torch.float16, torch.float64, torch.int32], ids=str)
def test_wrong_out_dtype(out_dtype):
    subject = Subject(MM)
    assert_refused(subject, subject.inputs() | {"out_dtype": out_dtype}, "out_dtype")


@pytest.mark.parametrize("device", ["meta", pytest.param("cpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["input", "mat1", "mat2", "out"])
def test_mixed_devices(name, device):
    subject = Subject(ROW)
    inputs = subject.inputs() | ({"out": randn(M, N)} if name == "out" else {})
    subject(**inputs)  # What the module keeps from a good call must not let the bad one pass.
    assert_refused(subject, inputs | {name: inputs[name].to(device)}, device)


def test_out_whose_elements_overlap():
    subject = Subject(MM)
    assert_refused(subject, subject.inputs() | {"out": randn(1, N).expand(M, N)}, "out")


def test_out_with_an_input_that_needs_a_gradient():
    subject = Subject(MM)
    assert_refused(subject, subject.inputs(requires_grad=True) | {"out": randn(M, N)}, "out")


@pytest.mark.parametrize("name", ["input", "mat1", "mat2"])
def test_module_without_backward_refuses_to_drop_a_gradient(name):
    subject = Subject(FULL)
    inputs = subject.inputs()
    inputs[name].requires_grad_()
    with torch.no_grad():
        subject.check(**inputs)
    assert_refused(subject, inputs, "--no-backward")
