"""`out=` and `out_dtype`."""

import pytest
import torch
from catalogue import BADDBMM, BMM, FP32, FULL, LINEAR, MM, ROW
from layouts import relaid
from subject import K, M, N, Subject
from support import randn


@pytest.mark.parametrize("command", [MM, ROW, BMM, BADDBMM])
def test_out_is_filled_and_returned(command):
    subject = Subject(command)
    inputs = subject.inputs()
    out = torch.full_like(subject.by_torch(**inputs), torch.nan)
    assert subject(**inputs, out=out) is out
    subject.check_result(out, **inputs)


def test_empty_out_is_resized():
    subject = Subject(ROW)
    inputs, out = subject.inputs(), randn(0)
    assert subject(**inputs, out=out) is out
    subject.check_result(out, **inputs)


@pytest.mark.parametrize("layout", [{"transposed": True}, {"step": 2, "offset": 1}], ids=str)
def test_strided_out(layout):
    subject = Subject(ROW)
    inputs, out = subject.inputs(), relaid(randn(M, N), **layout)
    subject(**inputs, out=out)
    subject.check_result(out, **inputs)


@pytest.mark.parametrize("command", [FULL, FP32, BADDBMM])
def test_out_may_be_the_bias(command):
    subject = Subject(command)
    inputs = subject.inputs(bias="full")
    bias = inputs["input"].clone()
    subject(**inputs | {"input": bias}, beta=2, out=bias)
    subject.check_result(bias, **inputs, beta=2)


@pytest.mark.parametrize("name", ["input", "mat2"])
def test_out_that_is_an_operand_is_right(name):
    subject = Subject(MM)
    inputs = subject.inputs(272, 272, 272)  # Several tiles, so that one could spoil the next.
    shared = inputs[name].clone()
    subject(**inputs | {name: shared}, out=shared)
    subject.check_result(shared, **inputs)


def test_out_beside_an_operand_in_one_buffer():
    subject = Subject(MM)
    inputs, memory = subject.inputs(), randn(M * K + M * N)
    operand, out = memory[: M * K].view(M, K), memory[M * K :].view(M, N)
    subject(operand.copy_(inputs["input"]), inputs["mat2"], out=out)
    subject.check_result(out, **inputs)


def test_autograd_notices_that_out_was_overwritten():
    subject = Subject(MM)
    out = randn(M, N)
    loss = (randn(M, N, requires_grad=True) * out).sum()
    subject(**subject.inputs(), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("command", [ROW, BMM, LINEAR])
def test_fp32_result_of_half_operands(command):
    subject = Subject(command)
    result = subject.check(**subject.inputs(), out_dtype=torch.float32)
    assert result.dtype == torch.float32


def test_out_dtype_is_positional_as_in_torch_and_works_with_out():
    subject = Subject(ROW)
    inputs, out = subject.inputs(), randn(M, N, dtype=torch.float32)
    subject(inputs["input"], inputs["mat1"], inputs["mat2"], torch.float32, out=out)
    subject.check_result(out, **inputs, out_dtype=torch.float32)


def test_fp32_result_takes_an_fp32_bias():
    subject = Subject(ROW)
    inputs = subject.inputs() | {"input": randn(M, 1, dtype=torch.float32)}
    subject.check(**inputs, out_dtype=torch.float32)


def test_out_dtype_may_be_the_operands_own():
    subject = Subject(MM)
    subject.check(**subject.inputs(), out_dtype=torch.bfloat16)


def test_gradients_through_an_fp32_result():
    subject = Subject(ROW)
    subject.check_training(**subject.inputs(requires_grad=True), out_dtype=torch.float32)
