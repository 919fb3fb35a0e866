"""Putting a site into its module, and taking it out again

The module gets a subclass of its own class, so all that it holds stays. A forward on
the instance would keep the module alive in a cycle, and transformers removes those.
Only a linear layer gets one, since tools such as quantize_dynamic go by its type.
"""

import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from kgen.runtime.swap.calls import _Swap
from kgen.runtime.swap.checkpoints import _pending_checkpoint
from kgen.runtime.swap.layers import (
    _instance_forward,
    _is_linear,
    _is_swapped,
    _own_forward,
)
from kgen.runtime.swap.sites.site import _Owner
from kgen.runtime.swap.subclass import _subclass


def _has_our_forward(layer: Any) -> bool:
    """Whether it is a linear layer that swap has given a forward."""
    function = _instance_forward(layer)
    return _is_swapped(function) and function.is_on_instance


def _installed(module: Any) -> _Owner | None:
    """The newest owner, even one whose swap is undone."""
    if _has_our_forward(module):
        return module.forward.owner
    return getattr(type(module), "_swap_owner", None)


def _owner_of(module: Any) -> _Owner | None:
    owner = _installed(module)
    return None if owner is None or owner.is_undone else owner


def _swapped_forward(base: Any, owner: _Owner, is_on_instance: bool) -> Callable:
    if _is_swapped(base.forward):  # FSDP2 has derived a class from an earlier swap's.
        base = base.forward.stands_for

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # accelerate's wrapper holds on to this through a later swap or an undo.
        newest = getattr(type(self), "_swap_owner", owner)
        own = _own_forward(self) if is_on_instance else base.forward
        return newest.site.call(newest, self, own, args, kwargs)

    forward.__doc__ = base.forward.__doc__
    vars(forward).update(
        itself=forward,
        stands_for=base,
        owner=owner,
        is_on_instance=is_on_instance,
        __signature__=inspect.signature(base.forward),
    )
    # torch.fx needs this. On a model, accelerate would unwrap the loss by it.
    if not hasattr(base, "config_class"):
        vars(forward)["__wrapped__"] = base.forward
    return forward


def _unswapped_class(module: Any) -> Any:
    cls = type(module)
    return cls.__base__ if "_swap_owner" in vars(cls) else cls


def _replicate_for_data_parallel(self: Any) -> Any:
    """A replica must not share the layer's forward, which is bound to its weights."""
    replica = type(self)._replicate_for_data_parallel(self)
    if _has_our_forward(self):
        replica.forward = MethodType(self.forward.__func__, replica)
    return replica


def _replaced_forward(layer: Any) -> Callable | None:
    """The function of the instance's own forward, as it is without any swap."""
    if _has_our_forward(layer):
        return layer.forward.replaced
    return _instance_forward(layer)


def _install(module: Any, owner: _Owner) -> None:
    base, classes = _unswapped_class(module), owner.swap.classes
    if _is_linear(module):
        forward = _swapped_forward(base, owner, is_on_instance=True)
        vars(forward)["replaced"] = _replaced_forward(module)
        # A bound method is pickled by its name, so a pickle loads without kgen.
        module.forward = MethodType(forward, module)
        replicate = MethodType(_replicate_for_data_parallel, module)
        module._replicate_for_data_parallel = replicate
    else:
        if (base, owner) not in classes:
            forward = _swapped_forward(base, owner, is_on_instance=False)
            classes[base, owner] = _subclass(base, forward=forward, _swap_owner=owner)
        module.__class__ = classes[base, owner]
    for swap in owner.swaps:
        swap.modules.add(module)


def _restore_forward(layer: Any) -> None:
    if _has_our_forward(layer):
        replaced = _replaced_forward(layer)
        del layer.forward, layer._replicate_for_data_parallel
        if replaced:
            layer.forward = MethodType(replaced, layer)


def _restore(module: nn.Module) -> None:
    """Ours stays, and steps aside, under a class that FSDP2 has since derived."""
    if not _owner_of(module):
        _restore_forward(module)
        module.__class__ = _unswapped_class(module)


def _restore_when_idle(swap: _Swap) -> None:
    """A checkpoint's second run needs the sites that its first run had."""
    if checkpoint := _pending_checkpoint(swap.modules):
        weakref.finalize(checkpoint, _restore_when_idle, swap)
        return
    for module in swap.modules:
        _restore(module)
