"""Layers"""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _expect_plain_linear(cls: type[torch.nn.Module], layer: Any) -> None:
    """Refuses a layer that does or holds more than its weight and bias say."""
    kind = type(layer)
    plain = torch.nn.Linear.forward, cls.forward, getattr(kind, "_plain_forward", None)
    forward = getattr(kind, "forward", None)
    is_called_as_usual = forward in plain and kind.__call__ is cls.__call__
    if not isinstance(layer, torch.nn.Linear | cls):
        reason = "is no nn.Linear"
    elif not is_called_as_usual or "forward" in vars(layer):
        reason = "has a forward of its own"
    elif any(name.endswith("_hooks") and hooks for name, hooks in vars(layer).items()):
        reason = "has hooks"
    elif {*layer._parameters, *layer._buffers, *layer._modules} != {"weight", "bias"}:
        reason = "holds more than a weight and a bias"
    else:
        return
    raise TypeError(f"{cls.__name__}.from_linear: this {kind.__name__} {reason}")


class _InitialiseIfMissing:
    """from_pretrained gives raw memory to what a checkpoint lacks, and then fills it by
    the layer's type, which it does not know here. Just before, it reads this attribute.
    By then it has made torch.nn.init skip each tensor that it loaded.
    """

    def __init__(self, method: str) -> None:
        self.method = method

    def __get__(self, layer: Any, cls: type | None = None) -> bool:
        callers = [frame.f_code.co_name for frame, _ in traceback.walk_stack(None)]
        if layer is not None and "_initialize_missing_keys" in callers:
            getattr(layer, self.method)()
        return False


def _keeping_dtypes(layer: torch.nn.Module, convert: Callable) -> Callable:
    """A conversion, as by .to(), that moves the layer's buffers but casts none."""
    buffers = set(layer.buffers(recurse=False))

    def move(x: Tensor) -> Tensor:
        if x in buffers and (probe := convert(x.new_empty(0))).dtype != x.dtype:
            return x.to(probe.device)
        return convert(x)

    return move
