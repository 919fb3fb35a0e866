"""Odd, tiny and empty sizes."""

import pytest
import torch
from catalogue import (
    BADDBMM,
    BMM,
    COLUMN,
    EVERY,
    FP32,
    FULL,
    LINEAR_GELU,
    MM,
    MUL_RELU,
    ROW,
    SWIGLU,
)
from paths import launches
from subject import Subject


@pytest.mark.parametrize("command", EVERY)
def test_result_is_torchs(command):
    subject = Subject(command)
    assert subject.check(**subject.inputs()).is_contiguous()


@pytest.mark.parametrize(
    "command, m, n, k",
    [
        (ROW, 1, 48, 80),
        (COLUMN, 40, 1, 80),
        (FULL, 40, 48, 1),
        (FP32, 1, 1, 1),
        (BADDBMM, 1, 1, 13),
        (MM, 13, 127, 129),
        (ROW, 127, 129, 13),
        (FP32, 129, 13, 127),
        (BMM, 129, 127, 13),
        (MUL_RELU, 1, 1, 0),
        (MUL_RELU, 129, 1027, 0),
        pytest.param(MM, 50257, 129, 127, marks=pytest.mark.gpu),
        pytest.param(COLUMN, 256, 50257, 768, marks=pytest.mark.gpu),
        pytest.param(MM, 256, 768, 50257, marks=pytest.mark.gpu),
    ],
)
def test_odd_sizes(command, m, n, k):
    subject = Subject(command)
    subject.check(**subject.inputs(m, n, k))


@pytest.mark.parametrize("command, batch", [(BMM, 1), (BADDBMM, 1), (BMM, 13)])
def test_odd_batches(command, batch):
    subject = Subject(command)
    subject.check(**subject.inputs(batch=batch))


@pytest.mark.parametrize(
    "command, size",
    [(command, size) for command in EVERY for size in "mn"] + [(BMM, "batch"), (BADDBMM, "batch")],
)
def test_empty_result_needs_no_launch(command, size):
    subject = Subject(command)
    with launches(subject.module) as launched:
        assert subject.check(**subject.inputs(**{size: 0})).numel() == 0
    assert not launched


@pytest.mark.parametrize("command", [MM, ROW, FULL, FP32, BADDBMM, LINEAR_GELU, SWIGLU])
def test_empty_sum_leaves_the_bias(command):
    subject = Subject(command)
    subject.check(**subject.inputs(k=0), **({"beta": -2, "alpha": 3} if subject.op.scaled else {}))


@pytest.mark.parametrize("alpha", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("command", [ROW, FULL, FP32, BADDBMM])
def test_empty_sum_leaves_the_bias_whatever_alpha_is(command, alpha):
    subject = Subject(command)
    inputs = subject.inputs(k=0)
    result = subject(**inputs, beta=2, alpha=alpha)
    assert torch.equal(result, 2 * inputs["input"].expand_as(result))


def test_empty_sum_with_beta_zero_is_zero():
    subject = Subject(ROW)
    inputs = subject.inputs(k=0)
    inputs["input"].fill_(torch.nan)
    assert not subject.check(**inputs, beta=0).any()


@pytest.mark.parametrize(
    "command, size",
    [(ROW, "m"), (ROW, "n"), (ROW, "k"), (BADDBMM, "batch"), (MUL_RELU, "m"), (MUL_RELU, "n")],
)
def test_gradients_with_an_empty_size(command, size):
    subject = Subject(command)
    subject.check_training(**subject.inputs(**{size: 0}, requires_grad=True))
