"""Putting a site into its module, and taking it out again

The module gets a subclass of its own class, so all that it holds stays. A forward on
the instance would keep the module alive in a cycle, and transformers removes those.
Only a linear layer gets one, since tools such as quantize_dynamic go by its very type.
"""

import copy
import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from kgen.runtime.swap.calls import _Swap
from kgen.runtime.swap.layers import _is_linear
from kgen.runtime.swap.sites.site import _Owner


def _installed(module: Any) -> _Owner | None:
    """The newest owner, even one whose swap is undone."""
    function = getattr(module.__dict__.get("forward"), "__func__", None)
    return getattr(function, "owner", None) or getattr(
        type(module), "_swap_owner", None
    )


def _owner_of(module: Any) -> _Owner | None:
    owner = _installed(module)
    return None if owner is None or owner.is_undone else owner


def _swapped_forward(base: Any, owner: _Owner) -> Callable:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # accelerate's wrapper holds on to this through a later swap or an undo.
        newest = getattr(type(self), "_swap_owner", owner)
        return newest.site.call(newest, self, args, kwargs)

    forward.__doc__ = base.forward.__doc__
    vars(forward).update(stands_for=base, __signature__=inspect.signature(base.forward))
    # torch.fx needs this. On a model, accelerate would unwrap the loss by it.
    if not hasattr(base, "config_class"):
        vars(forward)["__wrapped__"] = base.forward
    return forward


def _subclass(base: Any, owner: _Owner) -> type:
    """It has the name of `base`, which checkpoints and sharding policies go by."""

    def reduce(self: Any, protocol: int) -> Any:  # A pickle must load without kgen.
        reduced = base.__reduce_ex__(self, protocol)
        if reduced[1] != (type(self),) or "_swap_owner" not in vars(type(self)):
            return reduced
        return object.__new__, (base,), *reduced[2:]

    def deepcopy(self: Any, memo: dict) -> Any:  # But a copy stays swapped.
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    members = {
        "_swap_owner": owner,
        "forward": _swapped_forward(base, owner),
        "__reduce_ex__": reduce,
        "__deepcopy__": getattr(base, "__deepcopy__", deepcopy),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
    }
    return type(base)(base.__name__, (base,), members)


def _replicate_for_data_parallel(self: Any) -> Any:
    """A replica must not share the layer's forward, which is bound to its weights."""
    replica = type(self)._replicate_for_data_parallel(self)
    if _installed(self):
        replica.forward = MethodType(self.forward.__func__, replica)
    return replica


def _install(module: Any, owner: _Owner) -> None:
    base, classes = type(module), owner.swap.classes
    if _is_linear(module):
        forward = _swapped_forward(base, owner)
        vars(forward)["owner"] = owner
        # A bound method is pickled by its name, so a pickle loads without kgen.
        module.forward = MethodType(forward, module)
        replicate = MethodType(_replicate_for_data_parallel, module)
        module._replicate_for_data_parallel = replicate
    else:
        if "_swap_owner" in vars(base):
            base = base.__mro__[1]
        if (base, owner) not in classes:
            classes[base, owner] = _subclass(base, owner)
        module.__class__ = classes[base, owner]
    for swap in owner.swaps:
        swap.modules.add(module)


def _restore_forward(layer: nn.Module) -> None:
    """Takes our forward off a linear layer, if it has one."""
    if _is_linear(layer) and _installed(layer):
        del layer.forward, layer._replicate_for_data_parallel


def _restore(module: nn.Module) -> None:
    """Ours stays, and steps aside, under a class that FSDP2 has since derived."""
    if _owner_of(module) or not _installed(module):
        return
    if "_swap_owner" in vars(type(module)):
        module.__class__ = type(module).__mro__[1]
    else:
        _restore_forward(module)


def _restore_when_idle(swap: _Swap) -> None:
    """A checkpoint's second run needs the sites that its first run had."""
    for checkpoint in swap.checkpoints:
        weakref.finalize(checkpoint, _restore_when_idle, swap)
        return
    for module in swap.modules:
        _restore(module)
