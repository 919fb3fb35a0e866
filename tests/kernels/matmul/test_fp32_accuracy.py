"""fp32 means fp32, at extreme values too, unless torch's TF32 switch is on."""

import pytest
import torch
from catalogue import FP32
from layouts import relaid
from paths import forced, inputs_for, launches
from subject import Subject
from support import ON_GPU, tf32_allowed

PAST_BF16 = 3.4e38  # Rounds to inf in bfloat16.


def one_value(value):
    def spoil(row, other):
        row[3] = value
        other *= 2**-4  # So that the product stays finite.

    return spoil


def tiny_row(scale):
    def spoil(row, other):
        row *= scale
        other *= 2.0**80

    return spoil


EXTREMES = {
    "inf": one_value(torch.inf),
    "nan": one_value(torch.nan),
    "past bf16": one_value(-PAST_BF16),
    "near 1e-38": tiny_row(2e-38),
    "near 1e-35": tiny_row(1e-35),
}


def check_extreme(subject, inputs, extreme, name):
    """Spoils the last row of mat1 or column of mat2."""
    a, b = inputs["mat1"].clone(), inputs["mat2"].clone()
    EXTREMES[extreme](*((a[-1], b) if name == "mat1" else (b[:, -1], a)))
    result = subject(inputs["input"], a, b, beta=0)
    # Apart, or the larger part's error would excuse any in the smaller.
    for part in slice(-1), slice(-1, None):
        rows, columns = (part, slice(None)) if name == "mat1" else (slice(None), part)
        bias = inputs["input"][columns]
        subject.check_result(
            result[rows, columns], input=bias, mat1=a[rows], mat2=b[:, columns], beta=0
        )


@pytest.mark.parametrize("extreme", EXTREMES)
@pytest.mark.parametrize("path, name", [("planes", "mat1"), ("planes split", "mat2")])
def test_planes_with_extreme_values(path, name, extreme):
    subject = Subject(FP32)
    with forced(subject.module, path):
        check_extreme(subject, inputs_for(subject, path), extreme, name)


@pytest.mark.gpu
def test_large_product_with_torchs_defaults():
    subject = Subject(FP32)
    inputs = subject.inputs(2048, 2048, 2048)
    for extreme in EXTREMES:
        for name in subject.op.operands:
            check_extreme(subject, inputs, extreme, name)
    subject.check(**inputs)
    # With terms of one sign, a sum that truncates would drift.
    subject.check(**{name: tensor.abs() for name, tensor in inputs.items()})


def check_tf32(subject, inputs):
    if ON_GPU:  # Against torch's own TF32, which a product of truncated inputs fails.
        subject.check(**inputs)
    a, b = inputs["mat1"].double(), inputs["mat2"].double()
    error = (subject(**inputs, beta=0) - a @ b).abs()
    assert (error <= 2 * 2**-11 * (a.abs() @ b.abs())).all()  # Both inputs are rounded.


@pytest.mark.parametrize("path", ["pointer", pytest.param("tma", marks=pytest.mark.gpu)])
def test_tf32_rounds_its_inputs_to_nearest_even(path):
    subject = Subject(FP32)
    inputs = inputs_for(subject, path)
    ulp = 2.0**-10
    given = [1 + 0.75 * ulp, 1 + 0.5 * ulp, 1 + 1.5 * ulp, -1 - 0.25 * ulp, torch.inf, torch.nan]
    rounded = [1 + ulp, 1, 1 + 2 * ulp, -1, torch.inf, torch.nan]
    inputs["mat1"].zero_()[:6, 0] = torch.tensor(given)
    inputs["mat2"] = relaid(inputs["mat2"].fill_(1 - 0.1 * ulp), transposed=True)
    with tf32_allowed(), forced(subject.module, path):
        found = subject(**inputs, beta=0)[:6, 0].cpu()
    torch.testing.assert_close(found, torch.tensor(rounded), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "path, transposed", [("pointer", False), ("tma", True), ("tma split", True), ("copied", False)]
)
def test_tf32_switch_on_each_path(path, transposed):
    subject = Subject(FP32)
    inputs = inputs_for(subject, path)
    inputs["mat2"] = relaid(inputs["mat2"], transposed=transposed)
    with tf32_allowed(), forced(subject.module, path):
        check_tf32(subject, inputs)


def test_tf32_switch_is_read_on_every_call():
    subject = Subject(FP32)
    inputs = subject.inputs(*(2048, 2048, 2048) if ON_GPU else ())
    inputs["mat2"] = relaid(inputs["mat2"], transposed=True)
    with launches(subject.module) as before:
        subject.check(**inputs)
    with tf32_allowed(), launches(subject.module) as during:
        check_tf32(subject, inputs)
    with launches(subject.module) as after:
        subject.check(**inputs)
    assert before == after != during
