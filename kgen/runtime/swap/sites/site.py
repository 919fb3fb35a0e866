"""What every kind of site has"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from kgen.runtime.swap.calls import _FEW_ROWS, _UNDONE, _has_few_rows, _Swap
from kgen.runtime.swap.checkpoints import _repeatable
from kgen.runtime.swap.layers import _own_forward

_NEW_FORWARD = "its class has a new forward"
_OTHER_ARGUMENTS = "it was called with other arguments"


def _rows_at(width: int, rows_at_2048: int) -> int:
    """The rows from which a model of this width keeps an H100 busy.

    A step with fewer waits for the host, where torch's calls are quicker than these
    kernels'. A row's work grows with the width, and faster once it is mostly products.
    """
    power = 1 if width < 2048 else 1.5
    return round(rows_at_2048 * (2048 / width) ** power)


@dataclass(frozen=True)
class _Site:
    """A module whose work a kernel can do. Equal sites share one compiled graph."""

    kind: str  # Its key in swap.py.
    forward: Callable  # The one that was examined.
    min_rows: int = field(default=0, kw_only=True)

    arguments: ClassVar[int] = 1  # How many a call has.

    @classmethod
    def is_served(cls, kernels: Any) -> bool:
        """Whether to look for it. Without these sites, others serve their parts."""
        return True

    @classmethod
    def find(cls, module: Any, itemsize: int) -> "_Site | None":
        """Changes nothing. Raises _Unfit if the module only looks like such a site."""
        raise NotImplementedError

    def rows_needed(self, module: Any, width: int) -> int:
        """The measured default of min_rows, in a model of this width."""
        raise NotImplementedError

    def obstacle(self, swap: _Swap, module: Any, *inputs: Any) -> str | None:
        """Why this call cannot be fused."""
        raise NotImplementedError

    def fused(self, swap: _Swap, module: Any, *inputs: Any) -> Any:
        raise NotImplementedError

    def call(
        self, owner: "_Owner", module: Any, forward: Callable, args: tuple, kwargs: dict
    ) -> Any:
        """Stands in for the module's `forward`."""
        reason: str | None
        if args and _has_few_rows(args[0], self.min_rows):
            reason = _FEW_ROWS
            if not torch.is_grad_enabled():  # Decoding takes the shortest way.
                owner.count(reason)
                return forward(module, *args, **kwargs)
        elif kwargs or len(args) != self.arguments:
            reason = _OTHER_ARGUMENTS
        elif _own_forward(module) is not self.forward:
            reason = _NEW_FORWARD
        else:
            reason = self.obstacle(owner.swap, module, *args)
        reason = owner.decide(module, reason)
        owner.count(reason)
        if reason:
            return forward(module, *args, **kwargs)
        return self.fused(owner.swap, module, *args)


@dataclass(frozen=True)
class _Owner:
    """Who has swapped a module."""

    site: _Site
    swaps: tuple[_Swap, ...]  # The first, and any that have changed its settings since.

    @property
    def swap(self) -> _Swap:
        return self.swaps[-1]

    @property
    def is_undone(self) -> bool:
        return any(swap.is_undone for swap in self.swaps)

    def decide(self, module: Any, reason: str | None) -> str | None:
        """Why this call steps aside, or None to fuse it."""
        for swap in self.swaps:
            if swap.is_undone:
                reason = _UNDONE
        return _repeatable(module, reason) if torch.is_grad_enabled() else reason

    def count(self, reason: str | None, kind: str | None = None) -> None:
        """A site with two kernels counts the second under that one's `kind`."""
        if reason != _UNDONE:
            for swap in self.swaps:
                swap.count(kind or self.site.kind, reason)
