"""A low-rank adapter"""

import math
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.kernels.adapter import _share_kernel
from kgen.runtime.kernels.copies import _copy_kernel
from kgen.runtime.launch.arguments import (
    _Argument,
    _ByPointer,
    _is_transposed,
    _Operand,
    _tma_can_load,
)
from kgen.runtime.launch.plan import _launch_over, _Module, _Plan
from kgen.runtime.launch.product import _aligned_copy, _Product
from kgen.runtime.launch.running import _run_plan
from kgen.runtime.torch_ops.checks import _FLOATS, _expect


def _checked_adapter(
    function: str, input: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor,
    lora_input: Any,
) -> tuple:  # fmt: skip
    """The adapter's three tensors. Under autocast they are cast, if the input was."""
    dtype, device = input.dtype, input.device
    kind = "cpu" if input.is_cpu else "cuda"
    is_cast = (
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == dtype
    )
    if lora_a.dim() != 2 or not lora_a.shape[0]:
        got = f"got {tuple(lora_a.shape)}"
        raise RuntimeError(f"{function}: lora_a must be (r, K) with r > 0, {got}")
    adapter = []
    for name, x, shape in (
        ("lora_a", lora_a, (lora_a.shape[0], input.shape[-1])),
        ("lora_b", lora_b, (weight.shape[0], lora_a.shape[0])),
        ("lora_input", lora_input, input.shape),
    ):
        if x is not None and is_cast and x.dtype in _FLOATS:
            x = x.to(dtype)
        if x is not None and (x.shape, x.dtype, x.device) != (shape, dtype, device):
            label = f"{function}: {name}"
            _expect(label, x, (dtype,), device, "Cast it, or use autocast")
            raise RuntimeError(f"{label} must be {tuple(shape)}, got {tuple(x.shape)}")
        adapter.append(x)
    return tuple(adapter)


def _move_into_k_loop(product: _Product, low: Tensor, up: Tensor) -> None:
    """TMA then reads `low` and `up` as it reads the operands. The ending does not."""

    def laid_out_like(operand: _Operand, thin: _Operand) -> _Operand:
        flip = _is_transposed(operand.view)
        if _tma_can_load(thin.view.mT if flip else thin.view):
            return thin
        return _aligned_copy(product.plan, _copy_kernel, thin, flip)

    left = laid_out_like(product.a, _Operand("low", low))
    right = laid_out_like(product.b, _Operand("up", up.T))
    product.adapter = left, right
    product.arguments |= {"rank": low.shape[1], "low": None, "up": None}


def _scales_late(dtype: torch.dtype, scaling: float) -> bool:
    """Whether `low` times `scaling` could overflow, so that _run applies it instead."""
    return dtype == torch.float16 and abs(scaling) > 1


def _plan_shares(low: Tensor, up: Tensor, largest: Tensor, module: _Module) -> _Plan:
    plan = _Plan(module, low.device)
    for name, x in (("low", low), ("up", up)):
        out = plan.allocate(target := f"scaled {name}", x.shape, x.dtype)
        ends = {"x": _ByPointer(name, x), "out": _ByPointer(target, out)}
        others = {
            "largest": largest,
            "scaling": _Argument("scaling"),
            "UP": name == "up",
        }
        _launch_over(plan, _share_kernel, x.shape, **ends, **others)
    return plan


def _share_scaling(module: _Module, low: Tensor, up: Tensor, scaling: float) -> tuple:
    """Two matrices whose product is that of `low` and `up`, times `scaling`."""
    largest = torch.linalg.vector_norm(up, math.inf, keepdim=True)
    tensors = {"low": low, "up": up, "largest": largest}
    values = _run_plan(_plan_shares, tensors, (module,), {"scaling": scaling})
    return values["scaled low"], values["scaled up"]
