"""Fewer kernels for rows that keep changing

Batches that are padded to their longest, or have no pads, bring another number of
rows in each step. Were each given its best tiles, a model would need some fifty
kernels, and a run would keep stopping to compile them. Two tiles serve nearly as
well.
"""

import functools

from kgen.runtime.planner.costs import _cost
from kgen.runtime.planner.problems import _Problem, _rounded, _Schedule
from kgen.runtime.planner.tiles import _Tile

_UNUSUAL_PRICE = 1.15  # By the cost model, the products then take 1 to 3% longer.


def _may_keep_changing(rows: int) -> bool:
    """A batch of a fixed size is almost always a multiple of 1024."""
    return rows > 1024 and _rounded(rows) % 1024 != 0


def _is_usual(tile: _Tile) -> bool:
    return tile.persistent and tile.per_sm == 1


@functools.lru_cache(4096, typed=True)
def _cheapest_usual(problem: _Problem, tiles: tuple[_Tile, ...]) -> _Schedule:
    def price(schedule: _Schedule) -> float:
        tile, _, tail = schedule
        is_usual = _is_usual(tile) and _is_usual(tail or tile)
        return _cost(problem, schedule) * (1 if is_usual else _UNUSUAL_PRICE)

    return min(problem.schedules(problem.trusted(tiles)), key=price)
