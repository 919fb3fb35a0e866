"""The schedules that are worth trying for a product, the most promising first."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, product, zip_longest
from math import gcd, log2

from kgen.spec.tuning import BLOCK_SIZES, TILE_HEIGHTS, TILE_WIDTHS, Schedule, Tile
from kgen.spec.weights import WEIGHTS
from kgen.tune.trial import Task

Shape = tuple[int, int, bool]  # A tile's m, n and transposed.

# How many are taken of the module's own schedules, and of those with tiles that it lacks.
SPACES = {"default": (12, 8), "full": (50, 250)}
LEADERS = 4  # New tiles are tried in the order of their likeness to the planner's best.
MAX_STAGES = 8
SUMS_PER_THREAD = range(8, 201)  # With more than this, registers spill.
SUMS_PER_SM = 51200
BARRIER_BYTES = 2048
WGMMA_ROWS = 64


def candidates(task: Task, space: str) -> list[Schedule]:
    """Never the planner's own choice."""
    own_count, new_count = SPACES[space]
    ranked, seen = task.ranked(task.tiles), {task.planned}

    def unseen(schedules: Iterable[Schedule | None]) -> Iterator[Schedule]:
        for schedule in schedules:
            if schedule and schedule not in seen:
                seen.add(schedule)
                yield schedule

    own = list(islice(unseen(ranked), own_count))
    leaders = list(dict.fromkeys(each.tile for each in ranked if each.tile))[:LEADERS]
    tiles = sorted(_new_tiles(task), key=lambda tile: _distance(tile, leaders))
    # The cost model knows which shapes fill a wave, but little of warps, stages or steps of K.
    nearest = {_shape(tile): tile for tile in reversed(tiles)}
    reshaped = task.ranked(*([tile] for tile in nearest.values()))
    leading = {_shape(tile) for tile in leaders}
    similar = (tile for tile in tiles if tile.is_one_block or _shape(tile) in leading)
    varied = (schedule for tile in similar for schedule in task.ranked([tile])[:2])
    new = chain.from_iterable(zip_longest(reshaped, varied))
    return own + list(islice(unseen(new), new_count))


def _shape(tile: Tile) -> Shape:
    return tile.m, tile.n, tile.transposed


def _shapes(task: Task) -> Iterator[Shape]:
    """Several blocks, or a transpose, pay only where they give wgmma its 64 rows."""
    timed = task.product
    for height, width, transposed in product(TILE_HEIGHTS, TILE_WIDTHS, (False, True)):
        m, n = (width, height) if transposed else (height, width)
        one_block = m in BLOCK_SIZES and n in BLOCK_SIZES
        if n < 32 or m >= max(2 * timed.m, 32) or n >= max(2 * timed.n, 48):
            continue
        if timed.math in WEIGHTS:
            if one_block and transposed and n >= WGMMA_ROWS:
                yield m, n, transposed
        elif one_block and not transposed:
            yield m, n, transposed
        elif height % WGMMA_ROWS == 0:
            maths = ("half", "tf32") if one_block else ("half",)
            if timed.math in maths and not (one_block and m >= WGMMA_ROWS):
                yield m, n, transposed


def _new_tiles(task: Task) -> Iterator[Tile]:
    """Each tile that fits registers and shared memory, with its most stages and with fewer."""
    timed = task.product
    steps = [k for k in BLOCK_SIZES[1:] if k < 2 * timed.k or k == BLOCK_SIZES[1]]
    # An fp32 product is offered no TMA where the copies for it would be too large.
    loadings = [(True, True), (True, False)] if any(tile.tma for tile in task.tiles) else []
    loadings += [(False, True), (False, False)]  # Whether by TMA, and whether persistent.
    for (m, n, transposed), warps, per_sm in product(_shapes(task), (1, 2, 4, 8), (1, 2, 4, 8)):
        sums = m * n * (3 if timed.math == "planes" else 2 if timed.math in WEIGHTS else 1)
        if sums // (32 * warps) not in SUMS_PER_THREAD or sums * per_sm > SUMS_PER_SM:
            continue
        if (m * n >= 64 * 64 or transposed) and warps < 4:  # wgmma takes four warps.
            continue
        one_block = m in BLOCK_SIZES and n in BLOCK_SIZES
        if not one_block and gcd(n if transposed else m, 256) < 16 * warps:  # A warp takes 16 rows.
            continue
        # Any other tile is stored in strips, which always fit.
        if transposed and m * n * timed.staged > task.shared // per_sm - BARRIER_BYTES:
            continue
        for k, (tma, persistent) in product(steps, loadings):
            if persistent and not one_block:
                continue
            wanted = Tile(m, n, k, warps, MAX_STAGES, per_sm, tma, persistent, transposed)
            if wanted.suits(timed.math) and (tile := task.fitted(wanted)):
                yield tile
                if tile.stages > 3:
                    yield replace(tile, stages=tile.stages // 2 + 1)


def _distance(tile: Tile, leaders: Sequence[Tile]) -> float:
    """About how many halvings and doublings lead to `tile` from one of the best."""
    sizes = ("m", "n", "k", "warps", "stages", "per_sm")
    return min(
        sum(abs(log2(getattr(tile, name) / getattr(leader, name))) for name in sizes)
        + (tile.persistent != leader.persistent)
        + (tile.transposed != leader.transposed)
        + 2 * (tile.tma != leader.tma)
        + rank / 2
        for rank, leader in enumerate(leaders)
    )
