"""Sizes that overflow a 32-bit offset, a grid axis or a half-precision sum."""

import pytest
import torch
from catalogue import BADDBMM, FP32, FULL, LINEAR, MM, MUL_RELU
from paths import forced
from subject import Subject, gradients
from support import DEVICE

pytestmark = pytest.mark.gpu

WIDTH = 64
ROWS = 2**31 // WIDTH + 1000
ENDS = slice(256), slice(-2048, None)


@pytest.fixture(autouse=True)
def memory_goes_back_to_the_other_workers():
    yield
    torch.cuda.empty_cache()


def huge_matrix():
    return torch.empty(ROWS, WIDTH, dtype=torch.bfloat16, device=DEVICE).normal_()


def test_product_of_more_than_2_to_the_31_elements():
    subject = Subject(MM)
    input, mat2 = huge_matrix(), subject.inputs(n=WIDTH, k=WIDTH)["mat2"]
    out = torch.empty_like(input)
    for path in "pointer", "tma":
        with forced(subject.module, path):
            subject(input, mat2, out=out.fill_(torch.nan))
        for rows in ENDS:
            subject.check_result(out[rows], input=input[rows], mat2=mat2)


def test_pointwise_over_more_than_2_to_the_31_elements():
    subject = Subject(MUL_RELU)
    x = huge_matrix()
    y = x[:, 0].clone().requires_grad_()
    result = subject(x, y)
    found = gradients(result, x, {"y": y})["y"]
    for rows in ENDS:
        inputs = {"x": x[rows], "y": y[rows].detach().requires_grad_()}
        subject.check_result(result[rows], **inputs)
        subject.check_gradients({"y": found[rows]}, x[rows], **inputs)


def spread_far_apart(memory, tensor, dim):
    """No stride needs 64 bits, but the last offset along `dim` does."""
    moved = tensor.movedim(dim, 0)
    stride = (2**31 // (len(moved) - 1) // 16 + 1) * 16
    strides = stride, *moved[0].contiguous().stride()
    return memory.as_strided(moved.shape, strides).copy_(moved).movedim(0, dim)


@pytest.mark.parametrize(
    "command, spread",
    [
        (FULL, [("mat1", 0), ("mat1", 1), ("mat2", 0), ("mat2", 1), ("input", 0), ("out", 0)]),
        (BADDBMM, [("batch1", 0), ("batch2", 0), ("input", 0), ("out", 0)]),
    ],
    ids=["addmm", "baddbmm"],
)
def test_small_view_that_spans_more_than_2_to_the_31_elements(command, spread):
    subject = Subject(command)
    memory = torch.empty(2**31 + 2**16, dtype=subject.dtype, device=DEVICE)
    for name, dim in spread:
        inputs = subject.inputs(batch=3, bias="full")
        given = inputs | {"out": torch.full_like(inputs["input"], torch.nan)}
        result = subject(**given | {name: spread_far_apart(memory, given[name], dim)})
        subject.check_result(result, **inputs)


def test_batch_of_70000():
    subject = Subject(BADDBMM)
    subject.check_training(
        **subject.inputs(8, 16, 16, batch=70_000, bias="row", requires_grad=True)
    )


@pytest.mark.parametrize("command", [MM, FP32])
def test_sum_over_262144_terms(command):
    subject = Subject(command)
    inputs = subject.inputs(48, 48, 262_144)
    subject.check(**inputs)
    subject.check(**inputs, out_dtype=torch.float32)


@pytest.mark.parametrize("command, m, n", [(LINEAR, 1_000_000, 16), (MUL_RELU, 16, 1_000_000)])
def test_gradient_summed_over_a_million_elements(command, m, n):
    subject = Subject(command)
    subject.check_training(**subject.inputs(m, n, 16, requires_grad=True))
