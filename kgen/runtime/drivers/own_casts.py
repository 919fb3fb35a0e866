"""A block's op that casts its own weights

Under autocast, torch's casts of float32 weights and of their gradients take the host
longer than a call's launches. So in training a stage casts them, and backward makes
their gradients in float32. The weights that read one input are cast into one matrix.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.drivers.linears import _Linear, _row_range
from kgen.runtime.drivers.stages import _Stages
from kgen.runtime.launch.ranges import _StandIn


def _may_cast_itself(input: Tensor, weights: Sequence[Any]) -> bool:
    """Autocast's casts are shared between calls, and these are not. So cast only where
    a weight's copy is no larger than its layer's result.
    """
    is_tall = input.dim() > 1 and input.numel() >= input.size(-1) ** 2
    return is_tall and all(x is None or x.dtype == torch.float32 for x in weights)


def _as_if_cast(layer: _Linear, dtype: torch.dtype) -> _Linear:
    """For the checks, which come before any stage."""
    if layer.weight is None:
        return layer
    weight = _StandIn(layer.weight.to(dtype), requires_grad=False)
    weight.device = layer.weight.device
    return layer._replace(weight=weight)


def _parts_of_cast(cast: Tensor, weights: Sequence[Any]) -> Iterator[Any]:
    start = 0
    for weight in weights:
        rows = slice(start, start + (0 if weight is None else weight.shape[0]))
        yield None if weight is None else _row_range(cast, rows)
        start = rows.stop


def _cast_layers(
    stages: _Stages, layers: Sequence[_Linear], dtype: torch.dtype
) -> tuple[Tensor, list[_Linear]]:
    """The one matrix, and the layers with their weights in it."""
    weights = [layer.weight for layer in layers]
    height = sum(weight.shape[0] for weight in weights if weight is not None)
    cast = stages.empty(weights[0], height, weights[0].shape[1], dtype=dtype)
    found = []
    for layer, part in zip(layers, _parts_of_cast(cast, weights), strict=True):
        if part is not None:
            stages.fill(part, layer.weight)
        found.append(layer._replace(weight=part))
    return cast, found
