"""Times scaled_mm against torch's own 8-bit products, on normal values quantised by rows."""

from collections.abc import Iterator
from functools import partial
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from kgen.cases.jobs import Job
from kgen.measure import inputs
from kgen.measure.contenders import load_module
from kgen.measure.results import Timing
from kgen.measure.timing import time_pair

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Of each row's norm, so that one wrong tile shows. The tests hold the accuracy.
TOLERANCE = 0.02


class Operands(NamedTuple):
    mat_a: Tensor
    mat_b: Tensor  # A transposed view, as a layer's weight is.
    scale_a: Tensor
    scale_b: Tensor


def against_torchs_8_bits(job: Job) -> Iterator[Timing]:
    ours, sets = job.target.function(load_module(job.target.path)), operand_sets(job)
    check(ours(*sets[0]), sets[0])
    for name in map(str, job.baselines):
        theirs = [partial(BASELINES[name], operands) for operands in sets]
        yield Timing(name, *time_pair(theirs, [partial(ours, *operands) for operands in sets]))


def bare_int_mm(operands: Operands) -> Tensor:
    """It applies no scale, and leaves its sums in int32."""
    return torch._int_mm(operands.mat_a, operands.mat_b)


def fast_scaled_mm(operands: Operands) -> Tensor:
    return torch._scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=True)


BASELINES = {"_int_mm": bare_int_mm, "_scaled_mm": fast_scaled_mm}


def check(found: Tensor, operands: Operands) -> None:
    mat_a, mat_b, scale_a, scale_b = operands
    wanted = (mat_a.float() * scale_a) @ (mat_b.float() * scale_b)
    error = ((found - wanted).norm(dim=1) / wanted.norm(dim=1)).max().item()
    if not error <= TOLERANCE:
        raise AssertionError(f"a row of the result is off by {error:.3f} of its norm")


def operand_sets(job: Job) -> list[Operands]:
    """Enough that a call finds none of them left in L2."""
    assert job.spec.math
    m, n, k = inputs.shape_of(job, "mnk")
    dtype = torch.int8 if job.spec.math.name == "int8" else torch.float8_e4m3fn
    normal = partial(torch.randn, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(0))
    sets = []
    for _ in range(min(inputs.MAX_SETS, ceil(inputs.ROTATION_BYTES / ((m + n) * k)))):
        mat_a, scale_a = _quantised_by_rows(normal(m, k), dtype)
        weight, scale_b = _quantised_by_rows(normal(n, k) * k**-0.5, dtype)
        sets.append(Operands(mat_a, weight.T, scale_a, scale_b.view(1, n)))
    return sets


def _quantised_by_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    peaks = x.abs().amax(dim=1, keepdim=True)
    if dtype.is_floating_point:
        scales = peaks / torch.finfo(dtype).max
        return (x / scales).to(dtype), scales
    scales = peaks / torch.iinfo(dtype).max
    return (x / scales).round().to(dtype), scales
