"""From a block's children, as they are now, to the keywords of its ops"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from kgen.runtime.swap.blocks.reading import _FirstHalf, _NormAt
from kgen.runtime.swap.calls import _obstacle, _Swap
from kgen.runtime.swap.layers import (
    _has_weight,
    _is_linear,
    _is_lora,
    _own_forward,
    _watcher,
)
from kgen.runtime.swap.reads import _change, _without_layers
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
    reads = _without_layers(chain.reads, (*steps[0].layers, steps[1]))
    return _MlpLayers(kind, steps[0], steps[1], _own_forward(mlp), reads)


class _Gathered:
    """The keywords of one call of an op, and the first reason not to make it."""

    def __init__(self) -> None:
        self.named: dict[str, Any] = {}
        self.scalings: list[float] = []
        self.dropouts: list[float] = []
        self.adapters: dict[str, Tensor] = {}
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
        is_adapted = type(layer) is not nn.Linear and _is_lora(layer)
        if reason := _adapted_flaw(layer) if is_adapted else _layer_flaw(layer):
            self.reason = self.reason or reason
            return
        scaling, dropout = 1.0, 0.0
        if is_adapted:
            name = _adapters(layer)[0]
            base, a, b = _lora_layers(layer, name)
            _share_out(self.adapters, prefixes, "lora_b", _held(b, "weight"), heights)
            for prefix in prefixes:
                self.adapters[f"{prefix}lora_a"] = _held(a, "weight")
            dropping = layer._modules["lora_dropout"][name]
            dropout = getattr(dropping, "p", 0.0) if dropping.training else 0.0
            layer, scaling = base, layer.scaling[name]
        _share_out(self.named, prefixes, "weight", _held(layer, "weight"), heights)
        _share_out(self.named, prefixes, "bias", _held(layer, "bias"), heights)
        self.scalings += [scaling] * len(prefixes)
        self.dropouts += [dropout] * len(prefixes)

    def obstacle(self, swap: _Swap, kind: str, x: Any) -> str | None:
        if self.reason:
            return self.reason
        if self.kernel_name(kind) not in swap.kernels:
            return f"swap.py has no module for {self.kernel_name(kind)}"
        adapters = [*self.adapters.values()]
        return _obstacle(swap.dtypes, x, *self.named.values(), adapters=adapters)

    def kernel_name(self, kind: str) -> str:
        return f"{kind}_lora" if self.adapters else kind

    def run(self, swap: _Swap, kind: str, x: Tensor, norm: Any, **more: Any) -> Any:
        """`norm` gives the options of every norm in the call."""
        if self.adapters:
            more |= {
                "scaling": self.scalings,
                "dropout": self.dropouts,
                **self.adapters,
            }
        if norm is not None:
            eps, offset, centered, _ = norm.kind
            more |= {"eps": eps, "norm_offset": offset, "centered": centered}
        return swap.kernels[self.kernel_name(kind)](x, **self.named, **more)


def _share_out(
    named: dict, prefixes: tuple[str, ...], name: str, x: Any, heights: Any
) -> None:
    """Gives each prefix its rows of x. Without heights, they are equally many."""
    if x is None:
        return
    if len(prefixes) == 1 or type(x) not in (Tensor, nn.Parameter):  # That is refused.
        named[prefixes[0] + name] = x
        return
    parts = x.split(heights) if heights else x.chunk(len(prefixes))
    for prefix, part in zip(prefixes, parts, strict=False):
        named[prefix + name] = part


def _layer_flaw(layer: Any) -> str | None:
    """Why a kernel cannot do this layer's work in its place."""
    if reason := _watcher(layer):
        return f"a layer in it {reason}"
    return None if _is_plain_linear(layer) else "a layer in it is no linear one"


def _adapted_flaw(layer: Any) -> str | None:
    if reason := _watcher(layer):
        return f"a layer in it {reason}"
    if not (_is_pefts_own(layer) and _is_plain_linear(layer._modules["base_layer"])):
        return "its adapter is not on a plain linear layer"
    names = _adapters(layer)
    if reason := _adapter_flaw(layer, names):
        return reason
    dropout = layer._modules["lora_dropout"][names[0]]
    drops = type(dropout) is nn.Dropout and dropout.p < 1
    if not (drops or type(dropout) is nn.Identity) or _watcher(dropout):
        return "its adapter's dropout is unusual"
    return None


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


def _mlp_flaw(mlp: Any, layers: _MlpLayers) -> str | None:
    """Why a block cannot leave out the call of its MLP."""
    if _own_forward(mlp) is not layers.forward:
        return "its MLP was replaced"
    reason = _watcher(mlp)
    return reason and f"its MLP {reason}"


def _gather_mlp(mlp: Any, layers: _MlpLayers) -> _Gathered:
    call = _Gathered()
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
