"""The site of a layer that another library has quantised"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kgen.runtime.swap.calls import _obstacle, _Swap
from kgen.runtime.swap.formats import _FORMATS, _Format
from kgen.runtime.swap.install import _owner_of
from kgen.runtime.swap.layers import _has_weight, _is_linear, _own_forward
from kgen.runtime.swap.sites.site import _Owner, _Site


@dataclass(frozen=True)
class _OnStoredWeight(_Site):
    """A layer whose quantised weight a block or an adapter's kernel may read too."""

    weights: str  # As --weights names them.

    def held(self, layer: Any) -> Tensor | None:
        """The weight as it is held, or None if no kernel can read it any more."""
        raise NotImplementedError

    def stored(self, layer: Any) -> dict[str, Any]:
        """`weight`, `scale`, and `nested` if the scales are quantised themselves."""
        raise NotImplementedError

    def weight_obstacle(self, layer: Any, x: Tensor) -> str | None:
        if (weight := self.held(layer)) is None:
            return "its weight is no longer stored as it was"
        return (
            None if weight.device == x.device else "its tensors are on several devices"
        )

    def result(self, y: Tensor, x: Tensor) -> Tensor:
        """y in the dtype that the layer gives for x."""
        return y

    def rows_needed(self, module: Any, width: int) -> int:
        return 0


def _stored_site(layer: Any) -> _OnStoredWeight | None:
    owner = None if layer is None else _owner_of(layer)
    return owner.site if owner and isinstance(owner.site, _OnStoredWeight) else None


def _is_plain_linear(layer: Any) -> bool:
    """Whether a block's kernels can read its weight, wide or quantised."""
    if not isinstance(layer, nn.Linear):
        return False
    return (_is_linear(layer) and _has_weight(layer)) or _stored_site(layer) is not None


@dataclass(frozen=True)
class _Stored(_OnStoredWeight):
    format: _Format
    quantises_activations: bool

    @classmethod
    def find(cls, module: Any, itemsize: int) -> _Site | None:
        format = next((each for each in _FORMATS if each.has(module)), None)
        if format is None:
            return None
        weights, forward = format.kind(module), _own_forward(module)
        is_w8a8 = format.quantises_activations(module)
        return cls(f"stored_{weights}", forward, weights, format, is_w8a8)

    def held(self, layer: Any) -> Tensor | None:
        return self.format.held(layer)

    def stored(self, layer: Any) -> dict[str, Any]:
        return self.format.arguments(layer)

    def result(self, y: Tensor, x: Tensor) -> Tensor:
        return y.to(x.dtype) if self.format.keeps_dtype else y

    def obstacle(self, swap: _Swap, module: Any, *inputs: Any) -> str | None:
        reason = _obstacle(swap.dtypes, inputs[0], adapters=[module.bias])
        return reason or self.weight_obstacle(module, inputs[0])

    def fused(self, swap: _Swap, module: Any, *inputs: Any) -> Tensor:
        y = swap.kernels[self.kind](inputs[0], bias=module.bias, **self.stored(module))
        return self.result(y, inputs[0])

    def call(
        self, owner: _Owner, module: Any, forward: Callable, args: tuple, kwargs: dict
    ) -> Any:
        if not self.format.is_compressed(module):
            return super().call(owner, module, forward, args, kwargs)

        def in_torch(layer: Any, input: Tensor) -> Tensor:
            dequantize = owner.swap.kernels[self.kind].__globals__["_dequantize"]
            weight = dequantize(**self.stored(layer)).to(input.dtype)
            return torch.nn.functional.linear(input, weight, layer.bias)

        return super().call(owner, module, in_torch, args, kwargs)
