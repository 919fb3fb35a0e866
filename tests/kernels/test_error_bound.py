"""The bound that every other test relies on must be able to fail."""

import pytest
import torch
from catalogue import FP32, ROW
from subject import Subject, gradients
from support import assert_within_bound, randn


def to_tf32(tensor):
    """Rounds to 10 bits of mantissa, which errs less than the hardware's truncation."""
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@pytest.mark.parametrize("k", [16, 256, 4096])
def test_bound_catches_tf32_and_allows_another_order(k):
    subject = Subject(FP32)
    inputs = subject.inputs(k=k)
    bias, a, b = inputs["input"], inputs["mat1"], inputs["mat2"]
    subject.check_result(a.flip(1) @ b.flip(0) + bias, **inputs)
    with pytest.raises(AssertionError, match="outside the bound"):
        subject.check_result(to_tf32(a) @ to_tf32(b) + bias, **inputs)


def test_bound_catches_a_sum_kept_in_bf16():
    subject = Subject(ROW)
    inputs = subject.inputs(k=1024)
    total = inputs["input"]
    for a, b in zip(inputs["mat1"].split(16, 1), inputs["mat2"].split(16), strict=True):
        total = total + a @ b
    with pytest.raises(AssertionError, match="outside the bound"):
        subject.check_result(total, **inputs)


@pytest.mark.parametrize("name", ["input", "mat1", "mat2"])
def test_bound_catches_a_gradient_that_is_off_by_a_few_percent(name):
    subject = Subject(ROW)
    inputs = subject.inputs(requires_grad=True)
    result = subject.by_torch(**inputs)
    upstream = randn(*result.shape)
    found = gradients(result, upstream, inputs)
    subject.check_gradients(found, upstream, **inputs)
    with pytest.raises(AssertionError, match=f"gradient of {name}"):
        subject.check_gradients(found | {name: found[name] * 1.03}, upstream, **inputs)


@pytest.mark.parametrize(
    "actual, right", [(torch.nan, 1), (1, torch.nan), (-torch.inf, torch.inf), (torch.inf, 1)]
)
def test_bound_catches_a_misplaced_inf_or_nan(actual, right):
    actual, right = torch.tensor([0.0, actual]), torch.tensor([0.0, right])
    with pytest.raises(AssertionError):
        assert_within_bound(actual, right, right.double())
