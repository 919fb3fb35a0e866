"""An MLP's first layers with their activation, and its gradient"""

from typing import Any

import torch
from torch import Tensor

from kgen.runtime.drivers.linears import _LinearGradients, _Linears
from kgen.runtime.launch.arguments import _in_blocks, _Operand
from kgen.runtime.launch.ending import _Ending
from kgen.runtime.launch.plan import _may_approximate, _Plan
from kgen.runtime.launch.product import _is_worth_tma, _Product
from kgen.runtime.planner.tiles import _Tile

_FARTHEST_PAIR = 2**40  # Bytes. It is the limit of a TMA descriptor's stride.


def _pair_in_memory(gate: Tensor, up: Tensor | None) -> tuple[bool, bool]:
    """Whether `up` lies before the gate, and whether one descriptor can span both."""
    apart = 0 if up is None else up.data_ptr() - gate.data_ptr()
    return apart < 0, abs(apart) < _FARTHEST_PAIR


def _gate_stacking(linears: _Linears) -> str:
    return "pair" if len(linears.layers) == 2 else "n"


def _describe_gate(
    plan: _Plan, linears: _Linears, operands: dict, results: dict, is_near: bool
) -> _Product:
    out, halves = results["out"], len(linears.layers)
    sums = torch.empty(len(out), halves * out.shape[1], dtype=out.dtype, device="meta")
    ending = _Ending(plan, sums)
    ending.kept = 0 if results["gate"] is None else out.itemsize // halves
    ending.constant("FAST", _may_approximate(plan, out.dtype))
    product = linears.describe(ending, operands, _gate_stacking(linears), is_near)
    problem = product.problem = product.problem._replace(may_split=False)
    operands_for = product.for_tile

    def for_tile(tile: _Tile) -> dict:
        strip = min(problem.strip(tile), tile.n // halves)
        found = operands_for(tile) | results | {"STRIP": strip}
        for name, x in results.items():
            if x is not None and tile.tma and _is_worth_tma(x):
                found[name] = _in_blocks(_Operand(name, x), tile.m, strip, tma=True)
        return found

    product.for_tile = for_tile
    return product


def _activated(linears: _Linears, x: Tensor, keep: bool, pair: tuple) -> tuple:
    """activation(gate(x)) * up(x), and for backward gate(x), up(x) and `low`."""
    stages, stacked = linears.stages, _gate_stacking(linears)
    is_flipped, is_near = linears.pair_as_read(pair)
    out = stages.empty(x, x.shape[0], linears.weights[0].shape[0])
    gate, up = stages.like(out, keep), stages.like(out, keep and stacked == "pair")
    order = -1 if is_flipped else 1  # A descriptor's stride is never negative.
    downs, ups = linears.joined_adapters(linears.starts[::order])
    low = linears.lows(x, downs)

    operands = linears.operands(stacked, x, low, ups, is_flipped)
    results = {"out": out, "gate": gate, "up": up}
    biases: dict[str, Any] = {"gate_bias": None, "up_bias": None}
    for name, layer in zip(biases, linears.layers, strict=False):
        biases[name] = None if layer.bias is None else layer.bias[None]
    plan = stages.plan_with(**operands, **results, **biases)
    if plan and out.numel():
        product = _describe_gate(plan, linears, operands, results, is_near)
        product.arguments |= biases | {"flipped": float(is_flipped)}
        stages.launch_product(product, stages.own.gate)
    return out, gate, up, low


def _describe_gate_gradient(
    ending: _Ending, down: _Linears, operands: dict
) -> _Product:
    """Its ending takes five matrices by pointers, since it would wait for each TMA."""
    product = down.describe(ending, operands, "k")
    product.problem = product.problem._replace(may_split=False)
    # A persistent tile of 4 warps has no registers left for that.
    product.tiles = tuple(x for x in product.tiles if x.warps == 8 or not x.persistent)
    operands_for = product.for_tile
    widest = 32 if product.problem.itemsize == 1 else 64  # Scales take registers too.

    def for_tile(tile: _Tile) -> dict:
        strip = min(tile.n, widest) if tile.tma else product.problem.strip(tile)
        return operands_for(tile) | ending.matrices | {"STRIP": strip}

    product.for_tile = for_tile
    return product


def _through_the_gate(
    down: _LinearGradients, linears: _Linears, gate: Tensor, up: Any, middle: Any
) -> Tensor:
    """The gradient of the first layers' results. `middle` gets the activation again."""
    stages, both = down.stages, linears.new_results(gate.shape[0])
    low, thin, residual = down.further_terms()
    operands = down.linears.operands("k", down.grad, low, thin)
    read = {"residual": residual, "gate": gate, "up": up}
    out = both[:, linears.part(0)]
    d_up = None if up is None else both[:, linears.part(1)]
    plan = stages.plan_with(**operands, **read, out=out, d_up=d_up, middle=middle)
    if plan and out.numel():
        ending = _Ending(plan, out)
        for name, x in read.items():
            ending.read(name, x, "full")
        ending.write("d_up", d_up)
        ending.write("middle", middle)
        ending.constant("FAST", _may_approximate(plan, out.dtype))
        product = _describe_gate_gradient(ending, down.linears, operands)
        stages.launch_product(product, stages.own.gate_gradient)
    return both
