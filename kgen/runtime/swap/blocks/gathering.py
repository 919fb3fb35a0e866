"""From a block's children, as they are now, to the keywords of its ops"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from kgen.runtime.swap.blocks.reading import _FirstHalf, _NormAt, _SecondHalf
from kgen.runtime.swap.blocks.stored import _StoredLayer
from kgen.runtime.swap.calls import _autocast_dtype, _obstacle, _Swap
from kgen.runtime.swap.layers import (
    _is_lora,
    _own_forward,
    _watcher,
)
from kgen.runtime.swap.reads import _change, _without_layers
from kgen.runtime.swap.sites.lora import (
    _adapter_flaw,
    _adapters,
    _is_pefts_own,
    _lora_layers,
)
from kgen.runtime.swap.sites.stored import _is_plain_linear, _stored_site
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


def _holder(module: Any, name: str) -> dict:
    """The dict that holds this tensor. FSDP1 keeps it as a plain attribute."""
    if name in module._parameters:
        return module._parameters
    return module._buffers if name in module._buffers else module.__dict__


class _Gathered:
    """The keywords of an op's calls, and the first reason not to make them.

    It knows where each tensor is held, and each call reads it from there.
    """

    def __init__(self, kind: str, norm: _NormAt | None = None) -> None:
        """`norm` gives the options of every norm in the call."""
        self.kind = kind
        self.reason: str | None = None
        self.weights: dict[str, tuple[dict, str]] = {}
        self.adapters: dict[str, tuple[dict, str]] = {}
        # Tensors that hold several layers' rows: those layers' keywords, and heights.
        self.cuts: list[tuple[list[str], Any]] = []
        self.quantised: list[_StoredLayer] = []
        self.scalings: list[float] = []
        self.dropouts: list[float] = []
        self.options: dict[str, Any] = {}
        if norm is not None:
            eps, offset, centered, _ = norm.kind
            self.options = {"eps": eps, "norm_offset": offset, "centered": centered}

    def add_norm(self, name: str, owner: Any, norm: _NormAt | None) -> None:
        if norm is not None and (module := owner._modules.get(norm.name)) is not None:
            for key in ("weight", "bias") if norm.kind.has_bias else ("weight",):
                self.weights[f"{name}_{key}"] = _holder(module, key), key

    def add_layer(
        self, layer: Any, prefixes: tuple[str, ...], heights: Any = None
    ) -> None:
        """One layer may stand for several of the op's, whose `heights` divide it."""
        if _is_lora(layer) and _is_just_its_base(layer):
            layer = layer._modules["base_layer"]
        is_adapted = _is_lora(layer)
        reason = _adapted_flaw(layer) if is_adapted else _layer_flaw(layer)
        self.reason = self.reason or reason
        # A checkpoint's second run is fused as its first was, even if a hook has come.
        base = layer._modules.get("base_layer") if is_adapted else layer
        if not _is_plain_linear(base) or (is_adapted and len(_adapters(layer)) != 1):
            return

        def add(found: dict, keyword: str, linear: Any, key: str) -> None:
            if (holder := _holder(linear, key)).get(key) is not None:
                found[prefixes[0] + keyword] = holder, key
                if len(prefixes) > 1:
                    self.cuts.append(([each + keyword for each in prefixes], heights))

        scaling, dropout = 1.0, 0.0
        if is_adapted:
            name = _adapters(layer)[0]
            _, a, b = _lora_layers(layer, name)
            add(self.adapters, "lora_b", b, "weight")
            for prefix in prefixes:
                self.adapters[f"{prefix}lora_a"] = _holder(a, "weight"), "weight"
            dropping = layer._modules["lora_dropout"][name]
            dropout = getattr(dropping, "p", 0.0) if dropping.training else 0.0
            scaling = layer.scaling[name]
            self.options |= {"scaling": self.scalings, "dropout": self.dropouts}
        if site := _stored_site(base):
            self.add_quantised(_StoredLayer(site, base, prefixes, heights))
        else:
            add(self.weights, "weight", base, "weight")
        add(self.weights, "bias", base, "bias")
        self.scalings += [scaling] * len(prefixes)
        self.dropouts += [dropout] * len(prefixes)

    def add_quantised(self, layer: _StoredLayer) -> None:
        self.quantised.append(layer)
        if layer.site.weights != self.quantised[0].site.weights:
            self.reason = self.reason or "its layers are quantised in different ways"
        elif not layer.can_be_cut():
            self.reason = self.reason or "two of its layers share a scale"

    @property
    def kernel(self) -> str:
        kind = self.kind
        if self.quantised:
            kind = f"{kind}_{self.quantised[0].site.weights}"
        return f"{kind}_lora" if self.adapters else kind

    def obstacle(self, swap: _Swap, x: Any, *others: "_Gathered") -> str | None:
        """Why this call or one of the others cannot be made."""
        weights, adapters = [], []
        for call in self, *others:
            if call.reason:
                return call.reason
            if call.kernel not in swap.kernels:
                return f"swap.py has no module for {call.kernel}"
            weights += [holder[key] for holder, key in call.weights.values()]
            if call.adapters:
                adapters += [holder[key] for holder, key in call.adapters.values()]
        reason = _obstacle(swap.dtypes, x, *weights, adapters=adapters)
        for call in self, *others:
            for each in call.quantised:
                reason = reason or each.site.weight_obstacle(each.layer, x)
        return reason

    def tensors(self) -> dict[str, Any]:
        places = self.weights | self.adapters if self.adapters else self.weights
        named = {name: holder[key] for name, (holder, key) in places.items()}
        for names, heights in self.cuts:
            whole = named[names[0]]
            if names[0].endswith("weight"):  # Or the op would cast each part.
                whole = whole.to(_autocast_dtype(whole) or whole.dtype)
            parts = whole.split(heights) if heights else whole.chunk(len(names))
            named |= dict(zip(names, parts, strict=True))
        for each in self.quantised:
            named |= each.keywords()
        return named

    def run(self, swap: _Swap, x: Tensor, **more: Any) -> Any:
        kind = self.kernel
        kernel = swap.math.pick(swap, kind, x) if swap.math else swap.kernels[kind]
        return kernel(x, **self.tensors(), **self.options, **more)


def _layer_flaw(layer: Any) -> str | None:
    """Why a kernel cannot do this layer's work in its place."""
    if not _is_plain_linear(layer):
        return "a layer in it is no linear one"
    reason = _watcher(layer)
    return reason and f"a layer in it {reason}"


def _is_just_its_base(layer: Any) -> bool:
    """If its adapters are both merged and disabled, its call unmerges them."""
    is_off = layer.disable_adapters or layer.merged or not _adapters(layer)
    unmerges = layer.disable_adapters and layer.merged
    return is_off and not unmerges and _is_pefts_own(layer) and not _watcher(layer)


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


def _gather_first_half(block: Any, half: _FirstHalf) -> tuple[_Gathered, _Gathered]:
    qkv = _Gathered("block", half.norms[0])
    last = _Gathered("projection", half.norms[1])
    attention, prefixes = block._modules[half.attention], ("q_", "k_", "v_")
    layers = [attention._modules.get(name) for name in half.layers]
    if len(layers) == 1:
        qkv.add_layer(layers[0], prefixes, half.heights)
    else:
        for layer, prefix in zip(layers, prefixes, strict=True):
            qkv.add_layer(layer, (prefix,))
    qkv.add_norm("norm", block, half.norms[0])
    qkv.add_norm("q_norm", attention, half.head_norms[0])
    qkv.add_norm("k_norm", attention, half.head_norms[1])
    qkv.options |= {"head_dim": half.head_dim, "return_input": True}
    last.add_layer(attention._modules.get(half.projection), ("",))
    last.add_norm("post_norm", block, half.norms[1])
    return qkv, last


def _gather_mlp(mlp: Any, layers: _MlpLayers, norm: _NormAt | None = None) -> _Gathered:
    call, prefixes = _Gathered(layers.kind, norm), ("gate_", "up_")
    call.reason = _change(mlp, layers.reads)
    first = [mlp._modules.get(name) for name in layers.first.layers]
    if layers.first.halves:  # One layer holds both.
        call.add_layer(first[0], tuple(prefixes[i] for i in layers.first.halves))
    else:
        for layer, prefix in zip(first, prefixes, strict=False):
            call.add_layer(layer, (prefix,))
        if len(first) == 1:
            call.options["up_weight"] = None
            call.scalings.append(1.0)
            call.dropouts.append(0.0)
    call.add_layer(mlp._modules.get(layers.down), ("down_",))
    return call


def _gather_second_half(block: Any, half: _SecondHalf, layers: _MlpLayers) -> _Gathered:
    mlp = block._modules[half.mlp]
    call = _gather_mlp(mlp, layers, half.norms[0])
    if _own_forward(mlp) is not layers.forward:
        call.reason = "its MLP was replaced"
    elif reason := _watcher(mlp):
        call.reason = f"its MLP {reason}"
    call.add_norm("norm", block, half.norms[0])
    call.add_norm("post_norm", block, half.norms[1])
    return call
