"""The launches of a product of stacked weights"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.launch.arguments import (
    _Argument,
    _ByTma,
    _Descriptor,
    _in_blocks,
    _Operand,
    _Sizes,
    _tma_can_load,
)
from kgen.runtime.launch.ending import _Ending
from kgen.runtime.launch.product import _describe, _Product
from kgen.runtime.planner.chunks import _padded
from kgen.runtime.planner.problems import _StackProblem
from kgen.runtime.planner.tiles import _FLOAT32_TILES, _TILES, _Tile

_WEIGHT_NAMES = "first_weight", "second_weight", "third_weight"


def _starts(weights: Sequence[Tensor]) -> list[int]:
    """Each weight's first row in their stack, and at last the stack's height."""
    heights = [weight.shape[0] for weight in weights]
    return [0, *itertools.accumulate([*map(_padded, heights[:-1]), heights[-1]])]


class _PairByTma(_ByTma):
    """One descriptor for two weights, of which the second lies later in memory."""

    def rename(self, aliases: dict) -> None:
        super().rename(aliases)
        self.second = aliases["second_weight"]

    def bind(self, values: dict, sizes: _Sizes) -> Any:
        first, second = values[self.name], values[self.second]
        apart = (second.data_ptr() - first.data_ptr()) // first.itemsize
        return _Descriptor(first, (*sizes[:3], apart, *sizes[4:]), self.block)


def _describe_stack(
    ending: _Ending, operands: dict[str, Any], stacked: str, tf32: bool,
    may_use_tma: bool = True, tiles: tuple[_Tile, ...] = _TILES,
) -> _Product:  # fmt: skip
    """input @ stack.T + low @ thin.T or, if stacked along "k", with no transposes."""
    given = [operands[name] for name in _WEIGHT_NAMES if operands[name] is not None]
    input, low = operands["input"], operands.get("low")
    starts, n, k = _starts(given), ending.shape[1], input.shape[1]
    stack = torch.empty(n, k, dtype=input.dtype, device="meta").T
    product = _describe(input, stack.contiguous() if stacked == "k" else stack, ending)

    matrices = [x for x in operands.values() if x is not None]
    by_tma = may_use_tma and input.itemsize <= 2 and all(map(_tma_can_load, matrices))
    is_aligned = all(_tma_can_load(x) and x.stride(0) % 16 == 0 for x in matrices)
    problem = product.problem._replace(copies=(not by_tma,) * 2, aligned=is_aligned)
    if input.dtype == torch.float32:
        is_tf32 = tf32 and not problem.gpu.is_amd
        problem = problem._replace(math="tf32" if is_tf32 else "ieee", itemsize=4)
        tiles = _FLOAT32_TILES
    product.problem, product.is_tunable = _StackProblem(*problem), False
    if stacked != "pair":  # No tile or step of K may lie in two weights.
        tiles = tuple(
            tile
            for tile in tiles
            if not any(start % getattr(tile, stacked) for start in starts[:-1])
        )
    product.tiles = tiles
    if len(given) > 1 and stacked != "k":  # So an edge tile must stay where it is.
        product.arguments["GRAIN"] = 0

    def read(name: str, x: Tensor | None, tile: _Tile) -> _Argument | None:
        if x is None:
            return None
        if name in ("input", "low"):
            return _in_blocks(_Operand(name, x), tile.m, tile.k, tile.tma)
        if stacked == "k":
            return _in_blocks(_Operand(name, x), tile.k, tile.n, tile.tma)
        if stacked == "n" or not tile.tma:
            return _in_blocks(_Operand(name, x), tile.n, tile.k, tile.tma)
        if name == "second_weight":
            return None
        shape, block = (2, len(given[0]), x.shape[1]), [2, tile.n // 2, tile.k]
        if name == "thin":
            return _ByTma(name, shape, (starts[1] * x.stride(0), *x.stride()), block)
        return _PairByTma(name, shape, (0, *x.stride()), block)

    product.for_tile = lambda tile: {
        name: read(name, x, tile) for name, x in operands.items()
    }
    second_start, third_start, *_ = *starts[1:-1], None, None
    product.arguments |= {"second_start": second_start, "third_start": third_start}
    product.arguments["rank"] = None if low is None else low.shape[1]
    product.arguments["STACKED"] = stacked
    return product
