"""A quantised layer that still looks like the linear layer that it was

Other code reads a layer's `weight`, or asks its parameters for their dtype. So both
stay as they were. Only the state dict shows what is really stored.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from kgen.runtime.swap.calls import _obstacle
from kgen.runtime.swap.install import _restore_forward
from kgen.runtime.swap.layers import _sizes

_FROZEN = (
    "A quantised layer's weight cannot be changed. To merge an adapter, save it, load "
    "it into the model without swap, and merge it there. Then swap the merged model."
)
# The name of an empty parameter, which has the dtype and the device of the weight.
_EXAMPLE = "like_weight"


class _ReadOnly(Tensor):
    """A tensor whose values are computed each time that they are read."""

    compute: Callable[[], Tensor]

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
        def run(read: Callable) -> Any:
            given, named = tree_map_only(cls, read, (args, kwargs or {}))
            return func(*given, **named)

        for i, parameter in enumerate(func._schema.arguments):
            value = args[i] if i < len(args) else (kwargs or {}).get(parameter.name)
            is_written = parameter.alias_info and parameter.alias_info.is_write
            if is_written and any(isinstance(x, cls) for x in tree_leaves(value)):
                raise RuntimeError(_FROZEN)
        compute = functools.partial(run, lambda x: x.compute())
        if func.is_view:  # Or a write to the view would be lost in silence.
            like = run(lambda x: _meta(x.shape, x.stride(), x.dtype))
            if isinstance(like, Tensor) and like.is_meta:
                return cls(like, args[0].device, compute)
        return compute()


def _meta(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


class _QuantisedLayer(nn.Module):
    """The first base of a class whose others are a generated layer and the wide one."""

    kind: str  # fp8, int8 or int4.
    source: Any  # The generated module.
    bias: Any

    def stored(self) -> tuple[Tensor, Tensor]:
        """The weight and its scale."""
        key = "weight_packed" if self.kind == "int4" else "weight"
        weight: Any = self._buffers[key]
        dtype = _STORED_DTYPES[self.kind]
        if weight.dtype != dtype:  # accelerate loads it in `weight`'s dtype, exactly.
            self._buffers[key] = weight = weight.to(dtype)
        return weight, self._buffers["weight_scale"]  # type: ignore[return-value]

    def widened(self) -> Tensor:
        """The weight that the stored one stands for, laid out as it first was."""
        example: Any = self._parameters[_EXAMPLE]
        weight = self.source._dequantize(*self.stored()).to(example.dtype)
        return weight if isinstance(self, nn.Linear) else weight.T.contiguous()

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self.widened()
        n, k = _sizes(self)
        shape = (n, k) if isinstance(self, nn.Linear) else (k, n)
        example: Any = self._parameters[_EXAMPLE]
        like = _meta(shape, (shape[1], 1), example.dtype)
        return _ReadOnly(like, self.stored()[0].device, self.widened)

    def __setattr__(self, name: str, value: Any) -> None:
        is_stored = getattr(value, "dtype", None) == _STORED_DTYPES[self.kind]
        if name != "weight":
            super().__setattr__(name, value)
        elif is_stored and name in self._buffers:  # load_state_dict(assign=True).
            self._buffers[name] = value
        else:
            raise RuntimeError(_FROZEN)

    def forward(self, input: Tensor) -> Tensor:
        if _obstacle(self.source._DTYPES, input, self.bias):
            return self.in_torch(input)
        return self.fused(input)

    def in_torch(self, input: Tensor) -> Tensor:
        weight = self.source._dequantize(*self.stored()).to(input.dtype)
        return F.linear(input, weight, self.bias)

    def fused(self, input: Tensor) -> Tensor:
        kernel = getattr(self.source, f"linear_{self.kind}")
        return kernel(input, *self.stored(), self.bias)

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        self.stored()
        super()._save_to_state_dict(state, prefix, keep_vars)
        del state[prefix + _EXAMPLE]

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        example: Any = self._parameters.pop(_EXAMPLE)
        try:
            super()._load_from_state_dict(state, prefix, *others)
        finally:
            _add_example(self, example.dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """No name finds this class, so a pickle names its bases."""
        cls = next(x for x in type(self).__mro__ if "source" in vars(x))
        _, narrow, wide = cls.__bases__
        return _empty_layer, (self.kind, narrow, wide), self.__getstate__()


_STORED_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8, "int4": torch.int32}


def _add_example(layer: Any, dtype: torch.dtype) -> None:
    """It is never on the meta device, where it would wait for a checkpoint's value."""
    device = layer.stored()[0].device
    example = torch.empty(
        0, dtype=dtype, device="cpu" if device.type == "meta" else device
    )
    layer._parameters[_EXAMPLE] = nn.Parameter(example, requires_grad=False)


@functools.cache
def _quantised_class(kind: str, narrow: Any, wide: Any) -> type:
    members = {"kind": kind, "source": sys.modules[narrow.__module__]}
    members["__module__"] = narrow.__module__
    return type(narrow.__name__, (_QuantisedLayer, narrow, wide), members)


def _empty_layer(kind: str, narrow: Any, wide: Any) -> Any:
    return object.__new__(_quantised_class(kind, narrow, wide))


def _make_quantised(layer: Any, kind: str, narrow: Any) -> None:
    """Gives a linear layer the buffers of `narrow`, a generated one, for its weight."""
    _restore_forward(layer)
    dtype, device = layer.weight.dtype, layer.weight.device
    del layer.weight  # Which makes room on its device.
    layer._buffers.update(narrow.to(device)._buffers)
    layer.out_features, layer.in_features = _sizes(layer)
    layer.__class__ = _quantised_class(kind, narrow.__class__, layer.__class__)
    _add_example(layer, dtype)
