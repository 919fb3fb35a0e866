"""The stages of a block: norms, layers and gates

Only a stage may make a tensor or compute with one. Other code takes views.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from kgen.runtime.kernels.copies import _copy_kernel
from kgen.runtime.kernels.norms import (
    _column_sums_kernel,
    _norm_gradient_kernel,
    _norm_kernel,
)
from kgen.runtime.launch.arguments import _Argument
from kgen.runtime.launch.ending import _Ending
from kgen.runtime.launch.plan import _launch_over, _Module, _Plan
from kgen.runtime.launch.product import _choose, _describe, _Product
from kgen.runtime.launch.stages import _Recipe
from kgen.runtime.launch.tiling import _Kernels, _launch_product
from kgen.runtime.planner.costs import _cheapest
from kgen.runtime.planner.problems import _rounded
from kgen.runtime.planner.usual import _cheapest_usual, _may_keep_changing

_WIDEST_NORM = 2**15  # A program holds a whole row.
_ROWS_OF_ONE_SUM = 1024  # A column of more is shared among programs.


class _BlockKernels(NamedTuple):
    """A module's own. `float32` adapts a plain product, if it has that dtype."""

    module: _Module
    product: _Kernels
    stack: _Kernels
    gate: Any = None
    gate_gradient: Any = None
    join_adapters: Any = None
    float32: Callable | None = None
    linears: Any = None  # The class for its layers, with --weights or --math.
    weights: Any = None
    math: Any = None
    activation: Any = None  # For few rows on quantised weights.


class _Norm(NamedTuple):
    """Its eps and its offset are among the call's values."""

    weight: Tensor
    bias: Tensor | None
    centered: bool


def _rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _norm_arguments(x: Tensor, norm: _Norm) -> tuple:
    """Triton's options, the blocks of rows, and what both of a norm's kernels take."""
    cols = triton.next_power_of_2(x.shape[1])
    rows = max(2048 // cols, 1)
    options = {"num_warps": min(max(cols // 512, 4), 16)}
    named: dict[str, Any] = {"x": x, "weight": norm.weight[None]}
    named["bias"] = None if norm.bias is None else norm.bias[None]
    named |= {"eps": _Argument("eps"), "offset": _Argument("offset")}
    named |= {"ROWS": rows, "COLS": cols, "CENTERED": norm.centered}
    return options, triton.cdiv(_rounded(len(x)), rows) if x.numel() else 0, named


def _layer_ending(plan: _Plan, out: Tensor, bias: Any, residual: Any) -> _Ending:
    ending = _Ending(plan, out)
    ending.read("bias", bias, "column")
    ending.read("residual", residual, "full")
    return ending


class _Stages:
    """Each stage makes its results and, given a recipe, plans what fills them."""

    def __init__(
        self, own: _BlockKernels, recipe: _Recipe | None = None, tf32: bool = False,
        tokens: int = 0,
    ) -> None:  # fmt: skip
        self.own, self.recipe, self.tf32 = own, recipe, tf32
        self.gradient_dtype: Any = None  # Of the weights, if it is not their own.
        self.cheapest = _cheapest_usual if _may_keep_changing(tokens) else _cheapest

    def empty(
        self, like: Tensor, *shape: int, dtype: Any = None, strides: Any = None
    ) -> Tensor:
        dtype = dtype or like.dtype
        if self.recipe:
            return self.recipe.allocate(shape, strides, dtype)
        if strides:
            return like.new_empty_strided(shape, strides, dtype=dtype)
        return like.new_empty(shape, dtype=dtype)

    def in_torch(self, function: Callable, out: Tensor, *others: Tensor) -> Tensor:
        if self.recipe:
            self.recipe.call(function, (out, *others))
        return out

    def zeros(self, like: Tensor, *shape: int, dtype: Any = None) -> Tensor:
        return self.in_torch(Tensor.zero_, self.empty(like, *shape, dtype=dtype))

    def copy(self, x: Tensor) -> Tensor:
        return self.in_torch(Tensor.copy_, self.empty(x, *x.shape), x)

    def fill(self, target: Tensor, source: Tensor) -> Tensor:
        """Casts a matrix. A replay launches this sooner than torch would."""
        if plan := self.plan_with(source=source, target=target):
            _launch_over(plan, _copy_kernel, source.shape, source=source, target=target)
        return target

    def rows(self, x: Any) -> Any:
        """x as a matrix, which may take a copy."""
        if x is None:
            return None
        if self.recipe and _rows(x).untyped_storage() is not x.untyped_storage():
            x = self.copy(x)
        return _rows(x)

    def contiguous_rows(self, x: Any) -> Any:
        return x if x is None or x.stride(1) == 1 else self.copy(x)

    def plan_with(self, **tensors: Any) -> _Plan | None:
        """The plan, if there is one, in which these tensors now have these names."""
        if self.recipe is None:
            return None
        self.recipe.rename(tensors)
        return self.recipe.plan

    def launch(self, kernel: Any, programs: int, options: dict, **named: Any) -> None:
        tensors = {name: x for name, x in named.items() if isinstance(x, Tensor)}
        if plan := self.plan_with(**tensors):
            plan.launch(kernel, programs, options, **named)

    def launch_product(self, product: _Product, kernels: _Kernels) -> None:
        _launch_product(product, _choose(product, self.cheapest), kernels)

    def sum_rows(self, sums: Tensor | None, out: Tensor | None) -> None:
        if sums is not None and out is not None:
            named = {"x": sums, "out": out[None], "ROWS": 256, "COLS": 16}
            self.launch(_column_sums_kernel, triton.cdiv(len(out), 16), {}, **named)

    def column_sums(self, x: Tensor) -> Tensor:
        """In float32. Many rows are summed in parts first, which fills the GPU."""
        out = self.empty(x, x.shape[1], dtype=torch.float32)
        if self.recipe and _rounded(len(x)) > _ROWS_OF_ONE_SUM:
            bands = triton.cdiv(len(out), 128)
            parts = triton.cdiv(4 * self.recipe.plan.gpu.sms, max(bands, 1))
            sums = self.empty(out, parts, len(out))
            named = {"x": x, "out": sums, "ROWS": 32, "COLS": 128}
            self.launch(_column_sums_kernel, bands * parts, {}, **named)
            x = sums
        self.sum_rows(x, out)
        return out

    def room_for_sums(self, programs: int, vector: Tensor | None) -> Tensor | None:
        """Each program leaves its part of a vector's gradient in a row of this."""
        if vector is None:
            return None
        return self.empty(vector, programs, len(vector), dtype=torch.float32)

    def like(self, x: Any, is_needed: bool) -> Tensor | None:
        return self.empty(x, *x.shape) if is_needed else None

    def norm(self, x: Tensor, norm: _Norm, out: Tensor, residual: Any = None) -> Tensor:
        if self.recipe:
            options, blocks, named = _norm_arguments(x, norm)
            named |= {"residual": residual, "out": out}
            self.launch(_norm_kernel, blocks, options, **named)
        return out

    def norm_gradients(
        self, grad: Tensor, x: Tensor, norm: _Norm, d_x: Tensor, needs: Sequence[bool],
        skipped: Any = None, normed: Any = None,
    ) -> tuple:  # fmt: skip
        """Gives those of the vectors, and fills d_x. `normed` gets the result again."""
        d_weight, d_bias = map(self.like, norm[:2], needs)
        if self.recipe:
            options, blocks, named = _norm_arguments(x, norm)
            programs = min(
                blocks, self.recipe.plan.gpu.sms * 16 // options["num_warps"]
            )
            named["d_weight"] = self.room_for_sums(programs, d_weight)
            named["d_bias"] = self.room_for_sums(programs, d_bias)
            named |= {"grad": grad, "skipped": skipped, "d_x": d_x, "normed": normed}
            self.launch(_norm_gradient_kernel, programs, options, **named)
            self.sum_rows(named["d_weight"], d_weight)
            self.sum_rows(named["d_bias"], d_bias)
        return d_weight, d_bias

    def matmul(
        self, a: Tensor, b: Tensor, out: Any = None, bias: Any = None,
        residual: Any = None,
    ) -> Tensor:  # fmt: skip
        if out is None:
            out = self.empty(a, a.shape[0], b.shape[1])
        plan = self.plan_with(a=a, b=b, bias=bias, residual=residual, out=out)
        if plan and out.numel():
            product = self.describe(a, b, _layer_ending(plan, out, bias, residual))
            self.launch_product(product, self.own.product)
        return out

    def describe(self, a: Tensor, b: Tensor, ending: _Ending) -> _Product:
        product = _describe(a, b, ending)
        product.arguments |= {"scale": None, "SCALES": None}  # b is not quantised.
        if self.own.float32:
            self.own.float32(product, self.tf32)
        return product
