"""The site of a LoRA layer"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from kgen.runtime.swap.calls import _obstacle, _Swap
from kgen.runtime.swap.layers import (
    _PEFT_4BIT_LAYERS,
    _PEFT_LAYERS,
    _has_weight,
    _is_defined_in,
    _is_linear,
    _is_lora,
    _loaded,
    _own_forward,
    _Unfit,
    _watcher,
    _weight,
)
from kgen.runtime.swap.sites.site import _rows_at, _Site
from kgen.runtime.swap.sites.stored import _stored_site


def _adapters(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer._modules["lora_A"]]


def _lora_layers(layer: Any, name: str) -> tuple:
    children = layer._modules  # An attribute would take several times as long.
    return children["base_layer"], children["lora_A"][name], children["lora_B"][name]


def _held(linear: nn.Module, name: str) -> Any:
    """Its weight or bias, sooner than by the attribute. FSDP1 leaves only that."""
    parameters = linear._parameters
    return parameters[name] if name in parameters else getattr(linear, name)


def _is_pefts_own(layer: Any) -> bool:
    forward = _own_forward(layer)
    for module, name in (_PEFT_LAYERS, "Linear"), (_PEFT_4BIT_LAYERS, "Linear4bit"):
        if forward is getattr(_loaded(module, name), "forward", None):
            return _is_defined_in(forward, module)
    return False


def _adapter_flaw(layer: Any, names: list[str]) -> str | None:
    """Why these active adapters are not one plain one, with nobody watching."""
    if layer.disable_adapters or layer.merged:
        return "its adapter is merged or disabled"
    if len(names) != 1:
        return f"it has {len(names)} active adapters"
    if names[0] in layer.lora_variant:
        return "its adapter is a variant of LoRA, such as DoRA"
    base, a, b = _lora_layers(layer, names[0])
    is_plain = type(a) is type(b) is nn.Linear and a.bias is b.bias is None
    if not is_plain or isinstance(layer.scaling[names[0]], Tensor):
        return "its adapter is more than two matrices"
    if reason := _watcher(base) or _watcher(a) or _watcher(b):
        return f"a layer in it {reason}"
    return None


@dataclass(frozen=True)
class _Lora(_Site):
    """peft's layer, with one plain adapter."""

    base_forward: Callable

    @classmethod
    def find(cls, module: Any, itemsize: int) -> _Site | None:
        if not _is_lora(module):
            return None
        base, forward = module.base_layer, _own_forward(module)
        stored = _stored_site(base)
        if not (stored or (_is_linear(base) and _has_weight(base))):
            raise _Unfit("its adapter is not on a plain linear layer")
        if not _is_pefts_own(module):
            raise _Unfit("peft's forward was replaced")
        if module.lora_variant and set(module.lora_A) <= set(module.lora_variant):
            raise _Unfit("its adapter is a variant of LoRA, such as DoRA")
        kind = f"lora_{stored.weights}" if stored else "lora"
        return cls(kind, forward, _own_forward(base))

    @classmethod
    def rows_needed(cls, module: Any, width: int) -> int:
        return _rows_at(width, 7168)

    def obstacle(self, swap: _Swap, module: Any, *inputs: Any) -> str | None:
        names = _adapters(module)
        if reason := _adapter_flaw(module, names):
            return reason
        base, a, b = _lora_layers(module, names[0])
        if _own_forward(base) is not self.base_forward:
            return "its base layer was replaced"
        x, stored = inputs[0], _stored_site(base)
        if self.kind != (f"lora_{stored.weights}" if stored else "lora"):
            return "its base layer was replaced"
        adapter = _held(a, "weight"), _held(b, "weight")
        wide = None if stored else base.weight
        reason = _obstacle(swap.dtypes, x, wide, base.bias, *adapter)
        return reason or (stored.weight_obstacle(base, x) if stored else None)

    def fused(self, swap: _Swap, module: Any, *inputs: Any) -> Tensor:
        x, name = inputs[0], _adapters(module)[0]
        base, a, b = _lora_layers(module, name)
        dropout, dropped = module._modules["lora_dropout"][name], None
        is_off = type(dropout) is nn.Dropout and not (dropout.training and dropout.p)
        if _watcher(dropout) or not (is_off or type(dropout) is nn.Identity):
            # In the adapter's dtype, which gives peft's very mask.
            dropped = dropout(module._cast_input_dtype(x, a.weight.dtype))
        site = _stored_site(base)
        given = site.stored(base) if site else {"weight": _weight(base)}
        given |= {"lora_a": _held(a, "weight"), "lora_b": _held(b, "weight")}
        given |= {"scaling": module.scaling[name], "lora_input": dropped}
        y = swap.kernels[self.kind](x, bias=base.bias, **given)
        return site.result(y, x) if site else y
