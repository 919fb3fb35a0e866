"""An MLP's first layers with their activation, and its gradient"""

from typing import Any

import torch
from torch import Tensor

from kgen.runtime.drivers.linears import _LinearGradients, _Linears
from kgen.runtime.drivers.stages import _BlockKernels, _stack_operands
from kgen.runtime.launch.arguments import _in_blocks, _Operand
from kgen.runtime.launch.ending import _Ending
from kgen.runtime.launch.plan import _may_approximate, _Plan
from kgen.runtime.launch.product import _choose, _is_worth_tma
from kgen.runtime.launch.stacks import _describe_stack
from kgen.runtime.launch.tiling import _launch_product
from kgen.runtime.planner.tiles import _Tile

_FARTHEST_PAIR = 2**40  # Bytes. It is the limit of a TMA descriptor's stride.


def _plan_gate(
    input: Tensor, first: Tensor, second: Any, third: None, low: Any, thin: Any,
    gate_bias: Any, up_bias: Any, gate: Any, up: Any, out: Tensor, own: _BlockKernels,
    is_near: bool, tf32: bool,
) -> _Plan:  # fmt: skip
    plan, halves = _Plan(own.module, input.device), 1 if second is None else 2
    if not out.numel():
        return plan
    sums = torch.empty(len(out), halves * out.shape[1], dtype=out.dtype, device="meta")
    ending = _Ending(plan, sums)
    ending.kept = 0 if gate is None else out.itemsize // halves
    stacked = "n" if second is None else "pair"
    weights = first, second, third
    product = _describe_stack(ending, input, weights, low, thin, stacked, tf32, is_near)
    problem = product.problem = product.problem._replace(may_split=False)
    operands = product.for_tile

    def for_tile(tile: _Tile) -> dict:
        strip = min(problem.strip(tile), tile.n // halves)
        found = operands(tile) | {"STRIP": strip}
        for name, x in {"out": out, "gate": gate, "up": up}.items():
            by_tma = x is not None and tile.tma and _is_worth_tma(x)
            found[name] = (
                _in_blocks(_Operand(name, x), tile.m, strip, True) if by_tma else x
            )
        return found

    product.for_tile = for_tile
    ending.number("flipped")
    ending.constant("gate_bias", None if gate_bias is None else gate_bias[None])
    ending.constant("up_bias", None if up_bias is None else up_bias[None])
    ending.constant("FAST", _may_approximate(plan, out.dtype))
    _launch_product(product, _choose(product), own.gate)
    return plan


def _activated(linears: _Linears, x: Tensor, keep: bool) -> tuple:
    """activation(gate(x)) * up(x), and for backward gate(x), up(x) and `low`."""
    stages, (gate_layer, *others) = linears.stages, linears.layers
    out = x.new_empty(x.shape[0], gate_layer.weight.shape[0])
    gate = torch.empty_like(out) if keep else None
    up = torch.empty_like(out) if keep and others else None

    tensors = _stack_operands(x, linears.weights, None, None)
    first, second, apart = tensors["first_weight"], tensors["second_weight"], 0
    if others and first.stride() != second.stride():
        first, second = first.contiguous(), second.contiguous()
    if others and stages.is_live:
        apart = second.data_ptr() - first.data_ptr()
    is_flipped = apart < 0  # A descriptor's stride is never negative.
    if is_flipped:
        first, second = second, first
    downs, ups = linears.joined_adapters(linears.starts[::-1] if is_flipped else ())
    low = linears.lows(x, downs)

    tensors |= {"first_weight": first, "second_weight": second, "low": low, "thin": ups}
    tensors["gate_bias"] = gate_layer.bias
    tensors["up_bias"] = others[0].bias if others else None
    tensors |= {"gate": gate, "up": up, "out": out}
    is_near = abs(apart) < _FARTHEST_PAIR
    stages.launch(_plan_gate, tensors, is_near, stages.tf32, flipped=float(is_flipped))
    return out, gate, up, low


def _plan_gate_gradient(
    input: Tensor, first: Tensor, second: None, third: None, low: Any, thin: Any,
    residual: Any, gate: Tensor, up: Any, out: Tensor, d_up: Any, middle: Any,
    own: _BlockKernels, tf32: bool,
) -> _Plan:  # fmt: skip
    plan = _Plan(own.module, input.device)
    if not out.numel():
        return plan
    ending = _Ending(plan, out)
    for name, x in {"residual": residual, "gate": gate, "up": up}.items():
        ending.read(name, x, "full")
    ending.write("d_up", d_up)
    ending.write("middle", middle)
    ending.constant("FAST", _may_approximate(plan, out.dtype))
    product = _describe_stack(
        ending, input, (first, second, third), low, thin, "k", tf32
    )
    product.problem = product.problem._replace(may_split=False)
    _launch_product(product, _choose(product), own.gate_gradient)
    return plan


def _through_the_gate(
    down: _LinearGradients, linears: _Linears, gate: Tensor, up: Any, middle: Any
) -> Tensor:
    """The gradient of the first layers' results. `middle` gets the activation again."""
    both = linears.new_results(gate)
    low, thin, residual = down.further_terms()
    tensors = _stack_operands(down.grad, down.linears.weights, low, thin)
    tensors |= {"residual": residual, "gate": gate, "up": up}
    tensors["out"] = both[:, linears.part(0)]
    tensors["d_up"] = None if up is None else both[:, linears.part(1)]
    tensors["middle"] = middle
    down.stages.launch(_plan_gate_gradient, tensors, down.stages.tf32)
    return both
