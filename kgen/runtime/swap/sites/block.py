"""The site of a decoder block

Each half is one call of a kernel's op, but for the attention between `qkv` and its
projection. Where a half steps aside, the block's children run, and may be sites too.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.runtime.swap.blocks.gathering import (
    _gather_first_half,
    _gather_second_half,
    _Gathered,
    _mlp_layers,
    _MlpLayers,
)
from kgen.runtime.swap.blocks.reading import _fit_for_rope, _Halves, _halves
from kgen.runtime.swap.blocks.rows import _LIVE_ROWS, _LiveRows
from kgen.runtime.swap.blocks.slots import _OTHER_KEYWORDS
from kgen.runtime.swap.blocks.trace import (
    _INTERFACES,
    _is_attention,
    _parameters_of,
    _plain_forward,
)
from kgen.runtime.swap.blocks.watch import _keep_gathered, _recall_gathered
from kgen.runtime.swap.calls import _FEW_ROWS, _has_few_rows, _Swap
from kgen.runtime.swap.install import _owner_of
from kgen.runtime.swap.layers import _own_forward, _Unfit, _variable
from kgen.runtime.swap.reads import _change, _probing
from kgen.runtime.swap.sites.site import _NEW_FORWARD, _OTHER_ARGUMENTS, _Owner, _Site


class _Calls(NamedTuple):
    qkv: _Gathered
    projection: _Gathered
    mlp: _Gathered | None


@dataclass(frozen=True)
class _Block(_Site):
    """transformers' usual decoder block. Its pairs are for evaluation and training."""

    halves: tuple[_Halves, ...]
    mlps: tuple[_MlpLayers | None, ...]
    attention_forward: Callable  # Without its wrappers.
    defaults: tuple[tuple[str, Any], ...]  # Of the block's parameters.
    unusual: frozenset[str]  # Other keywords that the block would not just pass on.

    @classmethod
    def is_served(cls, kernels: Any) -> bool:
        return "block" in kernels

    @classmethod
    def find(cls, module: Any, itemsize: int) -> _Site | None:
        attentions = [child for child in module.children() if _is_attention(child)]
        if len(attentions) != 1:
            return None
        if "position_embeddings" not in inspect.signature(module.forward).parameters:
            return None
        own, renamed = _plain_forward(module)
        inner, also_renamed = _plain_forward(attentions[0])
        with _probing():
            halves = [_halves(module, attentions[0], mode) for mode in (False, True)]
            mlp = module._modules[halves[0].second.mlp]
            mlps = [_mlp_layers(mlp, mode) for mode in (False, True)]
        if reason := _change(module, halves[int(module.training)].reads):
            raise _Unfit(reason)
        defaults = _parameters_of(own)
        unusual = {*renamed, *also_renamed, *_parameters_of(inner)} - defaults.keys()
        found = tuple(halves), tuple(mlps), inner, tuple(defaults.items())
        return cls("block", _own_forward(module), *found, frozenset(unusual))

    def rows_needed(self, module: Any, width: int) -> int:
        return 0

    def call(
        self, owner: _Owner, module: Any, forward: Callable, args: tuple, kwargs: dict
    ) -> Any:
        live = kwargs.pop(_LIVE_ROWS, None)
        if live is None:
            return self.run(owner, module, forward, args, kwargs, None)
        (x,) = live.packed(args[0]) if module is live.first else args[:1]
        x = self.run(owner, module, forward, (x, *args[1:]), kwargs, live)
        return live.padded(x)[0] if module is live.last else x

    def run(
        self, owner: _Owner, module: Any, forward: Callable, args: tuple, kwargs: dict,
        live: _LiveRows | None,
    ) -> Any:  # fmt: skip
        values, calls = self.bind(args, kwargs), self.calls(owner.swap, module)
        x = values and values[self.defaults[0][0]]
        reason = self.flaw(module, values, live) if values else _OTHER_ARGUMENTS
        reason = reason or calls.qkv.obstacle(owner.swap, x, calls.projection)
        reason = owner.decide(module, reason)
        owner.count(reason)
        if values and not reason:
            x = self.first_half(owner.swap, module, values, calls, live)
            return self.second_half(owner, module, x, calls.mlp)
        if live is None:
            return forward(module, *args, **kwargs)
        return live.packed(forward(module, *live.padded(args[0]), *args[1:], **kwargs))[
            0
        ]

    def calls(self, swap: _Swap, module: Any) -> _Calls:
        """As the block's children are now."""
        if torch.compiler.is_dynamo_compiling():
            return self.gather(module)
        if calls := _recall_gathered(swap, module, module.training):
            return calls
        calls = self.gather(module)
        if not any(call and call.reason for call in calls):
            _keep_gathered(swap, module, module.training, calls, *self.watched(module))
        return calls

    def gather(self, module: Any) -> _Calls:
        mode = int(module.training)
        halves, layers = self.halves[mode], self.mlps[mode]
        qkv, projection = _gather_first_half(module, halves.first)
        qkv.reason = _change(module, halves.reads) or qkv.reason
        mlp = layers and _gather_second_half(module, halves.second, layers)
        return _Calls(qkv, projection, mlp)

    def watched(self, module: Any) -> tuple[list, list]:
        """The parts and the reads that its calls depend on."""
        mode = int(module.training)
        halves, layers = self.halves[mode], self.mlps[mode]
        mlp, reads = module._modules[halves.second.mlp], [(module, halves.reads)]
        children = [x for x in module.children() if layers or x is not mlp]
        parts = [part for child in children for part in child.modules()]
        reads += [(mlp, layers.reads)] if layers else []
        return parts, reads

    def bind(self, args: tuple, kwargs: dict) -> dict[str, Any] | None:
        """The value of each parameter, and the other keywords in an entry of theirs."""
        values = dict(self.defaults)
        others: dict[str, Any] = {}
        given = dict(zip(values, args, strict=False))
        for name, value in kwargs.items():
            if name in given or name in self.unusual:
                return None
            (values if name in values else others)[name] = value
        values |= given
        is_whole = all(x is not inspect.Parameter.empty for x in values.values())
        if not is_whole or len(given) < len(args):
            return None
        return values | {_OTHER_KEYWORDS: others}

    def flaw(self, module: Any, values: dict[str, Any], live: Any) -> str | None:
        halves, x = self.halves[int(module.training)], values[self.defaults[0][0]]
        if _has_few_rows(x, self.min_rows):
            return _FEW_ROWS
        if _own_forward(module) is not self.forward:
            return _NEW_FORWARD
        if not (isinstance(x, Tensor) and x.dim() == 3):
            return "its input is not (B, S, H)"
        tables, width = values["position_embeddings"], halves.first.rotated
        if not (isinstance(tables, tuple) and len(tables) == 2):
            return "its tables for RoPE are unusual"
        tokens = live.shape if live else x.shape[:2]
        if width and not _fit_for_rope(tables, (*tokens, width), x.device):
            return "its tables for RoPE are unusual"
        return None

    def first_half(
        self, swap: _Swap, module: Any, values: dict, calls: _Calls, live: Any
    ) -> Tensor:
        half, x = self.halves[int(module.training)].first, values[self.defaults[0][0]]
        attention = module._modules[half.attention]
        values["cos"], values["sin"] = values["position_embeddings"]
        tables = {"cos": values["cos"], "sin": values["sin"]} if half.rotated else {}
        if live:
            tables = {name: live.table(table) for name, table in tables.items()}
        q, k, v, x = calls.qkv.run(swap, x, **tables)
        if live:  # Attention sees the tokens in their places.
            q, k, v = live.padded_heads(q, k, v)
        if half.cache and values[half.cache] is not None:
            # Read only here, so that compiled blocks can share a graph in training.
            values["layer_idx"] = attention.layer_idx
            args, kwargs = half.update.filled(values)
            k, v = values[half.cache].update(k, v, *args, **kwargs)
        table = _variable(self.attention_forward, _INTERFACES)
        implementation = attention.config._attn_implementation
        attend = table.get_interface(implementation, half.eager_attention)
        args, kwargs = half.attend.filled(values)
        mixed = attend(attention, q, k, v, *args, **kwargs)[0].flatten(2)
        if live:
            (mixed,) = live.packed(mixed)
        return calls.projection.run(swap, mixed, residual=x)

    def second_half(
        self, owner: _Owner, module: Any, x: Tensor, call: _Gathered | None
    ) -> Tensor:
        half = self.halves[int(module.training)].second
        mlp, (norm, last_norm) = module._modules[half.mlp], half.norms
        if call is not None:
            reason = owner.decide(module, call.obstacle(owner.swap, x))
            if not (reason and _owner_of(mlp)):  # Or the MLP's own site counts it.
                owner.count(reason, call.kind)
            if not reason:
                return call.run(owner.swap, x, residual=x)
        result = mlp(module._modules[norm.name](x))
        return x + (module._modules[last_norm.name](result) if last_norm else result)
