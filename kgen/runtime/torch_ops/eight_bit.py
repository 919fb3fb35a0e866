"""Checking operands that come in 8 bits"""

from typing import NamedTuple

import torch
from torch import Tensor

from kgen.runtime.launch.eight_bit import _Math
from kgen.runtime.torch_ops.checks import _expect


class _Result(NamedTuple):
    """What an ending's tensors are checked against, in place of an operand."""

    dtype: torch.dtype
    device: torch.device


def _check_scaled_operands(
    function: str, math: _Math, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor
) -> tuple:
    """Returns the result's shape."""
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        wanted = "mat_a and mat_b must be (M, K) and (K, N)"
        got = f"got {tuple(a.shape)} and {tuple(b.shape)}"
        raise RuntimeError(f"{function}: {wanted}, {got}")
    advice = f"This module was emitted with --math {math.name}, so quantise it to that"
    _expect(f"{function}: mat_a", a, (math.dtype,), a.device, advice)
    _expect(f"{function}: mat_b", b, (math.dtype,), a.device, advice)
    m, n = a.shape[0], b.shape[1]
    for name, x, shape in ("scale_a", a_scale, (m, 1)), ("scale_b", b_scale, (1, n)):
        _expect(f"{function}: {name}", x, (torch.float32,), a.device)
        if x.shape != shape and x.shape not in ((), (1,), (1, 1)):
            wanted = f"{name} must be {shape} or one value"
            raise RuntimeError(f"{function}: {wanted}, got {tuple(x.shape)}")
    return m, n
