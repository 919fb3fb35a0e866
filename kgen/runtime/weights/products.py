"""Multiplying by a quantised weight

For few rows, the K loop widens the weight in registers. For many, and for the input's
gradient, a kernel writes it out in the input's dtype, and a plain product follows.
"""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kgen.runtime.launch.arguments import (
    _ByPointer,
    _in_blocks,
    _Operand,
    _Sizes,
    _tma_can_load,
)
from kgen.runtime.launch.machine import _machine
from kgen.runtime.launch.plan import _launch_over, _Module, _Plan
from kgen.runtime.launch.product import _Product, _tuned
from kgen.runtime.launch.running import _run_plan
from kgen.runtime.launch.steps import _Step
from kgen.runtime.launch.tiling import _Kernels, _launch_product
from kgen.runtime.planner.cards import _predates_fp8
from kgen.runtime.planner.quantised import _cheapest_quantised, _quantised_cost
from kgen.runtime.torch_ops.checks import (
    _FLOATS,
    _expect,
    _expect_own_dtype,
    _expect_shape,
)
from kgen.runtime.torch_ops.op import _Op
from kgen.runtime.weights.kind import _scale_block, _Weights

# A kernel's SCALES. Blocks of the weight, `height` by `width`, share a scale.
_Scales = collections.namedtuple(
    "_Scales", "height width by_row per_item gain has_ptx has_fp8 has_wgmma"
)
_NESTED_NAMES = "nested_map", "nested_absmax", "nested_offset"  # Among a call's values.


def _check_stored(
    label: str, weights: _Weights, device: torch.device, weight: Tensor, scale: Tensor,
    *nested: Any,
) -> None:  # fmt: skip
    """`label` is how the names of a matrix `weight` and of its scales start."""
    _expect(f"{label}weight", weight, weights.dtypes, device, "Make it with quantize")
    n, k = len(weight), weight.shape[1] * weights.per_item
    _scale_block(weights, label, scale.shape, n, k)
    if not nested or nested[0] is None:
        _expect(f"{label}scale", scale, _FLOATS, device)
        return
    _expect(f"{label}scale", scale, (torch.uint8,), device, "Or leave out `nested`")
    shapes = (256,), (triton.cdiv(scale.numel(), 256),), ()
    dtypes = (torch.float32,), (torch.float32,), _FLOATS
    for i, x in enumerate(nested):
        _expect(f"{label}nested[{i}]", x, dtypes[i], device)
        _expect_shape(f"{label}nested[{i}]", x, shapes[i])


def _check_quantised(
    module: _Module, weights: _Weights, input: Tensor, weight: Tensor,
    scale: Tensor | None, *nested: Any,
) -> tuple:  # fmt: skip
    """Returns the result's shape. Without a scale, the weight is wide already."""
    function = module.function
    per_item = 1 if scale is None else weights.per_item
    if weight.dim() != 2 or input.shape[-1:] != (weight.shape[1] * per_item,):
        stored = "(N, K)" if per_item == 1 else f"(N, K / {per_item})"
        wanted = f"input and weight must be (..., K) and {stored}"
        got = f"got {tuple(input.shape)} and {tuple(weight.shape)}"
        raise RuntimeError(f"{function}: {wanted}, {got}")
    _expect_own_dtype(module, "input", input)
    if scale is not None:
        _check_stored(f"{function}: ", weights, input.device, weight, scale, *nested)
    return *input.shape[:-1], weight.shape[0]


def _contiguous_rows(values: dict) -> Tensor:
    return torch.atleast_2d(values["a"]).flatten(0, -2).contiguous()


class _ReadAs(_Step):
    """Adds the weight's memory as another dtype, which may take a copy."""

    name = "b as read"

    def __init__(self, source: Any, dtype: torch.dtype, copies: bool) -> None:
        self.facts = source, dtype, copies

    def run(self, values: dict, sizes: _Sizes) -> None:
        source, dtype, copies = self.facts
        x = values[source]
        x = x.clone(memory_format=torch.contiguous_format) if copies else x
        values[self.name] = x.view(dtype)


class _NestedScales(_ByPointer):
    """Their indices as a matrix, and then the pointers of the other three tensors."""

    def rename(self, aliases: dict) -> None:
        super().rename(aliases)
        self.others = [aliases.get(name, name) for name in _NESTED_NAMES]

    def bind(self, values: dict, sizes: _Sizes) -> Any:
        return values[self.name], *sizes, *map(values.get, self.others)


def _weight_operand(plan: _Plan, weights: _Weights, weight: Tensor) -> _Operand:
    """The call's `b`, as kernels read it."""
    if (dtype := weights.read_as) is None:
        return _Operand("b", weight)
    size, (row_stride, col_stride) = dtype.itemsize, weight.stride()
    is_aligned = math.gcd(weight.data_ptr(), row_stride) % size == 0
    if copies := size > 1 and not (is_aligned and col_stride == 1):
        weight = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        plan.has_copies = True
    plan.steps.append(_ReadAs(plan.aliases.get("b", "b"), dtype, copies))
    return _Operand(_ReadAs.name, weight.view(dtype))


def _scale_arguments(
    plan: _Plan, weights: _Weights, weight: Tensor, scale: Tensor
) -> dict:
    n, k = len(weight), weight.shape[1] * weights.per_item
    height, width = _scale_block(weights, "", scale.shape, n, k)
    per_item = (
        weights.per_item * (weights.read_as or weight).itemsize // weight.itemsize
    )
    blocks = height, width, scale.shape[-1] == 1
    has_ptx = plan.gpu.arch.startswith("sm_")
    has_fp8 = has_ptx and not _predates_fp8(plan.gpu.arch)
    card = has_ptx, has_fp8, plan.gpu.arch == "sm_90"
    facts = *blocks, per_item, weights.gain, *card
    scale = scale.expand(triton.cdiv(n, height), triton.cdiv(k, width))
    is_nested = scale.dtype == torch.uint8
    return {
        "scale": _NestedScales("scale", scale) if is_nested else scale,
        "SCALES": _Scales._make(map(tl.constexpr, facts)),
    }


def _launch_in_registers(
    product: _Product,
    weights: _Weights,
    weight: Tensor,
    scale: Tensor,
    kernels: _Kernels,
) -> bool:
    """Unless it is faster to widen the weight in memory. Returns whether it has."""
    plan, input, wide = product.plan, product.a, product.problem
    copies = not _tma_can_load(input.view), not _tma_can_load(weight)
    problem = weights.problem(*wide._replace(math=weights.name, copies=copies))
    product.problem, product.tiles, product.cost = (
        problem,
        problem.tiles,
        _quantised_cost,
    )
    planned = _tuned(product) or _cheapest_quantised(problem, wide)
    if (schedule := _machine.choose(product, planned)) is None:
        return False

    tile, has_bytes = schedule.tile, weights.per_item == 1
    named = _scale_arguments(plan, weights, weight, scale)
    if has_bytes and scale.shape[-1] == 1:
        # With a scale for each row, a step of K is one group.
        named["SCALES"] = named["SCALES"]._replace(width=tl.constexpr(tile.k))
    shape, (row_stride, col_stride) = input.view.shape, input.view.stride()
    if col_stride != 1 or row_stride < shape[1]:  # Triton 3.6 fails on some of these.
        plan.derive("rows", _contiguous_rows)
        input = _Operand(
            "rows", torch.empty(shape, dtype=input.view.dtype, device="meta")
        )
    # _multiply_quantised loads one group at a time, and _multiply_scaled a whole step.
    width = tile.k if tile.m > 128 else named["SCALES"].width.value
    input_by_tma = tile.tma and not (has_bytes and tile.m <= 16)  # Measured: 2% faster.
    left = _in_blocks(input, tile.m, width, input_by_tma)
    items = width // named["SCALES"].per_item.value
    right = _in_blocks(_weight_operand(plan, weights, weight), tile.n, items, tile.tma)
    product.arguments |= named | {"left": left, "right": right}
    _launch_product(product, schedule, kernels)
    return True


def _launch_widening(
    plan: _Plan, weights: _Weights, b: Tensor, scale: Tensor, wide: Tensor
) -> None:
    named = _scale_arguments(plan, weights, b, scale)
    named["b"] = _ByPointer(*_weight_operand(plan, weights, b))
    _launch_over(plan, weights.widen_kernel, wide.shape, wide=wide, **named)


def _plan_widening(b: Tensor, scale: Tensor, *others: Any) -> _Plan:
    *_nested, module, weights, dtype = others
    plan = _Plan(module, b.device)
    wide = plan.allocate("wide", (len(b), b.shape[1] * weights.per_item), dtype)
    _launch_widening(plan, weights, b, scale, wide)
    return plan


def _widen(module: _Module, weights: _Weights, *arguments: Any) -> Tensor:
    """Takes the weight, the tensors of its scales, and a dtype."""
    *stored, dtype = arguments
    tensors = dict(zip(("b", "scale", *_NESTED_NAMES), stored, strict=False))
    return _run_plan(_plan_widening, tensors, (module, weights, dtype), {})["wide"]


def _widening_op(module: _Module, weights: _Weights) -> _Op:
    """For the input's gradient."""

    def fake(b: Tensor, *others: Any) -> Tensor:
        return b.new_empty(len(b), b.shape[1] * weights.per_item, dtype=others[-1])

    nested = "".join(f"Tensor? {name}, " for name in _NESTED_NAMES if weights.may_nest)
    schema = f"(Tensor b, Tensor scale, {nested}ScalarType dtype) -> Tensor"
    run = functools.partial(_widen, module, weights)
    return _Op(module, "widen", schema, run=run, fake=fake)


class _RunWidened(_Step):
    """Widens some rows of the weight at a time, for as many columns of the result.

    `run` takes the call's values by name, with a wide `b` and no `scale`.
    """

    def __init__(self, module: _Module, weights: _Weights, run: Callable) -> None:
        self.module, self.weights, self.product = module, weights, run
        self.facts = (weights.name,)

    def run(self, values: dict, sizes: _Sizes) -> None:
        a, b, scale = values["a"], values["b"], values["scale"]
        n, k = len(b), a.shape[-1]
        height, _ = _scale_block(self.weights, "", scale.shape, n, k)
        nested = {name: values[name] for name in _NESTED_NAMES if name in values}
        chunks = triton.cdiv(n * k * a.itemsize, _machine.most_widened) or 1
        rows = triton.cdiv(n, chunks * 256) * 256  # Whole tiles and blocks of scales.
        for start in range(0, n, rows):
            stop = start + rows
            part = _columns(values, n, start, stop) if rows < n else values
            scales = _scales_of_rows(scale, nested, start // height, stop // height)
            wide = _widen(self.module, self.weights, b[start:stop], *scales, a.dtype)
            self.product(**part | dict.fromkeys(["scale", *nested]) | {"b": wide})
            del wide  # Before the next is allocated.


def _scales_of_rows(scale: Tensor, nested: dict, start: int, stop: int) -> tuple:
    """`start` counts the scale's own rows. If those are nested, 256 divides it."""
    if len(scale) == 1:
        return scale, *nested.values()
    if (absmax := nested.get("nested_absmax")) is not None:
        nested = nested | {"nested_absmax": absmax[start // 256 * scale.shape[1] :]}
    return scale[start:stop], *nested.values()


def _columns(values: dict, n: int, start: int, stop: int) -> dict:
    """The values for some of the result's n columns."""
    part = values.copy()
    for name, x in values.items():
        if name in ("a", "b", "scale", "low", *_NESTED_NAMES) or not torch.is_tensor(x):
            continue
        if name == "up":  # An adapter's is (N, r).
            part[name] = x[start:stop]
        elif x.shape[-1:] == (n,):
            part[name] = x[..., start:stop]
    return part
