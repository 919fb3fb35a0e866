"""Routing tokens through experts

The tokens' choices are sorted by expert. Sorted row i is choice slots[i] of token
sources[i]. The first product gathers the tokens and applies the gate, the second
scatters its rows, and _combine_kernel sums each token's. An adapter's first product,
`low`, comes before its weight's, whose K loop then adds the second.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from kgen.runtime.drivers.expert_arguments import (
    _EXPERT_SCHEMA,
    _expert_tensors,
    _ExpertWeight,
)
from kgen.runtime.kernels.experts import _combine_kernel
from kgen.runtime.launch.arguments import _Argument
from kgen.runtime.launch.experts import _alone_on_an_sm, _ExpertProduct
from kgen.runtime.launch.groups import _in_rows
from kgen.runtime.launch.machine import _machine
from kgen.runtime.launch.plan import _may_approximate, _Module, _Plan
from kgen.runtime.launch.product import _choose, _Product
from kgen.runtime.launch.running import _run_plan
from kgen.runtime.launch.thin_groups import _thin_rows
from kgen.runtime.planner.problems import _rounded
from kgen.runtime.planner.tiles import _Tile
from kgen.runtime.torch_ops.gradients import _refuse_training
from kgen.runtime.torch_ops.op import _Op


class _SortedRows(NamedTuple):
    """Row i is matrix[sources[i]]. Without `sources`, the matrix is sorted itself."""

    matrix: Any
    sources: Tensor | None = None


def _sort_choices(index: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """The choices in the order of their experts, and each expert's end among them."""
    keys = index.clamp(-1, groups).remainder_(groups + 1)  # Those with none come last.
    keys, slots = keys.to(torch.int16).flatten().sort(stable=True)
    experts = torch.arange(groups, dtype=keys.dtype, device=keys.device)
    offs = torch.searchsorted(keys, experts, right=True, out_int32=True)
    return slots.unsqueeze_(1), offs


def _expert_rank(projection: _ExpertWeight) -> int:
    return 0 if projection.lora_a is None else projection.lora_a.shape[1]


def _expert_flops(*arguments: Any) -> int:
    _, index, _, gate_up, down = _expert_tensors(arguments)
    _, hidden, inner = down.weight.shape
    products = 3 * hidden * inner
    products += _expert_rank(gate_up) * (hidden + 2 * inner)
    products += _expert_rank(down) * (hidden + inner)
    return 2 * index.numel() * products


def _gate_arguments(has_form: bool, interleaved: bool) -> dict[str, Any]:
    return {"form": _Argument("form") if has_form else None, "INTERLEAVED": interleaved}


class _ExpertLayer:
    """The forward pass. `float32` adapts a product, if the module has that dtype."""

    def __init__(
        self, module: _Module, gate: Any, down: Any, float32: Callable | None = None
    ) -> None:
        self.module, self.float32 = module, float32
        self.gate_kernel, self.down_kernel = gate, down

    def launch(
        self, make_plan: Callable, *options: Any, form: Any = None, **tensors: Any
    ) -> dict:
        tf32 = self.float32 is not None and _machine.allows_tf32()
        return _run_plan(make_plan, tensors, (*options, tf32), {"form": form})

    def choose(self, product: _Product, tf32: bool) -> _Tile:
        if self.float32:
            self.float32(product, tf32)
        return _choose(product).tile

    def plan_gate(
        self, a: Tensor, b: Tensor, low: Any, lora: Any, bias: Any, offs: Tensor,
        sources: Tensor, out: Tensor, gate: Any, up: Any, has_form: bool,
        interleaved: bool, tf32: bool,
    ) -> _Plan:  # fmt: skip
        plan, inner = _Plan(self.module, a.device), out.shape[1]
        groups = _ExpertProduct(plan, a, b, low, lora, offs, sources, not interleaved)
        if groups.is_empty:
            return plan
        product = groups.describe({"out": out, "gate": gate, "up": up}, a.itemsize)
        _alone_on_an_sm(product)
        tile = self.choose(product, tf32)
        own = _gate_arguments(has_form, interleaved) | {"sources": sources}
        if not interleaved:  # A tile takes half of its columns from each half.
            own |= {"N": inner, "WIDTH": tile.n // 2}
        own["bias"] = None if bias is None else bias[:, None]
        own["STRIP"] = min(product.problem.strip(tile), tile.n // 2)
        own["FAST"] = _may_approximate(plan, a.dtype)
        groups.launch(product, tile, self.gate_kernel, **own)
        return plan

    def plan_down(
        self, a: Tensor, b: Tensor, low: Any, lora: Any, bias: Any, offs: Tensor,
        slots: Tensor, out: Tensor, tf32: bool,
    ) -> _Plan:  # fmt: skip
        plan = _Plan(self.module, a.device)
        if not (groups := _ExpertProduct(plan, a, b, low, lora, offs)).is_empty:
            product = groups.describe({}, a.itemsize)  # TMA cannot scatter `out`.
            tile = self.choose(product, tf32)
            own = {"bias": bias, "slots": slots, "out": out}
            groups.launch(product, tile, self.down_kernel, **own)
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

    def low_rank(
        self, rows: _SortedRows, thin: Tensor, offs: Tensor, scaling: float
    ) -> Tensor:
        """The rows times their experts' matrix of `thin`, and times `scaling`."""
        matrix, sources = rows
        height = len(matrix if sources is None else sources)
        low = matrix.new_empty(height, thin.shape[2])
        return _thin_rows(self.module, matrix, thin, offs, low, sources, None, scaling)

    def back_to_tokens(
        self, index: Tensor, weights: Tensor | None, **operands: Any
    ) -> Tensor:
        """Multiplies the operands of plan_down, and sums each token's rows."""
        parts = operands["a"].new_empty(*index.shape, operands["b"].shape[2])
        self.launch(self.plan_down, **operands, out=parts.flatten(0, 1))
        tensors = {"parts": parts.transpose(0, 1), "index": index, "weights": weights}
        return _run_plan(self.plan_combine, tensors, (len(operands["b"]),), {})["out"]

    def operands(
        self, rows: _SortedRows, projection: _ExpertWeight, offs: Tensor, scaling: float
    ) -> dict[str, Any]:
        """Those that both products start with. This launches the adapter's first."""
        (weight, bias, lora_a, lora_b), low, lora = projection, None, None
        if lora_a is not None:
            low, lora = self.low_rank(rows, lora_a.mT, offs, scaling), lora_b.mT
        found = {"a": rows.matrix, "b": weight.mT, "low": low, "lora": lora}
        return found | {"bias": bias, "offs": offs}

    def run(self, *arguments: Any) -> tuple:
        """The result, and what backward needs. Only with `keep` is there a gate."""
        *tensors, scalings, form, interleaved, keep = arguments
        input, index, weights, gate_up, down = _expert_tensors(tensors)
        gate_up_scaling, down_scaling = scalings
        groups, _, inner = down.weight.shape
        slots, offs = _sort_choices(index, groups)
        tokens = _SortedRows(_in_rows(input), slots // max(index.shape[1], 1))
        middle = input.new_empty(len(slots), inner)
        gate, up = (torch.empty_like(middle) if keep else None for _ in range(2))

        first = self.operands(tokens, gate_up, offs, gate_up_scaling)
        self.launch(
            self.plan_gate, bool(form), interleaved, form=tuple(form), **first,
            sources=tokens.sources, out=middle, gate=gate, up=up,
        )  # fmt: skip
        second = self.operands(_SortedRows(middle), down, offs, down_scaling)
        out = self.back_to_tokens(index, weights, **second, slots=slots)
        return out, gate, up, slots, offs, first["low"], second["low"]

    def fake(self, *arguments: Any) -> tuple:
        *_, keep = arguments
        input, index, _, gate_up, down = _expert_tensors(arguments)
        rows, (groups, _, inner) = index.numel(), down.weight.shape
        gate, up = (input.new_empty(rows, inner) if keep else None for _ in range(2))
        slots = index.new_empty(rows, 1, dtype=torch.int64)
        offs = index.new_empty(groups, dtype=torch.int32)
        ranks = _expert_rank(gate_up), _expert_rank(down)
        lows = [input.new_empty(rows, rank) if rank else None for rank in ranks]
        return input.new_empty(input.shape), gate, up, slots, offs, *lows


def _experts_op(layer: _ExpertLayer, gradients: Any = None) -> _Op:
    """`gradients` is an _ExpertGradients, if the module can train."""
    schema = (
        f"({_EXPERT_SCHEMA}, float[] scalings, float[] form, bool interleaved, "
        "bool keep) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
    )
    save, derivative = None, functools.partial(_refuse_training, layer.module)
    if gradients:
        save, derivative = gradients.save, gradients.differentiate
    return _Op(
        layer.module, "forward", schema, run=layer.run, fake=layer.fake, save=save,
        derivative=derivative, flops=_expert_flops,
    )  # fmt: skip
