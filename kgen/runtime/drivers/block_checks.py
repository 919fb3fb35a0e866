"""Checking and casting the arguments of a block's ops"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.drivers.stages import _WIDEST_NORM
from kgen.runtime.launch.plan import _Module
from kgen.runtime.torch_ops.autocast import _cast_as_autocast
from kgen.runtime.torch_ops.checks import _FLOATS, _expect, _expect_own_dtype, _number


class _Arguments:
    """Gathers one call's tensors, in the order in which its op takes them."""

    def __init__(
        self, module: _Module, function: str, input: Tensor, name: str, weight: Tensor
    ) -> None:
        """`weight` is the first layer's, which is called `name`. It sets the dtype."""
        self.function, self.device = function, input.device
        self.is_autocast = torch.is_autocast_enabled("cpu" if input.is_cpu else "cuda")
        self.weight = self.cast(weight)
        _expect_own_dtype(module, name, self.weight)
        if weight.dim() != 2 or input.shape[-1:] != weight.shape[1:]:
            wanted = f"input and {name} must be (..., K) and (N, K)"
            got = f"got {tuple(input.shape)} and {tuple(weight.shape)}"
            raise RuntimeError(f"{function}: {wanted}, {got}")
        self.dtypes, self.lead = (self.weight.dtype,), input.shape[:-1]
        self.layers: list[Any] = []
        self.scalings: list[float] = []
        self.masks: list[tuple[Tensor, Tensor]] = []  # Each after its lora_a.

    def cast(self, x: Any) -> Any:
        return _cast_as_autocast(x) if self.is_autocast and x is not None else x

    def expect(self, name: str, x: Any, shape: tuple, dtypes: tuple = _FLOATS) -> Any:
        if x is None:
            return None
        if x.dtype not in dtypes or x.device != self.device:
            _expect(f"{self.function}: {name}", x, dtypes, self.device)
        if x.shape != shape:
            got = f"got {tuple(x.shape)}"
            raise RuntimeError(f"{self.function}: {name} must be {tuple(shape)}, {got}")
        return x

    def input(self, x: Tensor, norm_weight: Any) -> Tensor:
        """A norm reads float32 too, in which autocast leaves a model's residual."""
        if norm_weight is None:
            return self.expect("input", self.cast(x), x.shape, self.dtypes)
        return self.expect("input", x, x.shape, (*self.dtypes, torch.float32))

    def residual(self, x: Any, width: int) -> Any:
        dtypes = *self.dtypes, torch.float32
        return self.expect("residual", x, (*self.lead, width), dtypes)

    def norm(self, name: str, tensors: tuple, width: int) -> tuple:
        weight, bias = tensors
        if weight is None and bias is not None:
            raise RuntimeError(f"{self.function}: {name}_bias needs a {name}_weight")
        if weight is not None and width > _WIDEST_NORM:
            limit = f"may have {_WIDEST_NORM} values at most, got {width}"
            raise RuntimeError(f"{self.function}: {name}_weight {limit}")
        weight = self.expect(f"{name}_weight", weight, (width,))
        return weight, self.expect(f"{name}_bias", bias, (width,))

    def add_layer(
        self, prefix: str, shape: tuple, weight: Any, bias: Any, lora_a: Any = None,
        lora_b: Any = None, scaling: Any = 1.0, dropout: Any = 0.0,
    ) -> None:  # fmt: skip
        """The layer's arguments are named `prefix` and then weight, bias and so on."""
        if weight is None and not (bias is lora_a is lora_b is None):
            given = f"{prefix}bias and an adapter need"
            raise RuntimeError(f"{self.function}: {given} a {prefix}weight")
        weight = self.expect(f"{prefix}weight", self.cast(weight), shape, self.dtypes)
        bias = self.expect(f"{prefix}bias", bias, shape[:1])
        mask = None
        if lora_a is not None or lora_b is not None:
            self.check_adapter(prefix, shape, lora_a, lora_b)
            scaling = _number(f"{self.function}: scaling", scaling)
            if dropout := _number(f"{self.function}: dropout", dropout):
                mask, scaling = self.mask(lora_a, dropout), scaling / (1 - dropout)
        self.layers += weight, bias, lora_a, lora_b, mask
        self.scalings.append(1.0 if lora_a is None else scaling)

    def check_adapter(
        self, prefix: str, shape: tuple, lora_a: Any, lora_b: Any
    ) -> None:
        if lora_a is None or lora_b is None or lora_a.dim() != 2 or not lora_a.shape[0]:
            names = f"{prefix}lora_a and {prefix}lora_b"
            wanted = "must both be given, as (r, K) and (N, r) with r > 0"
            raise RuntimeError(f"{self.function}: {names} {wanted}")
        self.expect(f"{prefix}lora_a", lora_a, (lora_a.shape[0], shape[1]))
        self.expect(f"{prefix}lora_b", lora_b, (shape[0], lora_a.shape[0]))

    def mask(self, lora_a: Tensor, dropout: float) -> Tensor:
        """peft's very mask. Layers with one lora_a are parts of one, and share it."""
        if not 0 <= dropout < 1:
            raise ValueError(
                f"{self.function}: dropout must be in [0, 1), got {dropout}"
            )
        for other, mask in self.masks:
            if other is lora_a:
                return mask
        values = lora_a.new_empty(*self.lead, lora_a.shape[1])
        mask = torch.native_dropout(values, dropout, True)[1]
        self.masks.append((lora_a, mask))
        return mask


def _for_each_layer(label: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, tuple | list):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{label} must be one number or {count}, got {len(value)}")
    return value
