"""The cost model"""

import functools
import math

from kgen.runtime.planner.problems import _Problem, _Schedule
from kgen.runtime.planner.tiles import _PACES, _Tile

_MEMORY_BYTES_PER_NS = 3500  # Between an H100's and an H200's.
_POINTER_PACE = 1.05  # A step's time by aligned pointers over that by TMA.
# In a long launch the card is at its power limit, and a tile pays for what it loads.
_LONG_NS, _POWER_OF_LOADS = 100_000, 0.12

# The cost model of a Hopper card under load, fitted to timings of 500 shapes.
_CYCLE_NS = 0.704  # An SM's tensor cores do 2048 multiply-adds in a cycle.
_SHARED_BYTES_PER_CYCLE = 155  # What shared memory gives them and takes from TMA.
_HALF_LINES = 1.39  # What a load costs if it takes only parts of cache lines.
_FILL_NS = 1580  # To start a program and fill its pipeline,
_PERSISTENT_FILL_NS = 2890  # and the same for one that takes many tiles.
_STORE_NS_PER_BYTE = 0.0462
_PERSISTENT_STORE = 0.625  # The part of a store that the next tile's loads do not hide,
_SHARED_SM_STORE = 0.411  # and the part that another program on the SM does not.
_IDLE_TURN = 0.472  # What a missing program still costs, where an SM has room for it.
_DRIFT = 0.11  # In a long launch, programs that share an SM drift apart in the cache.
_TAIL_NS = 307  # A second launch for the last wave, beyond its own fill.
_EXTRA_NS = 1990  # A kernel that copies an operand, or that sums split-K's slices.
_PARTIAL_BYTES_PER_NS = 3050  # Those slices are written and read again, in float32.

# Whatever its stages, which depend on the room that an ending leaves.
_PACE_OF_TILE = {tile[:4] + tile[5:]: pace for tile, pace in _PACES.items()}


def _tile_ns(problem: _Problem, tile: _Tile, steps: int) -> float:
    """A step of K waits for the tensor cores or for shared memory."""
    parts, rows, wide, narrow = tile.blocks()
    # Each wgmma reads 64 rows of one operand and its width of the other.
    reads = math.ceil(parts * rows / 64) * (wide + narrow + (128 if narrow else 64))
    loads, is_short = 0.0, tile.k * problem.itemsize < 128
    for size, lines in zip(tile[:2], problem.lines, strict=True):
        # Such tiles start in the middle of a line that runs across K.
        is_ragged = size > 64 and size * problem.itemsize % 128 != 0
        is_cut = {"along k": is_short, "across k": is_ragged, "straddled": True}[lines]
        loads += size * (_HALF_LINES if is_cut else 1)
    shared = 2 * (reads + loads) / _SHARED_BYTES_PER_CYCLE
    cycles = max(tile.m * tile.n / 2048, shared) * tile.k * problem.passes
    if not tile.tma:
        cycles *= _POINTER_PACE if problem.aligned else 5  # It loads single values.
    if problem.math == "planes" and not tile.tma:
        cycles *= 1.8  # Measured: it splits its operands in registers, in each step.
    store = tile.m * tile.n * problem.epilogue_bytes * _STORE_NS_PER_BYTE
    if tile.persistent:
        store *= _PERSISTENT_STORE
    if tile.per_sm > 1:
        store *= _SHARED_SM_STORE
    pace = _PACE_OF_TILE.get(tile[:4] + tile[5:], 1)
    return pace * (steps * cycles * _CYCLE_NS + store)


def _busy_ns(problem: _Problem, tile: _Tile, programs: float, depth: float) -> float:
    """The time of the busiest SM."""
    turns, steps = math.ceil(programs / problem.gpu.sms), math.ceil(depth / tile.k)
    work = turns + _IDLE_TURN * (-turns % tile.per_sm)
    fills = _FILL_NS * (1 + (turns - 1) / tile.per_sm)
    fills = _PERSISTENT_FILL_NS if tile.persistent else fills
    busy = fills + work * _tile_ns(problem, tile, steps)
    waste = _POWER_OF_LOADS * (64 / tile.m + 64 / tile.n) + _DRIFT * (tile.per_sm > 1)
    return busy * (1 + waste * min(busy / _LONG_NS, 1) ** 2)


def _cost(problem: _Problem, schedule: _Schedule) -> float:
    """Estimated nanoseconds. A launch waits for its SMs, for memory, or for a mix."""
    (tile, slices, tail), (whole, rest) = schedule, problem.waves(schedule.tile)
    m, n, k = problem.m, problem.n, problem.k
    value_ns = problem.batch * min(problem.itemsize, 4) / _MEMORY_BYTES_PER_NS

    def launch(part: _Tile, tiles: int, slices: int = 1) -> float:
        busy = _busy_ns(problem, part, tiles * slices * tile.n / part.n, k / slices)
        memory = (m * k + k * n + m * n) * value_ns * tiles / (whole + rest)
        return (busy**3 + memory**3) ** (1 / 3) if tiles else 0

    if tail or slices > 1:
        total = launch(tile, whole) + launch(tail or tile, rest, slices)
    else:
        total = launch(tile, whole + rest)
    if tail:
        total += _TAIL_NS
    if slices > 1:
        total += _EXTRA_NS + rest * slices * tile.m * tile.n * 8 / _PARTIAL_BYTES_PER_NS
    traffic = 2 if problem.math == "half" else 2.5  # A copy reads, and writes.
    for copied, rows in zip(problem.copies, (m, n), strict=True):
        if copied and tile.tma:
            total += _EXTRA_NS + traffic * rows * k * value_ns
    return total


@functools.lru_cache(4096, typed=True)
def _cheapest(problem: _Problem, tiles: tuple[_Tile, ...]) -> _Schedule:
    schedules = problem.schedules(problem.trusted(tiles))
    return min(schedules, key=functools.partial(_cost, problem))
