"""Autocast"""

from typing import Any

import torch
from torch import Tensor

from kgen.runtime.launch.machine import _machine
from kgen.runtime.torch_ops.checks import _FLOATS


def _cast_as_autocast(x: Tensor) -> Tensor:
    dtype = torch.get_autocast_dtype("cpu" if x.is_cpu else "cuda")
    if x.dtype == dtype or x.dtype not in _FLOATS:
        return x
    # torch casts a weight once for each autocast region, but only for its own ops.
    if x.requires_grad and _machine.is_direct([x], cast=True) and x.is_leaf:
        x = torch.einsum("...", x)  # A no-op whose input autocast casts.
    return x.to(dtype)


def _is_autocast_on(x: Tensor) -> bool:
    return torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")


def _autocast(a: Tensor, b: Tensor, other: Any, out_dtype: Any, dtypes: tuple) -> tuple:
    """Casts as torch does, and outside the op, so that gradients are cast back."""
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype must be a torch.dtype, got {out_dtype!r}")
    if _is_autocast_on(a):
        # torch leaves a call with out_dtype alone. So does this, as far as it can run.
        if not (out_dtype in (a.dtype, torch.float32) and a.dtype == b.dtype in dtypes):
            a, b = _cast_as_autocast(a), _cast_as_autocast(b)
        if other is not None and other.dtype not in (a.dtype, out_dtype):
            other = _cast_as_autocast(other)
    return a, b, other
