"""What a module is, and who is watching it"""

import dis
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, MethodType
from typing import Any

from torch import Tensor, nn

from kgen.runtime.swap.calls import _untraced

_PEFT_LAYERS = "peft.tuners.lora.layer"
_PEFT_4BIT_LAYERS = "peft.tuners.lora.bnb"
_EVERY_MODULE: Any = nn.modules.module  # It holds the hooks that are on every module.


class _Unfit(Exception):
    """Why a module that looks like a site is none."""


@_untraced  # Or each later import would make torch.compile start again.
def _is_imported(module: str) -> bool:
    return module in sys.modules


def _loaded(module: str, name: str) -> Any:
    """A library's class or function. If nothing has imported it, no model has one."""
    return getattr(sys.modules[module], name, None) if _is_imported(module) else None


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _instructions(inner)


def _is_from(function: Any, *libraries: str) -> bool:
    """It goes by the code's file, since a wrapper takes the name of what it wraps."""
    files = [_loaded(library, "__file__") for library in libraries]
    folders = tuple(os.path.dirname(file) + os.sep for file in files if file)
    is_python = inspect.isfunction(function)
    return is_python and function.__code__.co_filename.startswith(folders)


@_untraced
def _is_defined_in(function: Any, module: str) -> bool:
    """False for a patch, even one that has taken the name of what it wraps."""
    return inspect.isfunction(function) and function.__globals__["__name__"] == module


def _is_swapped(function: Any) -> bool:
    """Whether swap made this forward. A wrapper has only copied its attributes."""
    ours = getattr(function, "itself", False)
    return ours is function or (ours is not False and ours is _in_checkpoints(function))


def _in_checkpoints(forward: Any) -> Any:
    """transformers wraps the forward of each class of blocks, even of a swap's."""
    while _is_checkpointing(forward):
        forward = forward.__wrapped__
    return forward


@_untraced
def _is_checkpointing(function: Any) -> bool:
    is_theirs = _is_defined_in(function, "transformers.modeling_layers")
    return is_theirs and function.__code__.co_name == "forward_with_checkpointing"


def _own_forward(module: Any) -> Callable:
    """The forward that the module's class would have without any swap."""
    forward = module.__class__.forward
    return forward.stands_for.forward if _is_swapped(forward) else forward


def _instance_forward(module: Any) -> Any:
    """The function behind a method that is set on the instance, or None."""
    forward = module.__dict__.get("forward")
    # Under torch 2.11's compiler, getattr with a default does not find __func__.
    return forward.__func__ if isinstance(forward, MethodType) else None


def _fake_quantises(module: Any) -> bool:
    """Whether its forward is compressed-tensors', which rounds what it multiplies."""
    return _is_from(_instance_forward(module), "compressed_tensors")


def _is_usual_forward(module: Any, forward: Any) -> bool:
    """Whether this forward of the instance computes what its class's does."""
    if not isinstance(forward, MethodType) or forward.__self__ is not module:
        return False
    function = forward.__func__
    if function is _own_forward(module) or _is_swapped(function):
        return True
    # from_pretrained gives activations a kernel from the hub, which computes the same.
    kernel = getattr(module.__dict__.get("_kernel_repo"), "layer_name", None)
    return kernel is not None and _is_method_of(function, kernel)


@_untraced
def _is_method_of(function: Callable, class_name: str) -> bool:
    return function.__qualname__.split(".")[-2:-1] == [class_name]


def _variable(function: Any, name: str, default: Any = None) -> Any:
    free = function.__code__.co_freevars
    if name in free:
        return function.__closure__[free.index(name)].cell_contents
    return function.__globals__.get(name, default)


def _is_idle(hook: Any) -> bool:
    """transformers leaves its hooks on once any call has asked for further outputs."""
    if not _is_defined_in(hook, "transformers.utils.output_capturing"):
        return False
    collector, key = _variable(hook, "_active_collector"), _variable(hook, "key")
    if collector is None or key is None:
        return False
    return key not in (collector.get() or ())


def _watcher(module: Any, allowed_hooks: int = 0) -> str | None:
    """What would notice if this module's call were left out."""
    forward = module.__dict__.get("forward")
    if forward is not None and not _is_usual_forward(module, forward):
        return "has a forward of its own"
    if "parametrizations" in module._modules:  # Each read of a weight may change it.
        return "has a parametrization"
    hooks = len(module._forward_pre_hooks)
    for hook in module._forward_hooks.values():
        hooks += not _is_idle(hook)
    if (
        hooks > allowed_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _EVERY_MODULE._global_forward_hooks
        or _EVERY_MODULE._global_forward_pre_hooks
        or _EVERY_MODULE._global_backward_hooks
        or _EVERY_MODULE._global_backward_pre_hooks
    ):
        return "has a hook"
    return None


def _is_linear(module: Any) -> bool:
    """An nn.Linear, or GPT-2's Conv1D, whose weight is transposed."""
    cls = nn.Linear
    if type(module) is not cls:
        if not isinstance(module, nn.Module):
            return False
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):
            return False
        conv = _loaded("transformers.pytorch_utils", "Conv1D")
        cls = conv if conv and isinstance(module, conv) else nn.Linear
    forward = _own_forward(module)
    if forward is not cls.forward or not _is_defined_in(forward, cls.__module__):
        return False
    return type(module).__call__ is nn.Module.__call__


def _has_weight(layer: Any) -> bool:
    """A compressed layer has none. FSDP1 keeps it as a plain attribute."""
    is_held = "weight" in layer._parameters or "weight" in layer.__dict__
    return is_held or "parametrizations" in layer._modules


def _weight(layer: Any) -> Tensor:
    """A linear layer's weight, as (N, K)."""
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T


def _sizes(layer: Any) -> tuple[int, int]:
    """N and K. A sharded weight cannot tell them: it may be empty or flat."""
    if isinstance(layer, nn.Linear):
        return layer.out_features, layer.in_features
    return layer.nf, layer.nx


def _is_lora(module: Any) -> bool:
    return isinstance(module, _loaded(_PEFT_LAYERS, "LoraLayer") or ())


def _is_fsdp_unit(module: Any) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def _is_model(module: Any) -> bool:
    cls = _loaded("transformers.modeling_utils", "PreTrainedModel")
    return cls is not None and isinstance(module, cls)


def _outside_adapters(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, module in model.named_modules():
        if not re.search(r"(^|\.)lora_\w+\.", name):
            yield name, module
