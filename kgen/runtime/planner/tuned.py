"""Schedules that `kgen tune` has timed"""

from collections.abc import Sequence
from typing import NamedTuple

from kgen.runtime.planner.problems import _coarse, _Problem, _Schedule
from kgen.runtime.planner.tiles import _Tile


class _Tuned(NamedTuple):
    """A kind of product, and what was fastest for it."""

    gpu: tuple[str, int]  # Its architecture and SMs.
    math: str
    layout: str  # Of a and b: N for row-major, T for transposed.
    aligned: bool  # This and what follows is as in _Problem.
    epilogue: tuple[int, bool]  # Its bytes, and whether it loads.
    batch: int
    m: range
    n: int
    k: int
    tile: tuple = ()  # A _Tile's fields. With none, torch's own product runs.
    slices: int = 1
    tail: tuple = ()


def _tuned_row(
    table: Sequence[_Tuned], problem: _Problem, layout: str
) -> _Tuned | None:
    epilogue = problem.epilogue_bytes, problem.epilogue_loads
    kind = problem.gpu[:2], problem.math, layout, problem.aligned, epilogue
    sizes = _coarse(problem.batch, 1), _coarse(problem.n), _coarse(problem.k)
    m = _coarse(problem.m)
    for row in table:
        rounded = _coarse(row.batch, 1), _coarse(row.n), _coarse(row.k)
        if row[: len(kind)] == kind and rounded == sizes and m in row.m:
            return row
    return None


def _tuned_schedule(
    table: Sequence[_Tuned], problem: _Problem, layout: str
) -> _Schedule | None:
    """A row was timed at one M. At another, the last wave may be fuller or absent."""
    row = _tuned_row(table, problem, layout)
    if row is None or not row.tile:
        return None
    wanted = [_Tile(*fields) for fields in (row.tile, row.tail) if fields]
    fitted = list(problem.fitted(wanted))
    if len(fitted) < len(wanted) or not any(problem.schedules(wanted[:1])):
        return None
    tile, *tails = fitted
    whole, rest = problem.waves(tile)
    # No more than one wave of slices, which bounds their scratch memory.
    slices = min(row.slices, problem.gpu.sms * tile.per_sm // rest) if rest else 1
    return _Schedule(tile, slices, tails[0] if tails and whole and rest else None)
