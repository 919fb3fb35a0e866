"""Routing tokens through experts

The tokens' choices are sorted by expert. Sorted row i is choice slots[i] of token
sources[i]. The first product gathers the tokens and applies the gate, the second
scatters its rows, and _combine_kernel sums each token's.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from kgen.runtime.kernels.experts import _combine_kernel
from kgen.runtime.launch.arguments import _ByPointer, _ByTma, _tma_can_load
from kgen.runtime.launch.groups import _Groups, _in_rows
from kgen.runtime.launch.machine import _machine
from kgen.runtime.launch.plan import (
    _may_approximate,
    _Module,
    _Plan,
)
from kgen.runtime.launch.product import _choose, _Product
from kgen.runtime.launch.running import _run_plan
from kgen.runtime.planner.problems import _rounded
from kgen.runtime.planner.tiles import _Tile
from kgen.runtime.torch_ops.checks import (
    _FLOATS,
    _expect,
    _expect_own_dtype,
    _expect_shape,
)
from kgen.runtime.torch_ops.gradients import _refuse_training
from kgen.runtime.torch_ops.op import _Op


def _check_experts(
    module: _Module, input: Tensor, gate_up: Tensor, down: Tensor, index: Tensor,
    weights: Tensor,
) -> None:  # fmt: skip
    function = module.function
    if input.dim() != 2 or down.dim() != 3 or index.dim() != 2:
        names, shapes = (
            "input, down_weight and top_k_index",
            "(T, H), (G, H, I) and (T, top)",
        )
        got = ", ".join(str(tuple(x.shape)) for x in (input, down, index))
        raise RuntimeError(f"{function}: {names} must be {shapes}, got {got}")
    (tokens, hidden), (groups, _, inner) = input.shape, down.shape
    if groups >= 2**15:  # They are sorted as int16, in half the time.
        raise RuntimeError(f"{function}: {groups} experts exceed the limit, 32767")
    _expect_own_dtype(module, "input", input)
    for name, x, dtypes, shape in (
        ("down_weight", down, (input.dtype,), (groups, hidden, inner)),
        ("gate_up_weight", gate_up, (input.dtype,), (groups, 2 * inner, hidden)),
        ("top_k_index", index, (torch.int64, torch.int32), (tokens, index.shape[1])),
        ("top_k_weights", weights, _FLOATS, (tokens, index.shape[1])),
    ):
        _expect(label := f"{function}: {name}", x, dtypes, input.device)
        _expect_shape(label, x, shape)


def _sort_choices(index: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """The choices in the order of their experts, and each expert's end among them."""
    keys = index.clamp(-1, groups).remainder_(groups + 1)  # Those with none come last.
    keys, slots = keys.to(torch.int16).flatten().sort(stable=True)
    experts = torch.arange(groups, dtype=keys.dtype, device=keys.device)
    offs = torch.searchsorted(keys, experts, right=True, out_int32=True)
    return slots.unsqueeze_(1), offs


def _expert_flops(
    input: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, *_: Any
) -> int:
    return 6 * index.numel() * math.prod(down.shape[1:])


class _ExpertLayer:
    """The forward pass. `float32` adapts a product, if the module has that dtype."""

    def __init__(
        self, module: _Module, gate: Any, down: Any, float32: Callable | None = None
    ) -> None:
        self.module, self.float32 = module, float32
        self.gate_kernel, self.down_kernel = gate, down

    def launch(self, make_plan: Callable, *options: Any, **tensors: Any) -> dict:
        tf32 = self.float32 is not None and _machine.allows_tf32()
        return _run_plan(make_plan, tensors, (*options, tf32), {})

    def choose(self, product: _Product, tf32: bool) -> _Tile:
        if self.float32:
            self.float32(product, tf32)
        return _choose(product).tile

    def plan_gate(
        self, a: Tensor, b: Tensor, offs: Tensor, sources: Tensor, out: Tensor,
        gate: Any, up: Any, tf32: bool,
    ) -> _Plan:  # fmt: skip
        plan = _Plan(self.module, a.device)
        if (groups := _Groups(plan, a, b, offs, len(sources))).is_empty:
            return plan
        product = groups.describe({"out": out, "gate": gate, "up": up}, a.itemsize)
        # One load takes both halves, which must then be rows. Pointers gather `a`.
        halves = b.mT.unflatten(1, (2, groups.n // 2))
        copies = False, not _tma_can_load(halves)
        product.problem = product.problem._replace(copies=copies)
        # Gathered rows take one more buffer, so two large programs do not fit an SM.
        product.tiles = tuple(x for x in product.tiles if not (x.tma and x.per_sm > 1))
        tile = self.choose(product, tf32)
        width = tile.n // 2
        own: dict[str, Any] = {"left": _ByPointer("a", a), "sources": sources}
        own |= {"N": groups.n // 2, "WIDTH": width}
        own["STRIP"] = min(product.problem.strip(tile), width)
        own["FAST"] = _may_approximate(plan, a.dtype)
        if tile.tma:
            own["right"] = _ByTma(
                "b", halves.shape, halves.stride(), [1, 2, width, tile.k]
            )
        groups.launch(product, tile, self.gate_kernel, **own)
        return plan

    def plan_down(
        self, a: Tensor, b: Tensor, offs: Tensor, slots: Tensor, out: Tensor, tf32: bool
    ) -> _Plan:
        plan = _Plan(self.module, a.device)
        if not (groups := _Groups(plan, a, b, offs, len(a))).is_empty:
            product = groups.describe({}, a.itemsize)  # TMA cannot scatter `out`.
            tile = self.choose(product, tf32)
            groups.launch(product, tile, self.down_kernel, slots=slots, out=out)
        return plan

    def plan_combine(
        self, parts: Tensor, index: Tensor, weights: Any, groups: int
    ) -> _Plan:
        plan, (top, m, n) = _Plan(self.module, parts.device), parts.shape
        out = plan.allocate("out", (m, n), parts.dtype)
        tensors = {"parts": parts, "index": index, "weights": weights, "out": out}
        sizes = {"G": groups, "top": top, "M": _rounded(m), "N": n}
        rows, cols = 4, 512  # Long rows read fastest.
        programs = triton.cdiv(sizes["M"], rows) * triton.cdiv(n, cols)
        plan.launch(_combine_kernel, programs, {}, BM=rows, BN=cols, **sizes, **tensors)
        return plan

    def back_to_tokens(
        self, rows: Tensor, weight: Tensor, offs: Tensor, slots: Tensor, index: Tensor,
        weights: Tensor | None,
    ) -> Tensor:  # fmt: skip
        """Multiplies sorted rows by their experts' weight, and sums each token's."""
        parts = rows.new_empty(*index.shape, weight.shape[2])
        out = parts.flatten(0, 1)
        self.launch(self.plan_down, a=rows, b=weight, offs=offs, slots=slots, out=out)
        tensors = {"parts": parts.transpose(0, 1), "index": index, "weights": weights}
        return _run_plan(self.plan_combine, tensors, (len(offs),), {})["out"]

    def run(
        self, input: Tensor, gate_up: Tensor, down: Tensor, index: Tensor,
        weights: Tensor, keep: bool,
    ) -> tuple:  # fmt: skip
        """The result, and what backward needs. Only with `keep` is there a gate."""
        slots, offs = _sort_choices(index, len(down))
        middle = input.new_empty(len(slots), down.shape[2])
        gate, up = (torch.empty_like(middle) if keep else None for _ in range(2))
        self.launch(
            self.plan_gate, a=_in_rows(input), b=gate_up.mT, offs=offs,
            sources=slots // max(index.shape[1], 1), out=middle, gate=gate, up=up,
        )  # fmt: skip
        out = self.back_to_tokens(middle, down.mT, offs, slots, index, weights)
        return out, gate, up, slots, offs

    def fake(
        self, input: Tensor, gate_up: Tensor, down: Tensor, index: Tensor,
        weights: Tensor, keep: bool,
    ) -> tuple:  # fmt: skip
        rows, (groups, _, inner) = index.numel(), down.shape
        gate, up = (input.new_empty(rows, inner) if keep else None for _ in range(2))
        slots = index.new_empty(rows, 1, dtype=torch.int64)
        offs = index.new_empty(groups, dtype=torch.int32)
        return input.new_empty(input.shape), gate, up, slots, offs


def _experts_op(layer: _ExpertLayer, gradients: Any = None) -> _Op:
    """`gradients` is an _ExpertGradients, if the module can train."""
    schema = (
        "(Tensor input, Tensor gate_up, Tensor down, Tensor index, Tensor weights, "
        "bool keep) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    )
    save, derivative = None, functools.partial(_refuse_training, layer.module)
    if gradients:
        save, derivative = gradients.save, gradients.differentiate
    return _Op(
        layer.module, "forward", schema, run=layer.run, fake=layer.fake, save=save,
        derivative=derivative, flops=_expert_flops,
    )  # fmt: skip
