"""Half a block: x + branch(norm(x))

An MLP is one call of `mlp`. An attention's own forward runs on a view of it, in which
its first layers are `qkv` with the norm, and its last layer adds the residual.
"""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kgen.runtime.swap.blocks.gathering import _gather_mlp, _Gathered, _holder
from kgen.runtime.swap.blocks.reading import _NormAt
from kgen.runtime.swap.calls import (
    _FEW_ROWS,
    _MIXED_DTYPES,
    _autocast_dtype,
    _has_few_rows,
)
from kgen.runtime.swap.edits.branches import _branch_form, _BranchForm
from kgen.runtime.swap.edits.casting import (
    _as_plain_layer,
    _is_casting,
    _with_plain_layers,
)
from kgen.runtime.swap.edits.functions import _KnownNorm, _probe_norm, _probed
from kgen.runtime.swap.edits.serving import _Serving
from kgen.runtime.swap.install import _owner_of
from kgen.runtime.swap.layers import _own_forward, _watcher
from kgen.runtime.swap.sites.site import _NEW_FORWARD, _OTHER_ARGUMENTS, _rows_at
from kgen.runtime.swap.sites.whole_mlp import _WholeMlp
from kgen.runtime.swap.view import _View

_OTHER_NORM = "its norm is none that swap knows, or has a hook"
_OTHER_BRANCH = "it is in no plain MLP without dropout, and in no usual attention"
_QKV_PREFIXES = "q_", "k_", "v_"
_CASTING_MLPS: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()  # Their sites.


@functools.cache
def _ones(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.ones(width, dtype=dtype, device=device)


def _rows_for_a_half(width: int, is_centered: bool) -> int:
    """With LayerNorm a block is few of torch's ops, which the host runs faster."""
    return _rows_at(width, 7168) if is_centered else 0


def _changes_nothing(module: Any) -> bool:
    if type(module) not in (nn.Identity, nn.Dropout) or _watcher(module):
        return False
    return type(module) is nn.Identity or not (module.training and module.p)


def _inside_wrappers(branch: Any) -> Any:
    """Such as the nn.Sequential that an MLP's forward only calls."""
    form = _branch_form(_own_forward(branch))
    if not (form and form.is_wrapper) or _watcher(branch):
        return branch
    inner = branch._modules.get(form.first[0])
    return branch if inner is None else _inside_wrappers(inner)


class _HalfBlock:
    """One call."""

    def __init__(
        self, serving: _Serving, norm: Callable, branch: Any, after: Any, x: Tensor
    ) -> None:
        self.serving, self.norm, self.branch = serving, norm, branch
        self.x = self.skip = x  # qkv gives the residual a tensor of its own.
        self.after = None if _changes_nothing(after) else after
        self.known: _KnownNorm | None = _probed(norm, _probe_norm, x.shape[-1])
        self.norm_at = self.known and _NormAt("", self.known.kind)
        self.has_added = False

    def __call__(self, unfused: Callable, args: tuple, kwargs: dict) -> Tensor:
        """`unfused` is the branch, or its forward if the program calls that itself."""
        inner = self.branch if args or kwargs else _inside_wrappers(self.branch)
        owner, plain = _owner_of(inner), inner
        site = owner and owner.site
        if not owner and any(map(_is_casting, inner.children())):
            plain = _with_plain_layers(inner, self.x.dtype)
            if inner not in _CASTING_MLPS:
                _CASTING_MLPS[inner] = _WholeMlp.find(plain, self.x.itemsize)
            site = _CASTING_MLPS[inner]
        if isinstance(site, _WholeMlp):
            result = self.as_mlp(plain, site, bool(args or kwargs))
        else:
            result = self.as_attention(args, kwargs)
        if result is None:
            result = unfused(self.norm(self.x), *args, **kwargs)
        if self.has_added:
            return result
        return self.skip + (result if self.after is None else self.after(result))

    def flaw(self, module: Any) -> str | None:
        is_centered = self.known is not None and self.known.kind.centered
        limit = _rows_for_a_half(max(self.x.shape[-1], 1), is_centered)
        if _has_few_rows(self.x, self.serving.limit(limit)):
            return _FEW_ROWS
        cast = _autocast_dtype(self.x)
        if cast and self.x.dtype not in (cast, torch.float32):
            return _MIXED_DTYPES
        reason = _watcher(module)
        return reason and f"its branch {reason}"

    def with_norm(self, call: _Gathered) -> _Gathered:
        if self.known is None:
            call.reason = call.reason or _OTHER_NORM
            return call
        ones = _ones(self.x.shape[-1], self.x.dtype, self.x.device)
        call.weights["norm_weight"] = {"ones": ones}, "ones"
        keywords = "norm_weight", "norm_bias"
        for keyword, name in zip(keywords, self.known.vectors, strict=False):
            call.weights[keyword] = _holder(self.norm, name), name
        return call

    def as_mlp(self, mlp: Any, site: _WholeMlp, has_more: bool) -> Tensor | None:
        layers, swap = site.layers[int(mlp.training)], self.serving.swap
        call = self.with_norm(_gather_mlp(mlp, layers, self.norm_at))
        reason = _OTHER_ARGUMENTS if has_more else self.flaw(mlp)
        if _own_forward(mlp) is not site.forward:
            reason = _NEW_FORWARD
        reason = reason or call.obstacle(swap, self.x)
        if not reason and mlp._modules[layers.down].out_features != self.x.shape[-1]:
            reason = "its branch changes the width"
        if self.serving.decide(self.branch, call.kind, reason):
            return None
        self.has_added = self.after is None
        return call.run(swap, self.x, residual=self.x if self.has_added else None)

    def as_attention(self, args: tuple, kwargs: dict) -> Tensor | None:
        forward = _own_forward(self.branch)
        form = None if _owner_of(self.branch) else _branch_form(forward)
        reason = self.flaw(self.branch) if form else _OTHER_BRANCH
        first: dict[str, Any] = {}
        last: dict[str, Any] = {}
        if form and not reason:
            (first, early), (last, late) = self.first(form), self.last(form)
            reason = None if first or last else early or late or _OTHER_BRANCH
        if self.serving.decide(self.branch, "attention", reason):
            return None
        x = self.x if first else self.norm(self.x)  # The first layers apply the norm.
        return forward(_View(self.branch, first | last), x, *args, **kwargs)

    def layer(self, name: str) -> Any:
        return _as_plain_layer(self.branch._modules.get(name), self.x.dtype)

    def first(self, form: _BranchForm) -> tuple[dict[str, Any], str | None]:
        """What stands for the first layers, or else why nothing does."""
        if self.x.dim() != 3 or not (form.is_cut or len(form.first) == 3):
            return {}, None
        layers = {name: self.layer(name) for name in form.first}
        call = self.qkv([*layers.values()], None)
        if reason := call.obstacle(self.serving.swap, self.x):
            return {}, reason
        if form.is_cut:
            return {form.first[0]: lambda _: _Uncut(self, *layers.values())}, None
        # The op takes q first, and k and v, which are alike, in either order.
        heights = {name: layer.out_features for name, layer in layers.items()}
        names = sorted(heights, key=lambda x: [*heights.values()].count(heights[x]))
        ordered = [heights[name] for name in names]
        if not _head_size(ordered):
            return {}, None

        @functools.cache
        def results() -> dict[str, Tensor]:
            found = self.run_qkv([layers[name] for name in names], ordered)
            return dict(zip(names, found, strict=True))

        return {name: lambda _, name=name: results()[name] for name in names}, None

    def qkv(self, layers: list, heights: Any) -> _Gathered:
        call = _Gathered("block", self.norm_at)
        if len(layers) == 1:
            call.add_layer(layers[0], _QKV_PREFIXES, heights)
        else:
            for layer, prefix in zip(layers, _QKV_PREFIXES, strict=True):
                call.add_layer(layer, (prefix,))
        return self.with_norm(call)

    def run_qkv(self, layers: list, heights: list[int]) -> tuple[Tensor, ...]:
        options = {"head_dim": _head_size(heights), "return_input": True}
        call = self.qkv(layers, heights)
        *heads, self.skip = call.run(self.serving.swap, self.x, **options)
        return tuple(each.transpose(1, 2).flatten(2) for each in heads)

    def last(self, form: _BranchForm) -> tuple[dict[str, Any], str | None]:
        """What stands for the last layer, or else why nothing does."""
        children = self.branch._modules
        names = [name for name in form.last if not _changes_nothing(children.get(name))]
        if not names or names[0] in form.first:
            return {}, None
        layer = self.layer(names[0])
        if self.after is not None or type(layer) is nn.Dropout:
            return {}, "a dropout comes before its residual"
        call, swap = _Gathered("projection"), self.serving.swap
        call.add_layer(layer, ("",))
        if reason := call.obstacle(swap, self.x):
            return {}, reason

        def project(mixed: Tensor) -> Tensor:
            shape = *mixed.shape[:-1], layer.out_features
            if shape != self.x.shape or call.obstacle(swap, mixed):
                return children[names[0]](mixed)
            self.has_added = True
            return call.run(swap, mixed, residual=self.skip)

        return {names[0]: project}, None


def _head_size(heights: Sequence[int]) -> int:
    """Any will do, since the heads are joined again. 0 if qkv cannot take these."""
    if len(heights) != 3 or heights[1] != heights[2] or not all(heights):
        return 0
    size = math.gcd(*heights, 64)
    return size if size > 1 else 0


class _Uncut:
    """For one layer that holds q, k and v. The source shows that it is only cut."""

    def __init__(self, half: _HalfBlock, layer: Any) -> None:
        self.half, self.layer = half, layer

    def cut(self, method: Callable, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        half = self.half
        whole = torch.empty(*half.x.shape[:2], self.layer.out_features, device="meta")
        parts = method(whole, *args, **kwargs)
        heights = [part.shape[2] for part in parts]
        if sum(heights) == whole.shape[2] and _head_size(heights):
            return half.run_qkv([self.layer], heights)
        return method(self.layer(half.norm(half.x)), *args, **kwargs)

    split = functools.partialmethod(cut, Tensor.split)
    chunk = functools.partialmethod(cut, Tensor.chunk)
