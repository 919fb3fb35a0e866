"""The stages of a block: norms, layers and gates

The ops of a block are written once, in these stages. For torch.compile, the same code
runs with no launches, and then only makes tensors of the right shapes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from kgen.runtime.kernels.norms import _norm_gradient_kernel, _norm_kernel
from kgen.runtime.launch.arguments import _Argument
from kgen.runtime.launch.ending import _Ending
from kgen.runtime.launch.machine import _machine
from kgen.runtime.launch.plan import _Module, _Plan
from kgen.runtime.launch.product import _choose, _describe
from kgen.runtime.launch.running import _run_plan
from kgen.runtime.launch.stacks import _describe_stack
from kgen.runtime.launch.tiling import _Kernels, _launch_product
from kgen.runtime.planner.problems import _rounded

_WIDEST_NORM = 2**15  # A program holds a whole row.


class _BlockKernels(NamedTuple):
    """A module's own. `float32` adapts a plain product, if it has that dtype."""

    module: _Module
    product: _Kernels
    stack: _Kernels
    gate: Any = None
    gate_gradient: Any = None
    join_adapters: Any = None
    float32: Callable | None = None

    def __hash__(
        self,
    ) -> int:  # A part of each plan's key, where hashing must be quick.
        return id(self)


class _Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    offset: float
    centered: bool


def _with_contiguous_rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.clone(memory_format=torch.contiguous_format)


def _norm_arguments(x: Tensor, weight: Tensor, bias: Any, centered: bool) -> tuple:
    """Triton's options, the blocks of rows, and what both of a norm's kernels take."""
    cols = triton.next_power_of_2(x.shape[1])
    rows = max(2048 // cols, 1)
    options = {"num_warps": min(max(cols // 512, 4), 16)}
    named: dict[str, Any] = {"x": x, "weight": weight[None]}
    named["bias"] = None if bias is None else bias[None]
    named |= {"eps": _Argument("eps"), "offset": _Argument("offset")}
    named |= {"ROWS": rows, "COLS": cols, "CENTERED": centered}
    return options, triton.cdiv(_rounded(len(x)), rows) if x.numel() else 0, named


def _plan_norm(
    x: Tensor, weight: Tensor, bias: Any, residual: Any, out: Tensor,
    own: _BlockKernels, centered: bool,
) -> _Plan:  # fmt: skip
    plan = _Plan(own.module, x.device)
    options, blocks, named = _norm_arguments(x, weight, bias, centered)
    plan.launch(_norm_kernel, blocks, options, residual=residual, out=out, **named)
    return plan


def _plan_norm_gradient(
    x: Tensor, weight: Tensor, bias: Any, grad: Tensor, skipped: Any, d_x: Tensor,
    normed: Any, own: _BlockKernels, centered: bool, *needs: bool,
) -> _Plan:  # fmt: skip
    plan = _Plan(own.module, x.device)
    options, blocks, named = _norm_arguments(x, weight, bias, centered)
    programs = min(blocks, plan.gpu.sms * 16 // options["num_warps"])
    for name, is_needed in zip(("d_weight", "d_bias"), needs, strict=True):
        shape = programs, x.shape[1]
        named[name] = plan.allocate(name, shape, torch.float32) if is_needed else None
    named |= {"grad": grad, "skipped": skipped, "d_x": d_x, "normed": normed}
    plan.launch(_norm_gradient_kernel, programs, options, **named)
    return plan


def _layer_ending(plan: _Plan, out: Tensor, bias: Any, residual: Any) -> _Ending:
    ending = _Ending(plan, out)
    ending.read("bias", bias, "column")
    ending.read("residual", residual, "full")
    return ending


def _plan_matmul(
    a: Tensor, b: Tensor, bias: Any, residual: Any, out: Tensor, own: _BlockKernels,
    tf32: bool,
) -> _Plan:  # fmt: skip
    plan = _Plan(own.module, a.device)
    if out.numel():
        product = _describe(a, b, _layer_ending(plan, out, bias, residual))
        if own.float32:
            own.float32(product, tf32)
        _launch_product(product, _choose(product), own.product)
    return plan


def _plan_stack(
    input: Tensor, first: Tensor, second: Any, third: Any, low: Any, thin: Any,
    bias: Any, residual: Any, out: Tensor, own: _BlockKernels, stacked: str, tf32: bool,
) -> _Plan:  # fmt: skip
    plan = _Plan(own.module, input.device)
    if out.numel():
        ending, weights = (
            _layer_ending(plan, out, bias, residual),
            (first, second, third),
        )
        product = _describe_stack(ending, input, weights, low, thin, stacked, tf32)
        _launch_product(product, _choose(product), own.stack)
    return plan


def _stack_operands(
    input: Tensor, weights: Sequence[Tensor], low: Any, thin: Any
) -> dict:
    first, second, third, *_ = *map(_with_contiguous_rows, weights), None, None
    found = {"input": _with_contiguous_rows(input), "first_weight": first}
    return found | {
        "second_weight": second,
        "third_weight": third,
        "low": low,
        "thin": thin,
    }


class _Stages:
    """Each stage makes its results and, if `is_live`, launches what fills them."""

    def __init__(self, own: _BlockKernels, is_live: bool) -> None:
        self.own, self.is_live = own, is_live

    def launch(
        self, make_plan: Callable, tensors: dict, *options: Any, **numbers: float
    ) -> dict:
        if not self.is_live:
            return {}
        return _run_plan(make_plan, tensors, (self.own, *options), numbers)

    @property
    def tf32(self) -> bool:
        return self.own.float32 is not None and _machine.allows_tf32()

    def summed(self, values: dict, name: str, like: Tensor) -> Tensor:
        """A vector's gradient, from the row of sums that each program has left."""
        return values[name].sum(0) if self.is_live else torch.empty_like(like).float()

    def norm(self, x: Tensor, norm: _Norm, out: Tensor, residual: Any = None) -> Tensor:
        tensors = {"x": x, "weight": norm.weight, "bias": norm.bias}
        tensors |= {"residual": residual, "out": out}
        numbers = {"eps": norm.eps, "offset": norm.offset}
        self.launch(_plan_norm, tensors, norm.centered, **numbers)
        return out

    def norm_gradients(
        self, grad: Tensor, x: Tensor, norm: _Norm, needs: Sequence[bool],
        skipped: Any = None, normed: Any = None,
    ) -> tuple:  # fmt: skip
        """Those of x, the weight and the bias. `normed` gets the norm's result."""
        d_x = x.new_empty(x.shape)
        tensors = {"x": x, "weight": norm.weight, "bias": norm.bias, "grad": grad}
        tensors |= {"skipped": skipped, "d_x": d_x, "normed": normed}
        numbers = {"eps": norm.eps, "offset": norm.offset}
        found = self.launch(
            _plan_norm_gradient, tensors, norm.centered, *needs, **numbers
        )
        summed = functools.partial(self.summed, found, like=norm.weight)
        d_weight = summed("d_weight") if needs[0] else None
        return d_x, d_weight, summed("d_bias") if needs[1] else None

    def matmul(
        self, a: Tensor, b: Tensor, out: Any = None, bias: Any = None,
        residual: Any = None,
    ) -> Tensor:  # fmt: skip
        if out is None:
            out = a.new_empty(a.shape[0], b.shape[1])
        tensors = {"a": a, "b": b, "bias": bias, "residual": residual, "out": out}
        self.launch(_plan_matmul, tensors, self.tf32)
        return out

    def stack(
        self, stacked: str, input: Tensor, weights: Sequence[Tensor], low: Any,
        thin: Any, out: Tensor, bias: Any = None, residual: Any = None,
    ) -> Tensor:  # fmt: skip
        """As _describe_stack says. A lone weight gets the plain product's tiles."""
        if len(weights) == 1 and low is None:
            b = weights[0] if stacked == "k" else weights[0].T
            return self.matmul(input, b, out, bias, residual)
        tensors = _stack_operands(input, weights, low, thin)
        tensors |= {"bias": bias, "residual": residual, "out": out}
        self.launch(_plan_stack, tensors, stacked, self.tf32)
        return out
