"""Multiplying by a quantised weight

For few rows, the K loop widens the weight in registers. For many, and for the input's
gradient, a kernel writes it out in the input's dtype, and a plain product follows.
"""

import collections
import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from kgen.runtime.launch.arguments import _in_blocks, _Operand, _Sizes, _tma_can_load
from kgen.runtime.launch.machine import _machine
from kgen.runtime.launch.plan import _launch_over, _Module, _Plan
from kgen.runtime.launch.product import _Product, _tuned
from kgen.runtime.launch.running import _run_plan
from kgen.runtime.launch.steps import _Step
from kgen.runtime.launch.tiling import _Kernels, _launch_product
from kgen.runtime.planner.quantised import _cheapest_quantised, _quantised_cost
from kgen.runtime.torch_ops.checks import _expect, _expect_own_dtype
from kgen.runtime.torch_ops.op import _Op
from kgen.runtime.weights.kind import _scale_block, _Weights

# A kernel's SCALES. Blocks of the weight, `height` by `width`, share a scale.
_Scales = collections.namedtuple(
    "_Scales", "height width by_row per_item gain has_fp8 has_wgmma"
)


def _check_quantised(
    module: _Module,
    weights: _Weights,
    input: Tensor,
    weight: Tensor,
    scale: Tensor | None,
) -> tuple:
    """Returns the result's shape. Without a scale, the weight is wide already."""
    function, device = module.function, input.device
    per_item = 1 if scale is None else weights.per_item
    if weight.dim() != 2 or input.shape[-1:] != (weight.shape[1] * per_item,):
        stored = "(N, K)" if per_item == 1 else f"(N, K / {per_item})"
        wanted = f"input and weight must be (..., K) and {stored}"
        got = f"got {tuple(input.shape)} and {tuple(weight.shape)}"
        raise RuntimeError(f"{function}: {wanted}, {got}")
    _expect_own_dtype(module, "input", input)
    if scale is not None:
        advice = "Make it with quantize"
        _expect(f"{function}: weight", weight, (weights.dtype,), device, advice)
        _expect(f"{function}: scale", scale, (*module.dtypes, torch.float32), device)
        _scale_block(weights, function, scale.shape, weight.shape[0], input.shape[-1])
    return *input.shape[:-1], weight.shape[0]


def _weight_as_bytes(values: dict) -> Tensor:
    return values["b"].view(torch.uint8)


def _contiguous_rows(values: dict) -> Tensor:
    return torch.atleast_2d(values["a"]).flatten(0, -2).contiguous()


def _scale_arguments(
    plan: _Plan, weights: _Weights, weight: Tensor, scale: Tensor
) -> dict:
    n, k = len(weight), weight.shape[1] * weights.per_item
    height, width = _scale_block(weights, plan.module.function, scale.shape, n, k)
    # Kernels get fp8 as bytes: Triton refuses the type on a GPU that cannot convert it.
    if weight.is_floating_point():
        plan.derive("b", _weight_as_bytes)
    has_fp8 = plan.gpu.arch.startswith("sm_") and int(plan.gpu.arch[3:]) >= 89
    blocks = height, width, scale.shape[-1] == 1
    facts = *blocks, weights.per_item, weights.gain, has_fp8, plan.gpu.arch == "sm_90"
    return {
        "scale": scale.expand(triton.cdiv(n, height), triton.cdiv(k, width)),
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
    right = _in_blocks(
        _Operand("b", weight), tile.n, width // weights.per_item, tile.tma
    )
    product.arguments |= named | {"left": left, "right": right}
    _launch_product(product, schedule, kernels)
    return True


def _plan_widening(
    b: Tensor, scale: Tensor, module: _Module, weights: _Weights, dtype: torch.dtype
) -> _Plan:
    plan = _Plan(module, b.device)
    wide = plan.allocate("wide", (len(b), b.shape[1] * weights.per_item), dtype)
    scales = _scale_arguments(plan, weights, b, scale)
    _launch_over(plan, weights.widen_kernel, wide.shape, b=b, wide=wide, **scales)
    return plan


def _widen(
    module: _Module, weights: _Weights, b: Tensor, scale: Tensor, dtype: torch.dtype
) -> Tensor:
    options = module, weights, dtype
    return _run_plan(_plan_widening, {"b": b, "scale": scale}, options, {})["wide"]


def _widening_op(module: _Module, weights: _Weights) -> _Op:
    """For the input's gradient."""

    def fake(b: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        return b.new_empty(len(b), b.shape[1] * weights.per_item, dtype=dtype)

    schema = "(Tensor b, Tensor scale, ScalarType dtype) -> Tensor"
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
        height, _ = _scale_block(self.weights, self.module.function, scale.shape, n, k)
        chunks = triton.cdiv(n * k * a.itemsize, _machine.most_widened) or 1
        rows = triton.cdiv(n, chunks * 256) * 256  # Whole tiles and blocks of scales.
        for start in range(0, n, rows):
            stop = start + rows
            part = _columns(values, n, start, stop) if rows < n else values
            scales = (
                scale[start // height : stop // height] if len(scale) > 1 else scale
            )
            wide = _widen(self.module, self.weights, b[start:stop], scales, a.dtype)
            self.product(**part | {"b": wide, "scale": None})
            del wide  # Before the next is allocated.


def _columns(values: dict, n: int, start: int, stop: int) -> dict:
    """The values for some of the result's n columns."""
    part = values.copy()
    for name, x in values.items():
        if name in ("a", "b", "scale", "low") or not isinstance(x, Tensor):
            continue
        if name == "up":  # An adapter's is (N, r).
            part[name] = x[start:stop]
        elif x.shape[-1:] == (n,):
            part[name] = x[..., start:stop]
    return part
