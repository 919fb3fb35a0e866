"""A quantised layer that still looks like the linear layer that it was

Other code reads a layer's `weight`, or asks its parameters for their dtype. So both
stay as they were. Only the state dict shows what is really stored.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kgen.runtime.swap.calls import _obstacle
from kgen.runtime.swap.install import _restore_forward
from kgen.runtime.swap.layers import _sizes
from kgen.runtime.swap.read_only import _FROZEN, _meta, _ReadOnly
from kgen.runtime.swap.subclass import _Blank

_STORED_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8, "int4": torch.int32}
_WIDE_DTYPES = torch.float64, torch.float32, torch.float16, torch.bfloat16
# The name of an empty parameter, which has the dtype and the device of the weight.
_EXAMPLE = "like_weight"
_SAVED_WIDE = (
    "swap: quantised layers are saved wide. To save them compressed, give swap the "
    "whole model, and pick its layers by `where`."
)


def _quantised_layer(generated: Any, weight: Tensor, options: dict) -> Any:
    """A layer of the class `generated`, for a weight of (N, K)."""
    n, k = weight.shape
    plain: Any = nn.Linear(k, n, bias=False, device="meta")
    plain._parameters["weight"] = weight.detach()
    return generated.from_linear(plain, **options)


def _is_saved_raw() -> bool:
    """Whether transformers' own save_pretrained is asking for the state dict.

    That happens where `swap` was given a part of the model, and never saw the whole.
    """
    frame: Any = inspect.currentframe()
    frame = frame.f_back
    while frame.f_code.co_name in ("_save_to_state_dict", "state_dict"):
        frame = frame.f_back
    caller = frame.f_globals.get("__name__"), frame.f_code.co_name
    return caller == ("transformers.modeling_utils", "save_pretrained")


class _QuantisedLayer(nn.Module):
    """The first base of a class whose others are a generated layer and the wide one."""

    kind: str  # fp8, int8 or int4.
    source: Any  # The generated module.
    generated: Any  # Its layer's class.
    bias: Any

    def example(self) -> Any:
        return self._parameters[_EXAMPLE]

    def stored(self) -> tuple[Tensor, Tensor]:
        """The weight and its scale."""
        key = "weight_packed" if self.kind == "int4" else "weight"
        weight: Any = self._buffers[key]
        dtype = _STORED_DTYPES[self.kind]
        # accelerate goes by `weight`. It stores that, or loads values in its dtype.
        if weight.dtype != dtype:
            weight = weight.stored if type(weight) is _ReadOnly else weight.to(dtype)
            self._buffers[key] = weight
        return weight, self._buffers["weight_scale"]  # type: ignore[return-value]

    def widened(self) -> Tensor:
        """The weight that the stored one stands for, laid out as it first was."""
        weight = self.source._dequantize(*self.stored()).to(self.example().dtype)
        return weight if isinstance(self, nn.Linear) else weight.T.contiguous()

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self.widened()
        n, k = _sizes(self)
        shape = (n, k) if isinstance(self, nn.Linear) else (k, n)
        like = _meta(shape, (shape[1], 1), self.example().dtype)
        stored, _ = self.stored()
        weight = _ReadOnly(like, stored.device, self.widened)
        weight.stored = stored
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        is_stored = getattr(value, "dtype", None) == _STORED_DTYPES[self.kind]
        if name != "weight":
            super().__setattr__(name, value)
        elif is_stored and name in self._buffers:  # load_state_dict(assign=True).
            self._buffers[name] = value
        else:
            raise RuntimeError(_FROZEN)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator:
        """accelerate's hook would look for each of these in the state dict."""
        has_hook = "_old_forward" in vars(self)
        for name, parameter in super().named_parameters(*args, **kwargs):
            if not (has_hook and name == _EXAMPLE):
                yield name, parameter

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

    def put_wide(self, state: dict, prefix: str) -> None:
        """Replaces this layer's stored tensors by the weight that they stand for."""
        for key in self._buffers:
            state.pop(prefix + key, None)
        state[prefix + "weight"] = self.widened().cpu()

    def stored_for(self, wide: Tensor) -> dict[str, Any]:
        """The buffers for a wide weight. Rounding its own again could change them."""
        weight, scale = self.stored()
        if not weight.is_meta and torch.equal(wide, self.widened().to(wide)):
            return self._buffers
        groups = scale.shape[-1]
        size = None if groups == 1 else _sizes(self)[1] // groups
        options = {} if self.kind == "fp8" else {"group_size": size}
        wide = wide if isinstance(self, nn.Linear) else wide.T
        return _quantised_layer(self.generated, wide, options)._buffers

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        self.stored()
        super()._save_to_state_dict(state, prefix, keep_vars)
        del state[prefix + _EXAMPLE]
        if _is_saved_raw():  # It would load as garbage.
            warnings.warn(_SAVED_WIDE, stacklevel=1)
            self.put_wide(state, prefix)

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        weight = state.get(prefix + "weight")
        is_wide = weight is not None and weight.dtype in _WIDE_DTYPES
        has_scale = prefix + "weight_scale" in state
        if is_wide and not has_scale and weight.shape == self.weight.shape:
            stored = self.stored_for(state.pop(prefix + "weight"))
            state.update({prefix + key: x for key, x in stored.items()})
        example: Any = self._parameters.pop(_EXAMPLE)
        try:
            super()._load_from_state_dict(state, prefix, *others)
        finally:
            _add_example(self, example.dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _Blank(type(self)), (), self.__getstate__()


def _is_quantised(module: Any) -> bool:
    """By any folder's swap, each of which has a class of its own."""
    return _EXAMPLE in module._parameters


def _add_example(layer: Any, dtype: torch.dtype) -> None:
    """It is never on the meta device, where it would wait for a checkpoint's value."""
    device = layer.stored()[0].device
    device = "cpu" if device.type == "meta" else device
    example = torch.empty(0, dtype=dtype, device=device)
    layer._parameters[_EXAMPLE] = nn.Parameter(example, requires_grad=False)


@functools.cache
def _quantised_class(kind: str, generated: Any, wide: Any) -> type:
    members = {
        "kind": kind,
        "source": sys.modules[generated.__module__],
        "generated": generated,
        "_unpickled_by": (_empty_layer, kind, generated, wide),
        "__module__": generated.__module__,
    }
    return type(generated.__name__, (_QuantisedLayer, generated, wide), members)


def _empty_layer(kind: str, generated: Any, wide: Any) -> Any:
    return object.__new__(_quantised_class(kind, generated, wide))


def _make_quantised(layer: Any, kind: str, generated: Any) -> None:
    """Gives a linear layer the buffers of `generated` in place of its weight."""
    _restore_forward(layer)
    dtype, device = layer.weight.dtype, layer.weight.device
    del layer.weight  # Which makes room on its device.
    layer._buffers.update(generated.to(device)._buffers)
    layer.out_features, layer.in_features = _sizes(layer)
    layer.__class__ = _quantised_class(kind, generated.__class__, layer.__class__)
    _add_example(layer, dtype)
