"""Planning a product whose weight is widened in registers"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kgen.runtime.planner.costs import _EXTRA_NS, _MEMORY_BYTES_PER_NS, _cost
from kgen.runtime.planner.problems import _Problem, _Schedule
from kgen.runtime.planner.tiles import _TILES, _Tile


class _WideningCosts(NamedTuple):
    """The cost model of such tiles on an H100, fitted to timings."""

    widen_ns: float  # An SM's time for a value of the weight,
    input_ns: float  # for one of the input,
    multiply_ns: float  # and for their product.
    scaled_ns: float  # All three, for each product of a tile that scales the weight.
    wait_ns: float  # The wait in each step, which programs on one SM share.
    pointer_pace: float
    fill_ns: float
    bytes_per_ns: float
    sum_ns: float  # The kernel that sums split-K's slices.


class _QuantisedProblem(_Problem):
    """Nothing is copied for it, so `copies` says where TMA cannot be used."""

    weight_bytes: float  # For each value.
    tiles: tuple[_Tile, ...]
    costs: _WideningCosts

    def fitted(self, tiles: Sequence[_Tile]) -> Iterator[_Tile]:
        card = self.gpu.card
        has_tma = card.has_tma and self.k and not any(self.copies)
        for tile in tiles:
            step = int((2 * tile.m + self.weight_bytes * tile.n) * tile.k)
            stages = min(tile.stages, (self.gpu.shared - 2048) // step - 1)
            if stages >= 2 and (has_tma or not tile.tma):
                yield tile._replace(stages=card.stages or stages)

    def schedules(self, tiles: Sequence[_Tile]) -> Iterator[_Schedule]:
        for tile in self.fitted(tiles):
            yield _Schedule(tile)
            whole, rest = self.waves(tile)
            if not whole:
                most = min(self.gpu.sms * tile.per_sm // rest, self.k // (2 * tile.k))
                yield from (_Schedule(tile, s) for s in range(2, most + 1))


def _quantised_cost(problem: _QuantisedProblem, schedule: _Schedule) -> float:
    """Estimated nanoseconds: it waits for its SMs, for memory, or for a mix."""
    (tile, slices, _), costs = schedule, problem.costs
    programs = sum(problem.waves(tile)) * slices
    turns = math.ceil(programs / problem.gpu.sms)
    step = (
        tile.n * (costs.widen_ns + tile.m * costs.multiply_ns) + tile.m * costs.input_ns
    )
    if tile.m > 128:  # It has a K loop of its own.
        step = tile.m * tile.n * costs.scaled_ns
    elif problem.m > 128:  # Measured: under such a load the clock falls.
        step *= 1.25
    step *= tile.k * (1 if tile.tma else costs.pointer_pace)
    step = turns * step + math.ceil(turns / tile.per_sm) * costs.wait_ns
    busy = math.ceil(problem.k / slices / tile.k) * step
    memory = problem.n * problem.k * problem.weight_bytes / costs.bytes_per_ns
    total = costs.fill_ns + (busy**4 + memory**4) ** (1 / 4)
    if slices > 1:  # They are written and read again, in float32.
        total += costs.sum_ns + programs * tile.m * tile.n * 8 / _MEMORY_BYTES_PER_NS
    return total


@functools.lru_cache(4096, typed=True)
def _cheapest_quantised(problem: _QuantisedProblem, wide: _Problem) -> _Schedule | None:
    """None where it is faster to widen the weight in memory first."""
    if wide.m > 512:  # From here on, the tensor cores have no time to spare.
        return None
    cost = functools.partial(_quantised_cost, problem)
    best = min(
        problem.schedules(problem.trusted(problem.tiles)), key=cost, default=None
    )
    moved = wide.n * wide.k * (problem.weight_bytes + 2)
    widening = _EXTRA_NS + moved / _MEMORY_BYTES_PER_NS
    product = min(_cost(wide, each) for each in wide.schedules(wide.trusted(_TILES)))
    return best if best and cost(best) < widening + product else None


class _BytesProblem(_QuantisedProblem):
    """For fp8 and int8."""

    weight_bytes = 1
    tiles = (
        #       m    n    k  warps stages per_sm tma    persistent transposed
        _Tile( 16,  64, 128, 4,    3,     5,     True,  False,     True),
        _Tile( 16,  64, 256, 4,    3,     3,     True,  False,     True),
        _Tile( 32,  64, 128, 4,    4,     3,     True,  False,     True),
        _Tile( 64,  64, 128, 4,    5,     2,     True,  False,     True),
        _Tile(128,  64, 128, 4,    3,     2,     True,  False,     True),
        _Tile(256,  64,  64, 4,    3,     2,     True,  False,     True),
        _Tile( 16,  64, 128, 4,    4,     5,     False, False,     True),
        _Tile( 32,  64, 128, 4,    4,     4,     False, False,     True),
        _Tile( 64,  64, 128, 4,    3,     2,     False, False,     True),
    )  # fmt: skip
    costs = _WideningCosts(
        widen_ns=0.0153, input_ns=0.00415, multiply_ns=0.000109, scaled_ns=0.00026,
        wait_ns=286, pointer_pace=1.18, fill_ns=2420, bytes_per_ns=2920, sum_ns=1360,
    )  # fmt: skip


class _NibblesProblem(_QuantisedProblem):
    """For int4."""

    weight_bytes = 0.5
    tiles = (
        #       m    n    k  warps stages per_sm tma    persistent transposed
        _Tile( 16,  64, 256, 4,    3,     5,     True,  False,     True),
        _Tile( 16, 128, 128, 4,    4,     3,     True,  False,     True),
        _Tile( 32, 128, 128, 8,    4,     2,     True,  False,     True),
        _Tile( 64, 128, 128, 8,    3,     2,     True,  False,     True),
        _Tile(256,  64,  64, 4,    3,     2,     True,  False,     True),
        _Tile( 16,  64, 128, 4,    4,     5,     False, False,     True),
        _Tile( 32,  64, 128, 4,    4,     4,     False, False,     True),
        _Tile( 64, 128, 128, 8,    3,     1,     False, False,     True),
    )  # fmt: skip
    costs = _WideningCosts(
        widen_ns=0.00507, input_ns=0.0108, multiply_ns=0.000303, scaled_ns=0.00031,
        wait_ns=257, pointer_pace=1.17, fill_ns=2870, bytes_per_ns=2740, sum_ns=685,
    )  # fmt: skip


class _TableProblem(_QuantisedProblem):
    """For nf4."""

    weight_bytes = 0.5
    tiles = (
        #       m    n    k  warps stages per_sm tma    persistent transposed
        _Tile( 16, 128, 128, 4,    4,     3,     True,  False,     True),
        _Tile( 32,  64, 128, 4,    4,     4,     True,  False,     True),
        _Tile( 64,  64, 128, 4,    3,     3,     True,  False,     True),
        _Tile( 16,  64, 128, 4,    4,     5,     False, False,     True),
        _Tile( 32,  64, 128, 4,    4,     4,     False, False,     True),
        _Tile( 64,  64, 128, 4,    3,     2,     False, False,     True),
    )  # fmt: skip
    costs = _WideningCosts(
        widen_ns=0.0332, input_ns=0, multiply_ns=0.000297, scaled_ns=0.00031,
        wait_ns=285, pointer_pace=1.01, fill_ns=2840, bytes_per_ns=2740, sum_ns=738,
    )  # fmt: skip
