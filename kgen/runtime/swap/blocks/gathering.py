"""From a block's children, as they are now, to the keywords of its ops"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from kgen.runtime.swap.blocks.reading import _FirstHalf, _NormAt
from kgen.runtime.swap.calls import _ADAPTED, _obstacle, _Swap
from kgen.runtime.swap.layers import (
    _has_weight,
    _is_linear,
    _is_lora,
    _own_forward,
    _watcher,
)
from kgen.runtime.swap.reads import _change
from kgen.runtime.swap.sites.lora import (
    _adapter_flaw,
    _adapters,
    _held,
    _is_pefts_own,
    _lora_layers,
)
from kgen.runtime.swap.tracing import _chain, _Dropout, _Fusion


class _MlpLayers(NamedTuple):
    kind: str
    first: _Fusion
    down: str
    forward: Callable
    reads: Any


def _mlp_layers(mlp: Any, training: bool) -> _MlpLayers | None:
    """None if it is anything else than an activation between layers, as experts are."""
    chain = None
    with contextlib.suppress(Exception):  # A stand-in can make it raise anything.
        chain = _chain(mlp, training, takes_adapters=True)
    if chain is None:
        return None
    steps = [x for x in chain.steps if not (isinstance(x, _Dropout) and not all(x))]
    if [type(step) for step in steps] != [_Fusion, str]:
        return None
    kind = f"mlp_{steps[0].kind.partition('_')[2]}"
    return _MlpLayers(kind, steps[0], steps[1], _own_forward(mlp), chain.reads)


class _Gathered:
    """The keywords of one call of an op, and the first reason not to make it."""

    def __init__(self) -> None:
        self.named: dict[str, Any] = {}
        self.scalings: list[float] = []
        self.dropouts: list[float] = []
        self.has_adapters = False
        self.reason: str | None = None

    def add_norm(self, name: str, owner: Any, norm: _NormAt | None) -> None:
        if norm is not None:
            module = owner._modules[norm.name]
            self.named[f"{name}_weight"] = _held(module, "weight")
            if norm.kind.has_bias:
                self.named[f"{name}_bias"] = _held(module, "bias")

    def add_layer(
        self, layer: Any, prefixes: tuple[str, ...], heights: Any = None
    ) -> None:
        """One layer may stand for several of the op's, whose `heights` divide it."""
        if reason := _layer_flaw(layer):
            self.reason = self.reason or reason
            return
        tensors, lora_a, scaling, dropout = {}, None, 1.0, 0.0
        if _is_lora(layer):
            name = _adapters(layer)[0]
            base, a, b = _lora_layers(layer, name)
            lora_a, tensors["lora_b"] = _held(a, "weight"), _held(b, "weight")
            dropping = layer._modules["lora_dropout"][name]
            dropout = getattr(dropping, "p", 0.0) if dropping.training else 0.0
            layer, scaling, self.has_adapters = base, layer.scaling[name], True
        tensors |= {"weight": _held(layer, "weight"), "bias": _held(layer, "bias")}
        for name, x in tensors.items():
            if x is not None:
                parts = [x] if len(prefixes) == 1 else _cut(x, heights)
                self.named |= {
                    p + name: y for p, y in zip(prefixes, parts, strict=True)
                }
        for prefix in prefixes if lora_a is not None else ():
            self.named[f"{prefix}lora_a"] = lora_a
        self.scalings += [scaling] * len(prefixes)
        self.dropouts += [dropout] * len(prefixes)

    def obstacle(self, swap: _Swap, kind: str, x: Any) -> str | None:
        if self.reason:
            return self.reason
        if self.kernel_name(kind) not in swap.kernels:
            return (
                _ADAPTED if self.has_adapters else f"swap.py has no module for {kind}"
            )
        return _obstacle(swap.dtypes, x, *self.named.values())

    def kernel_name(self, kind: str) -> str:
        return f"{kind}_lora" if self.has_adapters else kind

    def run(self, swap: _Swap, kind: str, x: Tensor, norm: Any, **more: Any) -> Any:
        """`norm` gives the options of every norm in the call."""
        if self.has_adapters:
            more |= {"scaling": self.scalings, "dropout": self.dropouts}
        if norm is not None:
            eps, offset, centered, _ = norm.kind
            more |= {"eps": eps, "norm_offset": offset, "centered": centered}
        return swap.kernels[self.kernel_name(kind)](x, **self.named, **more)


def _cut(x: Tensor, heights: Any) -> Any:
    """Into equal parts, if there are no heights. A sharded tensor is refused later."""
    if type(x) not in (Tensor, nn.Parameter):
        return [x] * (len(heights) if heights else 2)
    return x.split(heights) if heights else x.chunk(2)


def _layer_flaw(layer: Any) -> str | None:
    """Why a kernel cannot do this layer's work in its place."""
    if reason := _watcher(layer):
        return f"a layer in it {reason}"
    if not _is_lora(layer):
        return None if _is_plain_linear(layer) else "a layer in it is no linear one"
    if not (_is_pefts_own(layer) and _is_plain_linear(layer._modules["base_layer"])):
        return "its adapter is not on a plain linear layer"
    names = _adapters(layer)
    if reason := _adapter_flaw(layer, names):
        return reason
    dropout = layer._modules["lora_dropout"][names[0]]
    is_plain = type(dropout) is nn.Identity or (
        type(dropout) is nn.Dropout and dropout.p < 1
    )
    return (
        None
        if is_plain and not _watcher(dropout)
        else "its adapter's dropout is unusual"
    )


def _is_plain_linear(layer: Any) -> bool:
    return isinstance(layer, nn.Linear) and _is_linear(layer) and _has_weight(layer)


def _gather_first_half(
    block: Any, half: _FirstHalf, qkv: _Gathered, last: _Gathered
) -> None:
    attention, prefixes = block._modules[half.attention], ("q_", "k_", "v_")
    layers = [attention._modules[name] for name in half.layers]
    if len(layers) == 1:
        qkv.add_layer(layers[0], prefixes, half.heights)
    else:
        for layer, prefix in zip(layers, prefixes, strict=True):
            qkv.add_layer(layer, (prefix,))
    qkv.add_norm("norm", block, half.norms[0])
    qkv.add_norm("q_norm", attention, half.head_norms[0])
    qkv.add_norm("k_norm", attention, half.head_norms[1])
    last.add_layer(attention._modules[half.projection], ("",))
    last.add_norm("post_norm", block, half.norms[1])


def _gather_mlp(mlp: Any, layers: _MlpLayers) -> _Gathered:
    call = _Gathered()
    if _own_forward(mlp) is not layers.forward:
        call.reason = "its MLP was replaced"
    elif reason := _watcher(mlp):
        call.reason = f"its MLP {reason}"
    else:
        call.reason = _change(mlp, layers.reads)
    if call.reason:
        return call

    first, prefixes = [mlp._modules[x] for x in layers.first.layers], ("gate_", "up_")
    if layers.first.halves:  # One layer holds both.
        call.add_layer(first[0], tuple(prefixes[i] for i in layers.first.halves))
    else:
        for layer, prefix in zip(first, prefixes, strict=False):
            call.add_layer(layer, (prefix,))
    if "up_weight" not in call.named:
        call.named["up_weight"] = None
        call.scalings.append(1.0)
        call.dropouts.append(0.0)
    call.add_layer(mlp._modules[layers.down], ("down_",))
    return call
