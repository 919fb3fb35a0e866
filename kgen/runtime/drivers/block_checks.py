"""Casting and checking the arguments of a block's ops

Every call casts. Only the first call of a layout is checked, as it is planned.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.drivers.linears import _Linear
from kgen.runtime.drivers.stages import _WIDEST_NORM
from kgen.runtime.launch.plan import _Module
from kgen.runtime.torch_ops.autocast import _cast_as_autocast, _is_autocast_on
from kgen.runtime.torch_ops.checks import _FLOATS, _expect, _expect_own_dtype, _number
from kgen.runtime.torch_ops.gradients import _needs_gradient


def _for_each_layer(label: str, value: Any, count: int) -> Sequence[float]:
    if not isinstance(value, tuple | list):
        return [_number(label, value)] * count
    if len(value) != count:
        raise ValueError(f"{label} must be one number or {count}, got {len(value)}")
    return [_number(label, x) for x in value]


def _as_the_op_takes(
    function: str, input: Tensor, is_normed: bool, layers: Sequence[tuple]
) -> tuple[Tensor, list, list[float]]:
    """The input, five tensors for each layer, and the layers' scalings.

    A layer is its weight and bias, and perhaps lora_a, lora_b, scaling and dropout.
    With --weights, its weight is a tuple with its scales, which then follow the five.
    """
    tensors: list[Any] = []
    scalings: list[float] = []
    masks: list[tuple] = []  # Each after its lora_a and its rate.
    for weight, bias, *adapter in layers:
        lora_a, lora_b, scaling, dropout = adapter or (None, None, 1.0, 0.0)
        weight, *scales = weight if type(weight) is tuple else (weight,)
        if scales and scales[0] is not None and _needs_gradient(weight, *scales):
            frozen = "a quantised weight and its scale get no gradient. Detach them"
            raise RuntimeError(f"{function}: {frozen}")
        mask = None
        if dropout and lora_a is not None:
            mask = _dropout_mask(function, masks, input, lora_a, dropout)
            scaling /= 1 - dropout
        tensors += [weight, bias, lora_a, lora_b, mask, *scales]
        scalings.append(scaling)
    # A norm reads float32 too, in which autocast leaves a model's residual.
    if not is_normed and _is_autocast_on(input):
        input = _cast_as_autocast(input)
    return input, tensors, scalings


def _dtype_of_products(input: Tensor) -> torch.dtype:
    """Quantised weights cannot say it, and a norm's input may be float32."""
    device = "cpu" if input.is_cpu else "cuda"
    is_cast = torch.is_autocast_enabled(device) and input.dtype in _FLOATS
    return torch.get_autocast_dtype(device) if is_cast else input.dtype


def _dropout_mask(
    function: str, masks: list, input: Tensor, lora_a: Tensor, dropout: float
) -> Tensor:
    """peft's very mask. Layers with one lora_a are parts of one, and share it."""
    if not 0 <= dropout < 1:
        raise ValueError(f"{function}: dropout must be in [0, 1), got {dropout}")
    for other, rate, mask in masks:
        if other is lora_a and rate == dropout:
            return mask
    values = lora_a.new_empty(*input.shape[:-1], *lora_a.shape[-1:])
    mask = torch.native_dropout(values, dropout, True)[1]
    masks.append((lora_a, dropout, mask))
    return mask


class _Checks:
    def __init__(
        self, module: _Module, function: str, input: Tensor, name: str, weight: Tensor
    ) -> None:
        """`weight` is the first layer's, which is called `name`. It sets the dtype."""
        self.function, self.input = function, input
        _expect_own_dtype(module, name, weight)
        if weight.dim() != 2 or input.shape[-1:] != weight.shape[1:]:
            wanted = f"input and {name} must be (..., K) and (N, K)"
            got = f"got {tuple(input.shape)} and {tuple(weight.shape)}"
            raise RuntimeError(f"{function}: {wanted}, {got}")
        self.dtypes, self.wide_dtypes = (weight.dtype,), (weight.dtype, torch.float32)

    def tensor(self, name: str, x: Any, shape: tuple, dtypes: tuple = _FLOATS) -> None:
        if x is not None:
            _expect(f"{self.function}: {name}", x, dtypes, self.input.device)
        if x is not None and x.shape != shape:
            got = f"got {tuple(x.shape)}"
            raise RuntimeError(f"{self.function}: {name} must be {tuple(shape)}, {got}")

    def normed_input(self, weight: Any = None, bias: Any = None) -> None:
        dtypes = self.dtypes if weight is None else self.wide_dtypes
        self.tensor("input", self.input, self.input.shape, dtypes)
        self.norm("norm", weight, bias, self.input.shape[-1])

    def residual(self, x: Any, width: int) -> None:
        self.tensor("residual", x, (*self.input.shape[:-1], width), self.wide_dtypes)

    def norm(self, name: str, weight: Any, bias: Any, width: int) -> None:
        if weight is None and bias is not None:
            raise RuntimeError(f"{self.function}: {name}_bias needs a {name}_weight")
        if weight is not None and width > _WIDEST_NORM:
            limit = f"may have {_WIDEST_NORM} values at most, got {width}"
            raise RuntimeError(f"{self.function}: {name}_weight {limit}")
        self.tensor(f"{name}_weight", weight, (width,))
        self.tensor(f"{name}_bias", bias, (width,))

    def layer(self, prefix: str, layer: _Linear, shape: tuple) -> None:
        """The layer's arguments are named `prefix` and then weight, bias and so on."""
        weight, bias, lora_a, lora_b, *_ = layer
        if weight is None and not (bias is lora_a is lora_b is None):
            given = f"{prefix}bias and an adapter need"
            raise RuntimeError(f"{self.function}: {given} a {prefix}weight")
        self.tensor(f"{prefix}weight", weight, shape, self.dtypes)
        self.tensor(f"{prefix}bias", bias, shape[:1])
        if lora_a is None and lora_b is None:
            return
        if lora_a is None or lora_b is None or lora_a.dim() != 2 or not lora_a.shape[0]:
            names = f"{prefix}lora_a and {prefix}lora_b"
            wanted = "must both be given, as (r, K) and (N, r) with r > 0"
            raise RuntimeError(f"{self.function}: {names} {wanted}")
        self.tensor(f"{prefix}lora_a", lora_a, (lora_a.shape[0], shape[1]))
        self.tensor(f"{prefix}lora_b", lora_b, (shape[0], lora_a.shape[0]))
