"""Moving between a padded batch and the rows of it that count"""

from typing import Any

import torch
from torch import Tensor

_LIVE_ROWS = "swap_live_rows"  # The keyword that a backbone hands on to each block.


class _MovedRows(torch.autograd.Function):
    """Takes rows by `index`. Their gradients return by `back`, so nothing is summed."""

    @staticmethod
    def forward(ctx: Any, index: Tensor, back: Tensor, *tensors: Tensor) -> tuple:
        ctx.back = back
        return tuple(x.flatten(0, 1)[index] for x in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        return None, None, *(x.flatten(0, 1)[ctx.back] for x in grads)


class _LiveRows:
    """The rows that count, as one sequence, and then a few pads.

    The last of those stands for every pad that is left out. Nothing that counts reads
    it, so its values are finite and its gradient is zero, as a pad's are.
    """

    def __init__(self, is_live: Tensor, count: int, first: Any, last: Any) -> None:
        """`first` and `last` are the blocks between which only these rows pass."""
        self.shape, self.first, self.last = is_live.shape, first, last
        order = is_live.flatten().to(torch.uint8).argsort(descending=True, stable=True)
        self.places = order[None, :count]  # Of each row in the batch.
        rows = order.argsort().clamp(max=count - 1)
        self.rows = rows.view(self.shape)  # Of each place.
        self.tables: list[tuple[Tensor, Tensor]] = []  # RoPE's, each before its rows.

    def packed(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """From (B, S, ...) to (1, rows, ...)."""
        return _MovedRows.apply(self.places, self.rows, *tensors)

    def padded(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return _MovedRows.apply(self.rows, self.places, *tensors)

    def padded_heads(self, *tensors: Tensor) -> list[Tensor]:
        """From (1, heads, rows, size) to (B, heads, S, size)."""
        moved = self.padded(*(x.transpose(1, 2) for x in tensors))
        return [x.transpose(1, 2) for x in moved]

    def table(self, whole: Tensor) -> Tensor:
        for known, rows in self.tables:
            if known is whole:
                return rows
        rows = whole.expand(*self.shape, -1).flatten(0, 1)[self.places]
        self.tables.append((whole, rows))
        return rows
