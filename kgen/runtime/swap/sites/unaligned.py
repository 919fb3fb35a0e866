"""The site of an unaligned layer"""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kgen.runtime.swap.calls import _obstacle, _Swap
from kgen.runtime.swap.layers import (
    _has_weight,
    _is_linear,
    _own_forward,
    _sizes,
    _Unfit,
    _weight,
)
from kgen.runtime.swap.sites.site import _Site


@dataclass(frozen=True)
class _Unaligned(_Site):
    """A linear layer whose rows are no multiple of 16 bytes, which slows cuBLAS."""

    @classmethod
    def find(cls, module: Any, itemsize: int) -> _Site | None:
        if not _is_linear(module):
            return None
        sizes = _sizes(module)
        if min(sizes) < 8 or all(size * itemsize % 16 == 0 for size in sizes):
            return None
        if not _has_weight(module):
            raise _Unfit("it has no plain weight")
        return cls("unaligned", _own_forward(module))

    def rows_needed(self, module: Any, width: int) -> int:
        """One layer's own size decides: it gains from 2**37 multiply-adds."""
        return 2**37 // math.prod(_sizes(module))

    def obstacle(self, swap: _Swap, module: Any, *inputs: Any) -> str | None:
        if "parametrizations" in module._modules:
            return "it has a parametrization"
        return _obstacle(swap.dtypes, inputs[0], module.weight, module.bias)

    def fused(self, swap: _Swap, module: Any, *inputs: Any) -> Tensor:
        return swap.kernels[self.kind](inputs[0], _weight(module), module.bias)
