"""A block's layers on quantised weights

For many rows, the weights of one product are widened just before it, and the next
product's then take their room. For few rows, each weight has a product of its own,
which widens it in registers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.drivers.block_op import _BlockOptions
from kgen.runtime.drivers.linears import _IN_ORDER, _Linear, _Linears
from kgen.runtime.drivers.mlp import _MlpOp
from kgen.runtime.drivers.stages import _BlockKernels, _layer_ending, _Stages
from kgen.runtime.launch.plan import _launch_over, _may_approximate
from kgen.runtime.launch.ranges import _StandIn
from kgen.runtime.planner.chunks import _padded
from kgen.runtime.weights.products import (
    _NESTED_NAMES,
    _check_stored,
    _launch_in_registers,
    _launch_widening,
)

_MOST_ROWS_APART = 256  # From there on, widening in registers gains little or nothing.


class _WideningRoom:
    """All that a call widens at once. It is allocated when it is first needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.memory: Any = None


def _stored_by_name(layer: _Linear) -> dict[str, Any]:
    return dict(zip(("b", "scale", *_NESTED_NAMES), layer.stored, strict=False))


class _WidenedLinears(_Linears):
    room: _WideningRoom

    @staticmethod
    def layer(
        own: _BlockKernels, label: str, layer: _Linear, scales: Sequence, dtype: Any
    ) -> _Linear:
        """Checks a quantised weight, and gives the layer one of its wide shape."""
        if (weight := layer.weight) is None or scales[0] is None:
            if weight is not None and weight.dtype in own.weights.dtypes:
                raise RuntimeError(f"{label}weight is quantised, and needs its scale")
            return layer
        if weight.dim() != 2:
            got = tuple(weight.shape)
            raise RuntimeError(f"{label}weight must be a matrix, got {got}")
        _check_stored(label, own.weights, weight.device, weight, *scales)
        shape = weight.shape[0], weight.shape[1] * own.weights.per_item
        wide = weight.new_empty((), dtype=dtype).expand(shape)
        if isinstance(weight, _StandIn):
            wide = _StandIn(wide.contiguous(), requires_grad=False)
            wide.device = weight.device
        return layer._replace(weight=wide, stored=(weight, *scales))

    @classmethod
    def of_groups(cls, stages: _Stages, groups: Sequence, scalings: Sequence) -> list:
        found = super().of_groups(stages, groups, scalings)
        if widened := [each for each in found if each.is_widened]:
            sizes = [sum(_padded(x.numel()) for x in each.weights) for each in widened]
            room = _WideningRoom(max(sizes))
            for each in widened:
                each.room = room
        return found

    @property
    def is_widened(self) -> bool:
        """With no recipe, only the shapes of the results count."""
        is_quantised = any(layer.stored for layer in self.layers)
        return is_quantised and self.stages.recipe is not None

    def pair_as_read(self, pair: tuple[bool, bool]) -> tuple[bool, bool]:
        return _IN_ORDER if self.is_widened else super().pair_as_read(pair)

    def widened(self, layer: _Linear, start: int = 0) -> Tensor:
        stages, room, weight = self.stages, self.room, layer.weight
        if room.memory is None:
            room.memory = stages.empty(weight, room.size)
        wide = room.memory[start : start + weight.numel()].view(weight.shape)
        if not layer.stored:
            return stages.in_torch(Tensor.copy_, wide, weight)
        if plan := stages.plan_with(wide=wide, **_stored_by_name(layer)):
            b, scale = layer.stored[:2]
            _launch_widening(plan, stages.own.weights, b, scale, wide)
        return wide

    def wide_weights(self) -> list[Tensor]:
        if not self.is_widened:
            return self.weights
        found, start = [], 0
        for layer in self.layers:
            found.append(self.widened(layer, start))
            start += _padded(layer.weight.numel())
        return found


class _QuantisedLinears(_WidenedLinears):
    def multiplies_apart(self, x: Tensor) -> bool:
        """Only half precision is widened in registers."""
        if not (self.is_widened and x.itemsize == 2):
            return False
        return x.numel() > 0 and len(x) <= _MOST_ROWS_APART

    def forward(self, x: Tensor, out: Tensor, residual: Any = None) -> Tensor | None:
        if not self.multiplies_apart(x):
            return super().forward(x, out, residual)
        stages, (downs, ups) = self.stages, self.joined_adapters()
        if (low := self.lows(x, downs)) is not None:
            terms = stages.empty(out, *out.shape, dtype=torch.float32)
            residual = stages.matmul(low, ups.T, terms, residual=residual)
        if x.stride(1) != 1 or x.stride(0) < x.shape[1]:  # As the K loop needs it.
            x = stages.copy(x)
        for i, layer in enumerate(self.layers):
            part = self.part(i)
            added = None if residual is None else residual[:, part]
            self.apply(layer, x, out[:, part], added)
        return low

    def apply(self, layer: _Linear, x: Tensor, out: Tensor, residual: Any) -> None:
        stages, own, weight = self.stages, self.stages.own, layer.weight
        if layer.stored and out.numel():
            ends = {"out": out, "bias": layer.bias, "residual": residual}
            plan: Any = stages.plan_with(a=x, **ends, **_stored_by_name(layer))
            product = stages.describe(x, weight.T, _layer_ending(plan, **ends))
            b, scale = layer.stored[:2]
            if _launch_in_registers(product, own.weights, b, scale, own.product):
                return
            weight = self.widened(layer)
        stages.matmul(x, weight.T, out, layer.bias, residual)


class _QuantisedMlpOp(_MlpOp):
    def activated(self, first: Any, x: Tensor, options: _BlockOptions) -> tuple:
        if not first.multiplies_apart(x):
            return super().activated(first, x, options)
        stages, is_gated = first.stages, len(first.layers) == 2
        both = stages.empty(x, len(x), first.width)
        low = first.forward(x, both)
        out = stages.empty(x, len(x), len(first.weights[0]))
        named = {"out": out, "gate": stages.like(out, options.keep)}
        named["up"] = stages.like(out, options.keep and is_gated)
        named["gate_result"] = both[:, first.part(0)]
        named["up_result"] = both[:, first.part(1)] if is_gated else None
        plan = stages.plan_with(**named)
        fast = _may_approximate(plan, out.dtype)
        _launch_over(plan, self.own.activation, out.shape, FAST=fast, **named)
        return out, named["gate"], named["up"], low
