"""From half a block, as it is now, to the calls of its ops"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kgen.runtime.swap.blocks.gathering import (
    _gather_mlp,
    _Gathered,
    _holder,
    _MlpLayers,
)
from kgen.runtime.swap.blocks.reading import _NormAt
from kgen.runtime.swap.edits.branches import _BranchForm
from kgen.runtime.swap.edits.functions import _KnownNorm
from kgen.runtime.swap.layers import _watcher

_OTHER_NORM = "its norm is none that swap knows, or has a hook"
_DROPOUT_LAST = "a dropout comes before its residual"


@functools.cache
def _ones(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.ones(width, dtype=dtype, device=device)


def _changes_nothing(module: Any) -> bool:
    if type(module) not in (nn.Identity, nn.Dropout) or _watcher(module):
        return False
    return type(module) is nn.Identity or not (module.training and module.p)


class _FirstNorm(NamedTuple):
    """What a half does first, and to what."""

    function: Callable
    known: _KnownNorm | None
    x: Tensor

    @property
    def at(self) -> _NormAt | None:
        return self.known and _NormAt("", self.known.kind)

    def added_to(self, call: _Gathered) -> _Gathered:
        if self.known is None:
            call.reason = call.reason or _OTHER_NORM
            return call
        ones = _ones(self.x.shape[-1], self.x.dtype, self.x.device)
        call.weights["norm_weight"] = {"ones": ones}, "ones"
        keywords = "norm_weight", "norm_bias"
        for keyword, name in zip(keywords, self.known.vectors, strict=False):
            call.weights[keyword] = _holder(self.function, name), name
        return call


class _InPlaceOf(NamedTuple):
    """A call, and the children of a branch whose work it does."""

    call: _Gathered
    names: tuple[str, ...]


class _AttentionCalls(NamedTuple):
    first: _InPlaceOf | None
    last: _InPlaceOf | None
    reason: str | None  # Why there is no last call.


def _gather_mlp_half(mlp: Any, layers: _MlpLayers, norm: _FirstNorm) -> _Gathered:
    call = norm.added_to(_gather_mlp(mlp, layers, norm.at))
    if not call.reason and mlp._modules[layers.down].out_features != norm.x.shape[-1]:
        call.reason = "its branch changes the width"
    return call


def _gather_attention_half(
    attention: Any, form: _BranchForm, norm: _FirstNorm, has_dropout: bool
) -> _AttentionCalls:
    """`has_dropout` says that one comes between the attention and the sum."""
    children = attention._modules
    first = _first_layers({name: children.get(name) for name in form.first}, norm)
    names = [name for name in form.last if not _changes_nothing(children.get(name))]
    if not names or names[0] in form.first:
        return _AttentionCalls(first, None, None)
    layer = children.get(names[0])
    if has_dropout or type(layer) is nn.Dropout:
        return _AttentionCalls(first, None, _DROPOUT_LAST)
    call = _Gathered("projection")
    call.add_layer(layer, ("",))
    return _AttentionCalls(first, _InPlaceOf(call, (names[0],)), None)


def _first_layers(layers: dict[str, Any], norm: _FirstNorm) -> _InPlaceOf | None:
    if len(layers) == 1:
        call = _Gathered("packed", norm.at)
        call.add_layer(next(iter(layers.values())), ("qkv_",))
        return _InPlaceOf(norm.added_to(call), tuple(layers))
    if len(layers) != 3 or norm.x.dim() != 3:
        return None
    # The op takes q first, and k and v, which are alike, in either order.
    heights = {name: getattr(x, "out_features", 0) for name, x in layers.items()}
    names = sorted(heights, key=lambda x: [*heights.values()].count(heights[x]))
    call, size = _Gathered("block", norm.at), _head_size([heights[x] for x in names])
    for name, prefix in zip(names, ("q_", "k_", "v_"), strict=True):
        call.add_layer(layers[name], (prefix,))
    if not (size or call.reason):
        return None
    call.options |= {"head_dim": size, "return_input": True}
    return _InPlaceOf(norm.added_to(call), tuple(names))


def _head_size(heights: Sequence[int]) -> int:
    """Any will do, since the heads are joined again. 0 if qkv cannot take these."""
    if heights[1] != heights[2] or not all(heights):
        return 0
    size = math.gcd(*heights, 64)
    return size if size > 1 else 0
