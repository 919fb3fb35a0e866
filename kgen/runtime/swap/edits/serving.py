"""The swap that a patch's calls belong to"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from kgen.runtime.swap.calls import _UNDONE, _Swap
from kgen.runtime.swap.checkpoints import _repeatable


class _Serving:
    """One call of `swap`, with its arguments."""

    def __init__(
        self, swap: _Swap, where: Callable | None, min_rows: int | None, has_loss: bool
    ) -> None:
        self.swap, self.where = swap, where
        self.min_rows, self.has_loss = min_rows, has_loss
        self.names: Any = weakref.WeakKeyDictionary()  # Of the model's modules.

    def picks(self, module: nn.Module) -> bool:
        return self.where is None or self.where(self.names[module], module)

    def limit(self, measured: int) -> int:
        return measured if self.min_rows is None else self.min_rows

    def lacks(self, kind: str) -> str | None:
        is_there = kind in self.swap.kernels
        return None if is_there else f"swap.py has no module for {kind}"

    def decide(self, owner: Any, kind: str, reason: str | None) -> str | None:
        """Counts a call, and gives why it steps aside. A checkpoint repeats that."""
        if self.swap.is_undone:
            reason = _UNDONE
        if torch.is_grad_enabled():
            reason = _repeatable(owner, reason)
        if reason != _UNDONE:
            self.swap.count(kind, reason)
        return reason
