"""The site of a quantised layer"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.swap.calls import _obstacle
from kgen.runtime.swap.layers import _own_forward
from kgen.runtime.swap.quantised_layer import _QuantisedLayer
from kgen.runtime.swap.sites.site import _Owner, _Site
from kgen.runtime.swap.sites.stored import _OnStoredWeight


def _expect_none_frozen(owner: _Owner) -> None:
    """A layer that is picked to train, as by peft's modules_to_save, never would."""
    layers = [x for x in owner.swap.modules if isinstance(x, _QuantisedLayer)]
    if not all(layer.example().requires_grad for layer in layers):
        raise RuntimeError(
            "A quantised layer cannot train. Load the model again, and choose what "
            "trains before the swap, which then leaves those layers wide."
        )


@dataclass(frozen=True)
class _Quantised(_OnStoredWeight):
    """Its wide weight is gone, so a call that steps aside widens the stored one."""

    @classmethod
    def find(cls, module: Any, itemsize: int) -> _Site | None:
        if not isinstance(module, _QuantisedLayer):
            return None
        return cls(module.kind, _own_forward(module), module.kind)

    def held(self, layer: Any) -> Tensor | None:
        """None if it was picked to train, so that its own call says why it cannot."""
        return None if layer.example().requires_grad else layer.stored()[0]

    def stored(self, layer: Any) -> dict[str, Any]:
        weight, scale = layer.stored()
        return {"weight": weight, "scale": scale}

    def call(
        self, owner: _Owner, module: Any, forward: Callable, args: tuple, kwargs: dict
    ) -> Any:
        (x,) = *args, *kwargs.values()
        if torch.is_grad_enabled() and module.example().requires_grad:
            _expect_none_frozen(owner)
        reason = _obstacle(owner.swap.dtypes, x, module.bias)
        owner.count(reason)
        return module.in_torch(x) if reason else module.fused(x)
