"""The schedules that are worth trying for a product, the most promising first."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, fields
from itertools import islice, product
from math import log2
from typing import Any
from unittest import mock

from kgen.spec.tuning import BLOCK_SIZES, TILE_HEIGHTS, Schedule, Tile
from kgen.spec.tuning_rules import misfit
from kgen.tune.trial import Task

# How many are taken of the module's own schedules, and of those with tiles that it lacks.
SPACES = {"default": (12, 8), "full": (50, 250)}
LEADERS = 4  # New tiles are tried in the order of their likeness to the planner's best.
MAX_STAGES = 8
SUMS_PER_THREAD = range(8, 201)  # With more than this, registers spill.
SUMS_PER_SM = 51200


def candidates(task: Task, space: str) -> list[Schedule]:
    """Never the planner's own choice."""
    module, problem, gpu = task.module, task.problem, task.gpu
    own_count, new_count = SPACES[space]
    ranked = sorted(module._schedules(problem, gpu), key=lambda s: module._cost(problem, gpu, s))
    seen = set(_storable(task, ranked[:1]))

    def unseen(planned: Any) -> Iterator[Schedule]:
        for schedule in _storable(task, planned):
            if schedule not in seen:
                seen.add(schedule)
                yield schedule

    own = list(islice(unseen(ranked), own_count))
    leaders = list(dict.fromkeys(schedule.tile for schedule in ranked))[:LEADERS]
    tiles = sorted(_new_tiles(task), key=lambda tile: _distance(tile, leaders))
    return own + list(islice(unseen(s for t in tiles for s in _schedules_of(task, t)), new_count))


def _storable(task: Task, planned: Any) -> Iterator[Schedule]:
    """The module's `_Schedule`s as stored ones, less those that its header could not hold."""
    for each in planned:
        with suppress(ValueError):
            tail = _stored(each.tail) if each.tail not in (None, each.tile) else None
            schedule = Schedule(_stored(each.tile), getattr(each, "slices", 1), tail)
            if not misfit(task.job.spec, task.entry(schedule)):
                yield schedule


def _stored(tile: Any) -> Tile:
    return Tile(*(getattr(tile, field.name) for field in fields(Tile)))


def _new_tiles(task: Task) -> Iterator[Any]:
    """Each `_Tile` that fits registers and shared memory, with its most stages and with fewer."""
    module, problem, gpu = task.module, task.problem, task.gpu
    heights, widths, steps = (
        [size for size in sizes if size < 2 * limit or size == sizes[0]]
        for sizes, limit in (
            (TILE_HEIGHTS, problem.m),
            (BLOCK_SIZES[1:], problem.n),
            (BLOCK_SIZES[1:], problem.k),
        )
    )
    for m, n, warps, per_sm in product(heights, widths, (1, 2, 4, 8), (1, 2, 4, 8)):
        sums = m * n * (3 if task.product.math == "planes" else 1)
        if sums // (32 * warps) not in SUMS_PER_THREAD or sums * per_sm > SUMS_PER_SM:
            continue
        if m * n >= 64 * 64 and warps < 4:  # wgmma takes four warps.
            continue
        share = gpu._replace(shared=gpu.shared // per_sm)
        for k, loading in product(steps, ((True, True), (True, False), (False, False))):
            with suppress(ValueError):
                tile = Tile(m, n, k, warps, MAX_STAGES, per_sm, *loading)
                wanted = module._Tile(*astuple(tile), step_ns=0, tile_ns=0)
                for fitted in module._tiles(problem, share, [wanted]):
                    yield fitted
                    if fitted.stages > 3:
                        yield fitted._replace(stages=fitted.stages // 2 + 1)


def _distance(tile: Any, leaders: Sequence[Any]) -> float:
    """About how many halvings and doublings lead to `tile` from one of the best."""
    sizes = ("m", "n", "k", "warps", "stages", "per_sm")
    return min(
        sum(abs(log2(getattr(tile, name) / getattr(leader, name))) for name in sizes)
        + (tile.persistent != leader.persistent)
        + 2 * (tile.tma != leader.tma)
        + (tile.m not in (*BLOCK_SIZES, leader.m))  # It is made of several low blocks.
        + rank / 2
        for rank, leader in enumerate(leaders)
    )


def _schedules_of(task: Task, tile: Any) -> list[Any]:
    """The tile alone, and with the planner's first way to slice it."""
    with mock.patch.object(task.module, "_tiles", lambda *_: [tile]):
        return list(task.module._schedules(task.problem, task.gpu))[:2]
