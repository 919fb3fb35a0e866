"""Checking arguments"""

import os
import shlex
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.launch.plan import _Module
from kgen.runtime.torch_ops.gradients import _needs_gradient

_FLOATS = torch.float32, torch.float16, torch.bfloat16


def _expect_dense(function: str, /, **tensors: Any) -> None:
    for name, x in tensors.items():
        if (kind := x.layout if isinstance(x, Tensor) else type(x)) != torch.strided:
            raise TypeError(f"{function}: {name} must be a dense Tensor, got {kind}")


def _expect(
    label: str, x: Tensor, dtypes: tuple, device: torch.device,
    advice: str = "Convert it with .to()",
) -> None:  # fmt: skip
    if x.device != device:
        raise RuntimeError(f"{label} must be on {device}, got {x.device}")
    if x.dtype not in dtypes:
        wanted = " or ".join(map(str, dict.fromkeys(dtypes)))
        raise RuntimeError(f"{label} must be {wanted}, got {x.dtype}. {advice}")


def _into_own_folder(module: _Module, advice: str) -> str:
    """Appends `-o FOLDER` to the command with which `advice` ends."""
    return f"{advice} -o {shlex.quote(os.path.dirname(os.path.abspath(module.file)))}"


def _expect_own_dtype(module: _Module, name: str, x: Tensor) -> None:
    """For the first operand, which sets the dtype and the device of the others."""
    if x.dtype not in module.dtypes:
        advice = "Convert it with .to()"
        if x.dtype in _FLOATS:
            advice = _into_own_folder(module, module.any_dtype)
        _expect(f"{module.function}: {name}", x, module.dtypes, x.device, advice)


def _expect_broadcast(
    label: str, x: Tensor | None, first: Tensor, shape: tuple
) -> None:
    """For what a tile's ending reads, which may also be in float32."""
    if x is None:
        return
    _expect(label, x, (first.dtype, torch.float32), first.device)
    dims = range(-x.dim(), 0)
    if len(dims) > len(shape) or any(x.shape[i] not in (shape[i], 1) for i in dims):
        raise RuntimeError(f"{label} must broadcast to {shape}, got {tuple(x.shape)}")


def _expect_shape(label: str, x: Tensor, shape: Sequence[int]) -> None:
    if torch.compiler.is_compiling() and x.dim() == len(shape) > 0:
        torch._check(x.shape[0] == shape[0])  # A count of tokens may depend on data.
    if x.shape != shape:
        raise RuntimeError(f"{label} must be {tuple(shape)}, got {tuple(x.shape)}")


def _like_bias(function: str, input: Any, grad: Tensor) -> Tensor:
    """The bias or, for just its shape, a stand-in whose values nothing may read."""
    sizes = int, torch.SymInt
    if isinstance(input, tuple | list) and all(isinstance(x, sizes) for x in input):
        return grad.new_empty(()).expand(input)
    _expect_dense(function, input=input)
    return input


def _linear_shape(function: str, input: Tensor, name: str, weight: Tensor) -> tuple:
    """The shape of input @ weight.T, where `name` is the weight's."""
    if weight.dim() != 2 or input.shape[-1:] != weight.shape[1:]:
        wanted = f"input and {name} must be (..., K) and (N, K)"
        got = f"got {tuple(input.shape)} and {tuple(weight.shape)}"
        raise RuntimeError(f"{function}: {wanted}, {got}")
    return *input.shape[:-1], weight.shape[0]


def _promoted(dtype: torch.dtype, *inputs: Tensor | None) -> torch.dtype:
    """As in torch, a tensor with no dimensions does not promote."""
    for x in inputs:
        if x is not None and x.dim():
            dtype = torch.promote_types(dtype, x.dtype)
    return dtype


def _result_dtype(
    function: str, name: str, first: Tensor, out_dtype: Any, *inputs: Tensor | None
) -> torch.dtype:
    """`first` is the operand called `name`, and `inputs` are an epilogue's."""
    if out_dtype not in (None, first.dtype, torch.float32):
        raise RuntimeError(
            f"{function}: {out_dtype=} must be {name}'s dtype or float32"
        )
    dtype = _promoted(out_dtype or first.dtype, *inputs)
    if out_dtype not in (None, dtype):
        raise RuntimeError(f"{function}: a float32 input rules out {out_dtype=}")
    return dtype


def _number(label: str, x: Any) -> float:
    if type(x) is float or type(x) is int:  # The usual case, which is on a hot path.
        return float(x)
    if not isinstance(x, (int, float, Tensor)) and not hasattr(x, "__float__"):
        raise TypeError(f"{label} must be a number, got {type(x)}")
    if isinstance(x, Tensor) and (_needs_gradient(x) or x.numel() != 1):
        raise TypeError(f"{label} requires a gradient, or is not one number")
    return float(x)
