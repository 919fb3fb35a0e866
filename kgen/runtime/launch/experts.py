"""The operands of a product of experts"""

from typing import Any

import triton
from torch import Tensor

from kgen.runtime.launch.arguments import (
    _Argument,
    _ByPointer,
    _ByTma,
    _in_blocks,
    _is_transposed,
    _Operand,
    _tma_can_load,
)
from kgen.runtime.launch.groups import _by_groups, _Groups
from kgen.runtime.launch.plan import _Plan
from kgen.runtime.launch.product import _Product
from kgen.runtime.planner.tiles import _Tile


def _gate_halves(b: Tensor) -> Tensor:
    """(G, K, 2I) as (G, 2, I, K). One load takes both halves, if they are rows."""
    return b.mT.unflatten(1, (2, b.shape[2] // 2))


def _alone_on_an_sm(product: _Product) -> None:
    """Gathered rows take one more buffer, so two large programs do not fit an SM."""
    product.tiles = tuple(x for x in product.tiles if not (x.tma and x.per_sm > 1))


class _ExpertProduct(_Groups):
    """a @ b + low @ lora, where the last two are an adapter's, or else None."""

    def __init__(
        self, plan: _Plan, a: Tensor, b: Tensor, low: Any, lora: Any, offs: Tensor,
        sources: Any = None, in_halves: bool = False,
    ) -> None:  # fmt: skip
        """`sources` picks the rows of `a`. `in_halves` has a tile take both of b's."""
        super().__init__(plan, a, b, offs, len(a if sources is None else sources))
        self.low, self.lora = low, lora
        self.gathers, self.in_halves = sources is not None, in_halves

    def describe(self, ends: dict[str, Any], itemsize: int) -> _Product:
        product = super().describe(ends, itemsize)
        copies_a, copies_b = product.problem.copies
        if self.in_halves:
            copies_a, copies_b = False, not _tma_can_load(_gate_halves(self.b))
        if self.lora is not None:  # Its descriptor takes the place of b's.
            rows = self.lora.mT if _is_transposed(self.b) else self.lora
            is_alike = _is_transposed(self.lora) == _is_transposed(self.b)
            copies_b = copies_b or not (is_alike and _tma_can_load(rows))
        product.problem = product.problem._replace(copies=(copies_a, copies_b))
        if self.gathers and self.lora is not None:
            _alone_on_an_sm(product)
        return product

    def left(self, name: str, x: Tensor, tile: _Tile) -> _Argument:
        if tile.tma and not self.gathers:  # TMA cannot gather.
            return _by_groups(name, x, tile.m, tile.k)
        return _ByPointer(name, x)

    def right(self, name: str, x: Tensor, tile: _Tile) -> _Argument:
        if tile.tma and self.in_halves:
            halves, block = _gate_halves(x), [1, 2, tile.n // 2, tile.k]
            return _ByTma(name, halves.shape, halves.stride(), block)
        return _in_blocks(_Operand(name, x), tile.k, tile.n, tile.tma)

    def operands(self, tile: _Tile) -> dict[str, Any]:
        found: dict[str, Any] = {"low": None, "lora": None, "FIRST_K": 0}
        found["left"] = self.left("a", self.a, tile)
        found["right"] = self.right("b", self.b, tile)
        if self.lora is not None:  # Its steps of K lie before 0.
            found["low"] = self.left("low", self.low, tile)
            found["lora"] = self.right("lora", self.lora, tile)
            found["FIRST_K"] = -triton.cdiv(self.low.shape[1], tile.k) * tile.k
        return found
