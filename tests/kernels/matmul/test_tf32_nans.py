"""TF32 drops a value's low 13 bits, which may be all that tells a NaN from inf."""

from contextlib import nullcontext

import pytest
import torch
from catalogue import FP32
from layouts import relaid
from paths import forced, inputs_for
from subject import Subject
from support import slow, tf32_allowed

# The last two would carry into the sign bit, or out of it, if they were rounded as integers.
NANS = [0x7F800001, 0xFF800001, 0x7F800FFF, 0x7F801000, 0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF]


def check_nans(subject, inputs):
    """Puts one NaN in each of the first rows of mat1, and of the first columns of mat2."""
    bits = torch.tensor([nan - (nan >> 31 << 32) for nan in NANS], dtype=torch.int32)
    a, b, count = inputs["mat1"], inputs["mat2"], len(NANS)
    a.view(torch.int32)[:count, 1] = bits.to(a.device)  # As floats, a copy could quieten them.
    b.view(torch.int32)[2, :count] = bits.to(b.device)
    with tf32_allowed():
        result = subject(**inputs)
    assert result[:count].isnan().all()
    assert result[:, :count].isnan().all()
    assert result[count:, count:].isfinite().all()


@pytest.mark.parametrize(
    "path, transposed",
    [(None, False), *slow(("pointer", False))]
    # There TMA does the rounding, which the interpreter cannot.
    + [
        pytest.param(x, x != "copied", marks=pytest.mark.gpu)
        for x in ("tma", "tma split", "copied")
    ],
)
def test_every_nan_stays_a_nan(path, transposed):
    subject = Subject(FP32)
    inputs = inputs_for(subject, path)
    inputs["mat2"] = relaid(inputs["mat2"], transposed=transposed)
    with forced(subject.module, path) if path else nullcontext():
        check_nans(subject, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("size", [16, 2048])
def test_every_nan_stays_a_nan_on_the_planners_own_path(size, transposed):
    subject = Subject(FP32)
    inputs = subject.inputs(size, size, size)
    inputs["mat2"] = relaid(inputs["mat2"], transposed=transposed)
    check_nans(subject, inputs)
