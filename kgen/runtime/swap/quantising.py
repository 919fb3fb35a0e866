"""Quantising a model's layers, for `kgen adopt --weights`"""

import dis
import functools
import inspect
import itertools
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from kgen.runtime.swap.layers import (
    _has_weight,
    _instructions,
    _is_linear,
    _is_lora,
    _is_model,
    _is_swapped,
    _outside_adapters,
    _sizes,
    _watcher,
    _weight,
)
from kgen.runtime.swap.quantised_layer import _make_quantised, _quantised_layer

_READ_BY_ITS_PARENT = "its parent reads its weight"


class _Quantising(NamedTuple):
    """What swap.py and its caller ask for."""

    kind: str  # fp8, int8 or int4.
    groups: tuple[int, ...]  # How many values along K may share a scale.
    group_size: int | str | None = None  # The most that do, or "row".
    head: bool = False

    def options(self, k: int) -> dict[str, Any]:
        """from_linear's. A group must divide K."""
        if not self.groups:
            return {}
        if self.group_size == "row":
            return {"group_size": None}
        most = int(self.group_size or max(self.groups))
        fitting = [size for size in self.groups if size <= most and k % size == 0]
        return {"group_size": max(fitting, default=None)}


def _reached_functions(cls: type) -> list[Any]:
    """Its forward, and the methods and the file's functions that this names."""
    owners = [vars(x) for x in (*cls.__mro__, sys.modules.get(cls.__module__)) if x]
    functions, names = [], ["forward"]
    while names:
        name = names.pop()
        for member in (owner[name] for owner in owners if name in owner):
            function = inspect.unwrap(getattr(member, "fget", member))
            is_new = inspect.isfunction(function) and function not in functions
            if not is_new or _is_swapped(function):
                continue
            if function.__module__ != nn.Module.__module__:
                functions.append(function)
                steps = _instructions(function.__code__)
                names += [step.argval for step in steps if step.opcode in dis.hasname]
    return functions


@functools.lru_cache(256)
def _weights_read(cls: type) -> set[str | None]:
    """Each x of an `x.weight` in its code. None stands for one in a variable."""
    owners: set[str | None] = set()
    for function in _reached_functions(cls):
        steps = _instructions(function.__code__)
        pairs = itertools.pairwise(x for x in steps if x.opname != "EXTENDED_ARG")
        for before, step in pairs:
            if (step.opname, step.argval) != ("LOAD_ATTR", "weight"):
                continue
            if before.opname == "LOAD_ATTR":
                owners.add(before.argval)
            elif before.argval != "self":
                owners.add(None)
    return owners


def _reason_of_parents(model: nn.Module, name: str) -> str | None:
    path = name.split(".")
    parents: list[Any] = [
        model.get_submodule(".".join(path[:depth])) for depth in range(len(path))
    ]
    if {"modules_to_save", "original_module", "prompt_encoder"} & set(path):
        return "peft trains and saves it"
    if "experts" in path or hasattr(parents[-1], "experts"):
        return "it is an expert, or routes to one"
    if hasattr(parents[-1], "get_base_layer"):
        adapter = parents.pop()
        if not _is_lora(adapter) or adapter.lora_variant or adapter.merged:
            return "its adapter needs its weight"
        path.pop()
    while path[1:] and isinstance(parents[-1], nn.ModuleList | nn.ModuleDict):
        del path[-1], parents[-1]
    # Such a parent would be right all the same, but would widen the weight each time.
    reads = [_weights_read(parent.__class__) for parent in parents]
    if reads and (None in reads[-1] or any(path[-1] in owners for owners in reads)):
        return _READ_BY_ITS_PARENT
    return None


def _reason_of_layer(layer: Any, kind: str, dtypes: tuple) -> str | None:
    if reason := _watcher(layer):
        return f"it {reason}"
    if type(layer.weight) is not nn.Parameter:
        return f"its weight is a {type(layer.weight).__name__}"
    if layer.weight.dim() != 2 or _weight(layer).shape != _sizes(layer):
        return "its weight is sharded"
    if set(layer.state_dict()) - {"weight", "bias"}:
        return "it holds more than a weight and a bias"
    if layer.weight.dtype not in dtypes:
        cure = "Convert the model, or adopt it with that --dtype"
        return f"it is in {layer.weight.dtype}, which was not adopted. {cure}"
    if kind == "int4" and _sizes(layer)[1] % 8:
        return "its K is no multiple of 8"
    return None


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    """The output embeddings, and a task's own layer, such as a classifier."""
    for module in filter(_is_model, model.modules()):
        owner: Any = module
        if isinstance(head := owner.get_output_embeddings(), nn.Module):
            yield from head.modules()
        if owner.base_model is not owner:
            yield from filter(_is_linear, owner.children())


def _tied(model: nn.Module) -> Iterator[nn.Module]:
    """Under init_empty_weights, only transformers' table tells which weights are."""
    parameters = model.named_parameters(remove_duplicate=False)
    uses = Counter(id(parameter) for _, parameter in parameters)
    for module in model.modules():
        weight = module._parameters.get("weight")
        if weight is not None and uses[id(weight)] > 1:
            yield module
        for pair in getattr(module, "all_tied_weights_keys", {}).items():
            owners = {key.removesuffix(".weight") for key in pair}
            yield from (x for name, x in module.named_modules() if name in owners)


def _find_quantisable(
    model: nn.Module, wanted: _Quantising, dtypes: tuple
) -> Iterator[tuple[str, Any, str | None]]:
    """Each linear layer outside the adapters, and why it must stay wide, if it must."""
    layers = {name: x for name, x in _outside_adapters(model) if name and _is_linear(x)}
    trains = {
        name: _has_weight(x) and x.weight.requires_grad for name, x in layers.items()
    }
    tied, heads = set(_tied(model)), set(_heads(model))
    for name, layer in layers.items():
        reason: str | None
        if not _has_weight(layer):
            reason = "it has no plain weight"
        elif layer in tied:
            reason = "its weight is tied"
        elif trains[name] and not all(trains.values()):
            reason = "it trains, while others are frozen"
        elif layer in heads and not wanted.head:
            reason = "it is a head, and quantize_head is False"
        else:
            reason = _reason_of_parents(model, name)
        yield name, layer, reason or _reason_of_layer(layer, wanted.kind, dtypes)


def _quantise(layers: list[Any], wanted: _Quantising, generated: Any) -> None:
    """All or none. The results wait in the host's memory, since a GPU may be full."""
    results = []
    for layer in layers:
        options = wanted.options(_sizes(layer)[1])
        result = _quantised_layer(generated, _weight(layer), options)
        results.append(result if layer.weight.is_meta else result.cpu())
    for layer in layers:
        _make_quantised(layer, wanted.kind, results.pop(0))


def _follow_checkpoint(
    kind: str, generated: Any, parent: nn.Module, state: dict, prefix: str, *_: Any
) -> None:
    """A layer that was left wide here may be quantised in the state dict that loads."""
    for name, layer in parent.named_children():
        is_wide = _is_linear(layer) and "weight" in layer._parameters
        if is_wide and f"{prefix}{name}.weight_scale" in state:
            n, k = _sizes(layer)
            _make_quantised(layer, kind, generated(k, n, device=_weight(layer).device))


def _accept_quantised_state(model: nn.Module, kind: str, generated: Any) -> None:
    hook = functools.partial(_follow_checkpoint, kind, generated)
    for _, parent in _outside_adapters(model):
        has_hook = parent.__dict__.get("_follows_checkpoint")
        if any(map(_is_linear, parent.children())) and not has_hook:
            parent.register_load_state_dict_pre_hook(hook)
            parent._follows_checkpoint = True
