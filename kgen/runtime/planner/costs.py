"""The cost model"""

import functools
import math

from kgen.runtime.planner.problems import _Problem, _Schedule
from kgen.runtime.planner.tiles import _Tile

# The cost model of an H100 under load, fitted to timings of 332 shapes.
_CYCLE_NS = 0.616  # An SM's tensor cores do 2048 multiply-adds in a cycle.
_SHARED_BYTES_PER_CYCLE = 154  # What shared memory gives them and takes from TMA.
_BARRIER_CYCLES = 30.2  # The wait in each step of K.
_POINTER_PACE = 1.05  # A step's time by aligned pointers over that by TMA.
_TWO_WIDTHS_PACE = 1.02  # That of a transposed tile whose blocks have two widths.
_FILL_NS = 1960  # To start a program and fill its pipeline.
_STORE_NS_PER_BYTE = 0.0411
_UNHIDDEN = 0.821  # The part of a store that a persistent tile cannot hide.
_IDLE_TURN = 0.435  # What a missing program still costs, where an SM has room for it.
_MEMORY_BYTES_PER_NS = 3010
_EXTRA_NS = 2180  # A kernel that copies an operand, or that sums split-K's slices.


def _tile_ns(problem: _Problem, tile: _Tile, depth: float) -> float:
    """A step of K waits for the tensor cores or for shared memory."""
    parts, rows, wide, narrow = tile.blocks()
    # Each wgmma reads 64 rows of one operand and its width of the other.
    reads = math.ceil(parts * rows / 64) * (wide + narrow + (128 if narrow else 64))
    shared = 2 * (reads + tile.m + tile.n) / _SHARED_BYTES_PER_CYCLE
    cycles = max(tile.m * tile.n / 2048, shared) * tile.k * problem.passes
    cycles += _BARRIER_CYCLES
    if not tile.tma:
        cycles *= _POINTER_PACE if problem.aligned else 5  # It loads single values.
    if tile.transposed and narrow:
        cycles *= _TWO_WIDTHS_PACE
    if problem.math == "planes" and not tile.tma:
        cycles *= 1.8  # Measured: it splits its operands in registers, in each step.
    store = tile.m * tile.n * problem.epilogue_bytes * _STORE_NS_PER_BYTE
    if tile.persistent:
        store *= _UNHIDDEN
    return math.ceil(depth / tile.k) * cycles * _CYCLE_NS + store


def _cost(problem: _Problem, schedule: _Schedule) -> float:
    """Estimated nanoseconds. A launch waits for its SMs, for memory, or for a mix."""
    (tile, slices, tail), (whole, rest) = schedule, problem.waves(schedule.tile)
    m, n, k = problem.m, problem.n, problem.k
    value_ns = problem.batch * min(problem.itemsize, 4) / _MEMORY_BYTES_PER_NS

    def launch(part: _Tile, tiles: int, slices: int = 1) -> float:
        turns = math.ceil(tiles * slices * tile.n / part.n / problem.gpu.sms)
        fills = 1 if part.persistent else 1 + (turns - 1) / part.per_sm
        work = turns + _IDLE_TURN * (-turns % part.per_sm)
        busy = fills * _FILL_NS + work * _tile_ns(problem, part, k / slices)
        memory = (m * k + k * n + m * n) * value_ns * tiles / (whole + rest)
        return (busy**3 + memory**3) ** (1 / 3) if tiles else 0

    if tail or slices > 1:
        total = launch(tile, whole) + launch(tail or tile, rest, slices)
    else:
        total = launch(tile, whole + rest)
    if slices > 1:  # They are written and read again, in float32.
        total += _EXTRA_NS + rest * slices * tile.m * tile.n * 8 / _MEMORY_BYTES_PER_NS
    traffic = 2 if problem.math == "half" else 2.5  # A copy reads, and writes.
    for copied, rows in zip(problem.copies, (m, n), strict=True):
        if copied and tile.tma:
            total += _EXTRA_NS + traffic * rows * k * value_ns
    return total


@functools.lru_cache(4096, typed=True)
def _cheapest(problem: _Problem, tiles: tuple[_Tile, ...]) -> _Schedule:
    return min(problem.schedules(tiles), key=functools.partial(_cost, problem))
