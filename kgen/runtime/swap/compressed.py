"""Keeping a model of compressed-tensors compressed

transformers loads it with a hook that widens every layer in the model's first call.
If `swap` serves them all, it holds that hook back for as long as it does.
"""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from kgen.runtime.swap.formats import _COMPRESSED_TENSORS
from kgen.runtime.swap.quantising import _READ_BY_ITS_PARENT, _reason_of_parents
from kgen.runtime.swap.sites.stored import _stored_site


def _why_all_are_widened(model: nn.Module, served: Collection[str]) -> str | None:
    """The hook widens all of a model's layers, or none."""
    for name, module in model.named_modules():
        if not _COMPRESSED_TENSORS.is_compressed(module):
            continue
        if name not in served:
            return f"compressed-tensors will widen it, since {name} is not served"
        if _reason_of_parents(model, name) == _READ_BY_ITS_PARENT:
            return f"compressed-tensors will widen it, since {name}.weight is read"
    return None


def _needs_widening(module: Any) -> bool:
    """An adapter may read its layer's weight, and merging it writes that."""
    if "base_layer" in module._modules:
        return _COMPRESSED_TENSORS.is_compressed(module._modules["base_layer"])
    if not _COMPRESSED_TENSORS.is_compressed(module):
        return False
    site = _stored_site(module)
    return site is None or site.held(module) is None


class _UnlessServed:
    def __init__(self, widen: Callable) -> None:
        self.widen = widen

    def __call__(self, model: nn.Module, args: tuple) -> None:
        if any(_needs_widening(module) for module in model.modules()):
            self.widen(model, args)


def _hold_back_widening(model: nn.Module) -> None:
    for module in model.modules():
        handle = vars(module).get("ct_decompress_hook")
        hooks: Any = module._forward_pre_hooks
        if (
            handle
            and handle.id in hooks
            and type(hooks[handle.id]) is not _UnlessServed
        ):
            hooks[handle.id] = _UnlessServed(hooks[handle.id])
