"""Half a block: x + branch(norm(x))

An MLP is one call of `mlp`. An attention's own forward runs on a view of it, in which
its first layers are one call with the norm, and its last layer adds the residual.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from kgen.runtime.swap.blocks.gathering import _Gathered, _MlpLayers
from kgen.runtime.swap.blocks.watch import _keep_gathered, _recall_gathered
from kgen.runtime.swap.calls import (
    _FEW_ROWS,
    _MIXED_DTYPES,
    _autocast_dtype,
    _has_few_rows,
)
from kgen.runtime.swap.edits.branches import _branch_form, _BranchForm
from kgen.runtime.swap.edits.casting import _has_casting_layers, _with_plain_layers
from kgen.runtime.swap.edits.functions import _probe_norm, _probed
from kgen.runtime.swap.edits.halves import (
    _AttentionCalls,
    _changes_nothing,
    _FirstNorm,
    _gather_attention_half,
    _gather_mlp_half,
    _InPlaceOf,
)
from kgen.runtime.swap.edits.serving import _Serving
from kgen.runtime.swap.install import _owner_of
from kgen.runtime.swap.layers import _own_forward, _watcher
from kgen.runtime.swap.sites.site import _NEW_FORWARD, _OTHER_ARGUMENTS, _rows_at
from kgen.runtime.swap.sites.whole_mlp import _WholeMlp
from kgen.runtime.swap.view import _View

_OTHER_BRANCH = "it is in no plain MLP without dropout, and in no usual attention"
_CASTING_MLPS: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()  # Their sites.


def _rows_for_a_half(width: int, is_centered: bool) -> int:
    """With LayerNorm a block is few of torch's ops, which the host runs faster."""
    return _rows_at(width, 3072) if is_centered else 0


def _inside_wrappers(branch: Any) -> Any:
    """Such as the nn.Sequential that an MLP's forward only calls."""
    form = _branch_form(_own_forward(branch))
    if not (form and form.is_wrapper) or _watcher(branch):
        return branch
    inner = branch._modules.get(form.first[0])
    return branch if inner is None else _inside_wrappers(inner)


def _mlp_site(module: Any, x: Tensor) -> _WholeMlp | None:
    if owner := _owner_of(module):
        return owner.site if isinstance(owner.site, _WholeMlp) else None
    if not _has_casting_layers(module):
        return None
    if module not in _CASTING_MLPS:
        plain = _with_plain_layers(module, x.dtype)
        _CASTING_MLPS[module] = _WholeMlp.find(plain, x.itemsize)
    return _CASTING_MLPS[module]


class _HalfBlock:
    """One call."""

    def __init__(
        self, serving: _Serving, norm: Callable, branch: Any, after: Any, x: Tensor
    ) -> None:
        self.serving, self.swap, self.branch = serving, serving.swap, branch
        self.x = self.skip = x  # The first call gives the residual a tensor of its own.
        self.after = None if _changes_nothing(after) else after
        self.norm = _FirstNorm(norm, _probed(norm, _probe_norm, x.shape[-1]), x)
        self.has_added = False

    def __call__(self, unfused: Callable, args: tuple, kwargs: dict) -> Tensor:
        """`unfused` is the branch, or its forward if the program calls that itself."""
        inner = self.branch if args or kwargs else _inside_wrappers(self.branch)
        if site := _mlp_site(inner, self.x):
            result = self.as_mlp(inner, site, bool(args or kwargs))
        else:
            result = self.as_attention(args, kwargs)
        if result is None:
            result = unfused(self.norm.function(self.x), *args, **kwargs)
        if self.has_added:
            return result
        return self.skip + (result if self.after is None else self.after(result))

    def flaw(self, module: Any) -> str | None:
        is_centered = self.norm.known is not None and self.norm.known.kind.centered
        limit = _rows_for_a_half(max(self.x.shape[-1], 1), is_centered)
        if _has_few_rows(self.x, self.serving.limit(limit)):
            return _FEW_ROWS
        cast = _autocast_dtype(self.x)
        if cast and self.x.dtype not in (cast, torch.float32):
            return _MIXED_DTYPES
        reason = _watcher(module)
        return reason and f"its branch {reason}"

    def key(self, module: Any, shape: _MlpLayers | _BranchForm) -> tuple:
        """What the gathered calls depend on, beside the branch's children."""
        x, norm = self.x, self.norm
        of_input = x.dim(), x.shape[-1], x.dtype, x.device
        of_branch = shape, module.training, self.after is None
        return *of_input, *of_branch, id(norm.function), norm.known

    def parts(self, children: Iterable[Any]) -> list[nn.Module]:
        modules = [
            x for x in (*children, self.norm.function) if isinstance(x, nn.Module)
        ]
        return [part for module in modules for part in module.modules()]

    def mlp_call(self, mlp: Any, layers: _MlpLayers) -> _Gathered:
        key = self.key(mlp, layers)
        if call := _recall_gathered(self.swap, mlp, key):
            return call
        plain = _with_plain_layers(mlp, self.x.dtype)
        call = _gather_mlp_half(plain, layers, self.norm)
        if plain is mlp and not call.reason:  # Or it holds this call's own casts.
            parts, reads = self.parts(mlp.children()), [(mlp, layers.reads)]
            _keep_gathered(self.swap, mlp, key, call, parts, reads)
        return call

    def as_mlp(self, mlp: Any, site: _WholeMlp, has_more: bool) -> Tensor | None:
        layers, call = site.layers[int(mlp.training)], None
        reason = _OTHER_ARGUMENTS if has_more else self.flaw(mlp)
        if _own_forward(mlp) is not site.forward:
            reason = _NEW_FORWARD
        if not reason:
            call = self.mlp_call(mlp, layers)
            reason = call.obstacle(self.swap, self.x)
        if self.serving.decide(self.branch, layers.kind, reason):
            return None
        call = call or self.mlp_call(mlp, layers)  # In a checkpoint's second run.
        self.has_added = self.after is None
        return call.run(self.swap, self.x, residual=self.x if self.has_added else None)

    def attention_calls(self, form: _BranchForm) -> _AttentionCalls:
        branch, key = self.branch, self.key(self.branch, form)
        if calls := _recall_gathered(self.swap, branch, key):
            return calls
        plain = _with_plain_layers(branch, self.x.dtype)
        calls = _gather_attention_half(plain, form, self.norm, self.after is not None)
        has_flaw = any(x and x.call.reason for x in (calls.first, calls.last))
        if plain is branch and not has_flaw:
            parts = self.parts(map(branch._modules.get, form.first + form.last))
            _keep_gathered(self.swap, branch, key, calls, parts, reads=())
        return calls

    def as_attention(self, args: tuple, kwargs: dict) -> Tensor | None:
        forward = _own_forward(self.branch)
        form = None if _owner_of(self.branch) else _branch_form(forward)
        reason = self.flaw(self.branch) if form else _OTHER_BRANCH
        first: dict[str, Any] = {}
        last: dict[str, Any] = {}
        if form and not reason:
            calls = self.attention_calls(form)
            early = calls.first and calls.first.call.obstacle(self.swap, self.x)
            late = calls.last and calls.last.call.obstacle(self.swap, self.x)
            if calls.first and not early:
                first = self.first_layers(calls.first)
            if calls.last and not late:
                last = self.last_layer(calls.last)
            if not (first or last):
                reason = early or late or calls.reason or _OTHER_BRANCH
        if self.serving.decide(self.branch, "attention", reason):
            return None
        x = self.x if first else self.norm.function(self.x)  # Or they apply the norm.
        return forward(_View(self.branch, first | last), x, *args, **kwargs)

    def first_layers(self, first: _InPlaceOf) -> dict[str, Callable]:
        """What stands for each. The first that is called makes all their results."""
        results: dict[str, Tensor] = {}

        def layer(name: str, _: Tensor) -> Tensor:
            if name not in results:
                *found, self.skip = first.call.run(self.swap, self.x)
                if len(found) == 3:
                    found = [heads.transpose(1, 2).flatten(2) for heads in found]
                results.update(zip(first.names, found, strict=True))
            return results.pop(name)

        return {name: functools.partial(layer, name) for name in first.names}

    def last_layer(self, last: _InPlaceOf) -> dict[str, Callable]:
        (name,), call = last.names, last.call

        def project(mixed: Tensor) -> Tensor:
            layer = self.branch._modules[name]
            shape = *mixed.shape[:-1], layer.out_features
            if shape != self.x.shape or call.obstacle(self.swap, mixed):
                return layer(mixed)
            self.has_added = True
            return call.run(self.swap, mixed, residual=self.skip)

        return {name: project}
