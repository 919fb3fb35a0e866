"""What a quantised layer gives for its `weight`"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_FROZEN = (
    "A quantised layer's weight cannot be changed, so change it before the swap. "
    "To merge an adapter, save it, load it into the model without swap, and merge it "
    "there. Then swap the merged model."
)


class _ReadOnly(Tensor):
    """A tensor whose values are computed each time that they are read."""

    compute: Callable[[], Tensor]
    stored: Tensor | None = None  # What it stands for, unless it is only a view.

    @staticmethod
    def __new__(cls: Any, like: Tensor, device: Any, compute: Callable) -> Any:
        layout = {"strides": like.stride(), "dtype": like.dtype, "device": device}
        tensor = Tensor._make_wrapper_subclass(cls, like.shape, **layout)
        tensor.compute = compute
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.compute())

    def numpy(self, *, force: bool = False) -> Any:
        return self.compute().numpy(force=force)

    def tolist(self) -> Any:
        return self.compute().tolist()

    def moved(self, device: torch.device) -> "_ReadOnly":
        """accelerate moves a layer by storing this, which must keep `stored`."""
        moved = _ReadOnly(self, device, lambda: self.compute().to(device))
        moved.stored = None if self.stored is None else self.stored.to(device)
        return moved

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise RuntimeError(_FROZEN)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}

        def run(read: Callable) -> Any:
            given, named = tree_map_only(cls, read, (args, kwargs))
            return func(*given, **named)

        for i, parameter in enumerate(func._schema.arguments):
            value = args[i] if i < len(args) else kwargs.get(parameter.name)
            is_written = parameter.alias_info and parameter.alias_info.is_write
            if is_written and any(isinstance(x, cls) for x in tree_leaves(value)):
                raise RuntimeError(_FROZEN)
        if func is torch.ops.aten._to_copy.default and _is_move(args[0], kwargs):
            return args[0].moved(kwargs["device"])
        compute = functools.partial(run, lambda x: x.compute())
        if func.is_view:  # Or a write to the view would be lost in silence.
            like = run(lambda x: _meta(x.shape, x.stride(), x.dtype))
            if isinstance(like, Tensor) and like.is_meta:
                return cls(like, args[0].device, compute)
        return compute()


def _is_move(x: _ReadOnly, options: dict) -> bool:
    """Whether this copy of a whole weight changes only its device."""
    keeps_dtype = options.get("dtype") in (None, x.dtype)
    changes_device = options.get("device") not in (None, x.device)
    return x.stored is not None and keeps_dtype and changes_device


def _meta(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
