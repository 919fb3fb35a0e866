"""scaled_mm's operands, and torch's own ways to multiply them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kgen.cases.jobs import Job
from kgen.measure.quantised import SPREADS, draw_bytes
from kgen.spec.variant import DTYPES, Spec
from kgen.spec.weights import Weights

OPERANDS = "mat_a", "mat_b"
SCALE_AXES = {"scale_a": "m1", "scale_b": "1n"}  # In the letters of inputs.py.
UNTRAINED = *OPERANDS, *SCALE_AXES
# Its multiples up to fp8's largest value, 448, are all values of fp8.
_COARSE_STEP = 64


def draw(math: Weights, name: str, shape: list[int], k: int, generator: torch.Generator) -> Tensor:
    """One of UNTRAINED. The scales bring the product near 1."""
    if name in OPERANDS:
        return draw_bytes(math, shape, generator)
    mean = 1 / SPREADS[math.name] * (k**-0.5 if name == "scale_b" else 1)
    scale = torch.empty(shape, device=generator.device)
    return scale.uniform_(mean / 2, mean * 3 / 2, generator=generator)


def with_exact_sums(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rounds operands of fp8 to at most 7 steps from 0, so that their sums lose no bits.

    The tensor cores keep about 14. Such terms add up to some 2.5 * sqrt(K) squared steps, which
    is 9 bits at the longest K that a kernel sums in one part.
    """
    rounded = {}
    for name in OPERANDS:
        steps = (tensors[name].float() / _COARSE_STEP).round()
        rounded[name] = (steps * _COARSE_STEP).to(tensors[name].dtype)
    return tensors | rounded


def in_8_bits(job: Job) -> Callable[..., Tensor]:
    """torch._int_mm is timed bare, unless an epilogue or a gradient needs the real values."""
    dtype, epilogue = getattr(torch, DTYPES[job.spec.dtype]), _epilogue(job.spec)
    is_bare = not (job.spec.epilogue or job.backward)

    def product(
        mat_a: Tensor,
        mat_b: Tensor,
        scale_a: Tensor,
        scale_b: Tensor,
        bias: Tensor | None = None,
        **inputs: Any,
    ) -> Tensor:
        # torch too wants both contiguous along K.
        mat_a, mat_b = mat_a.contiguous(), mat_b.mT.contiguous().mT
        if mat_a.dtype == torch.int8:
            sums = torch._int_mm(mat_a, mat_b)
            if is_bare:
                return sums
            return epilogue(_plus(sums * scale_a * scale_b, bias).to(dtype), **inputs)
        multiply = partial(torch._scaled_mm, out_dtype=dtype, use_fast_accum=True)
        if job.backward:  # torch's op has no derivative, not even for its bias.
            return epilogue(_plus(multiply(mat_a, mat_b, scale_a, scale_b), bias), **inputs)
        return epilogue(multiply(mat_a, mat_b, scale_a, scale_b, bias), **inputs)

    return product


def widened(spec: Spec, dtype: torch.dtype) -> Callable[..., Tensor]:
    """Widens and scales the operands in each call, and multiplies them in `dtype`."""
    epilogue = _epilogue(spec)

    def product(
        mat_a: Tensor,
        mat_b: Tensor,
        scale_a: Tensor,
        scale_b: Tensor,
        bias: Tensor | None = None,
        **inputs: Any,
    ) -> Tensor:
        a, b = mat_a.to(dtype) * scale_a.to(dtype), mat_b.to(dtype) * scale_b.to(dtype)
        return epilogue(a @ b if bias is None else torch.addmm(bias, a, b), **inputs)

    return product


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def _epilogue(spec: Spec) -> Callable[..., Tensor]:
    """It takes x, and the other inputs by their names."""
    if spec.epilogue is None:
        return lambda x: x
    names = ", ".join(["x", *(each.name for each in spec.epilogue.inputs)])
    return eval(f"lambda {names}: {spec.epilogue.in_torch({})}", {"torch": torch})
