"""The launches of a product"""

import collections
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from kgen.runtime.launch.arguments import (
    _Argument,
    _in_blocks,
    _is_transposed,
    _Operand,
)
from kgen.runtime.launch.product import _is_worth_tma, _Product
from kgen.runtime.planner.problems import _rounded, _Schedule
from kgen.runtime.planner.tiles import _Tile


class _Kernels(NamedTuple):
    """Those of one product."""

    tiles: Any
    slices: Any = None  # These two serve a split K.
    sums: Any = None
    copy: Any = None  # This realigns an operand,
    planes: Any = None  # and this cuts one in float32 into three of bfloat16.


# A kernel's TILE. With left_t or right_t, TMA brings that operand's blocks transposed.
_TileConstants = collections.namedtuple(
    "_TileConstants",
    "m n k persistent transposed parts rows wide narrow "
    "left_t right_t tma math invariant",
)


def _tile_constants(product: _Product, tile: _Tile, left_t: bool, right_t: bool) -> Any:
    """Each field is a constexpr of its own, since a nested tuple would lose that."""
    sizes = tile.m, tile.n, tile.k, tile.persistent, tile.transposed, *tile.blocks()
    modes = tile.tma, product.problem.math, product.plan.module.is_batch_invariant
    return _TileConstants._make(map(tl.constexpr, (*sizes, left_t, right_t, *modes)))


def _operand_arguments(tile: _Tile, a: _Operand, b: _Operand, prefix: str = "") -> dict:
    _, rows, wide, narrow = tile.blocks()
    left, right = (b.mT, a.mT) if tile.transposed else (a, b)
    second = _in_blocks(right, tile.k, narrow, tile.tma) if narrow else None
    return {
        f"{prefix}left": _in_blocks(left, rows, tile.k, tile.tma),
        f"{prefix}right": _in_blocks(right, tile.k, wide, tile.tma),
        f"{prefix}narrow": second,
    }


def _end_arguments(product: _Product, tile: _Tile) -> dict:
    (_, rows, wide, narrow), strip = tile.blocks(), product.problem.strip(tile)

    def end(name: str, width: int, may_use_tma: bool = True) -> _Argument | None:
        if (x := product.ends[name]) is None or not width:
            return None
        # A small tile's descriptor would cost the host more than it saves the GPU.
        pays = tile.m * tile.n > 8192 or tile.persistent or x.shape[-1] % 16 != 0
        tma = may_use_tma and tile.tma and pays and _is_worth_tma(x)
        block = (width, rows) if tile.transposed else (rows, min(width, strip))
        return _in_blocks(_Operand(name, x), *block, tma)

    # A descriptor has one size of block, so with two sizes only `out` gets descriptors.
    others = {name: end(name, wide, may_use_tma=not narrow) for name in product.ends}
    return others | {"out": end("out", wide), "narrow_out": end("out", narrow)}


def _tile_arguments(product: _Product, tile: _Tile) -> dict:
    a, b, problem = product.a, product.b, product.problem
    left, right = (b.mT, a.mT) if tile.transposed else (a, b)
    flips = [tile.tma and _is_transposed(x.view) for x in (left, right)]
    # Edge tiles may overlap, unless the ending reads a matrix, which may be `out`.
    grain = 0
    if tile.tma and not problem.epilogue_loads:
        grain = 64 if _is_transposed(a.view) else 1  # Loads start on cache lines.
    found = _operand_arguments(tile, a, b) | _end_arguments(product, tile)
    found |= {"TILE": _tile_constants(product, tile, *flips), "GRAIN": grain}
    found |= {"STRIP": problem.strip(tile), **product.arguments}
    found |= product.for_tile(tile)
    if product.adapter:  # It is read as the operands are.
        found |= _operand_arguments(tile, *product.adapter, prefix="lora_")
    return found


def _launch_product(product: _Product, schedule: _Schedule, kernels: _Kernels) -> None:
    """Adds its launches to the plan: any copies, the full waves, and what is left."""
    plan, problem, (tile, slices, tail) = product.plan, product.problem, schedule
    plan.has_copies |= tile.tma and any(problem.copies)
    if tile.tma and problem.copies[0]:
        product.a = product.realign(product, kernels, product.a)
    if tile.tma and problem.copies[1]:
        product.b = product.realign(product, kernels, product.b)
    (*batch, m, n), k = product.ends["out"].shape, product.arguments["K"]
    product.arguments |= {"B": math.prod(batch), "M": m, "N": n}
    product.arguments["PDL"] = plan.gpu.card.has_pdl
    options = dict(plan.gpu.card.options)

    def launch(kernel: Any, part: _Tile, programs: int, **tiles: Any) -> None:
        sizes = {"num_warps": part.warps, "num_stages": part.stages}
        if part.m == 16 and part.per_sm <= 2 and not plan.gpu.is_amd:
            # Or ptxas spills, to make room for programs that will not be there.
            sizes["maxnreg"] = 255
        named = _tile_arguments(product, part) | tiles
        step = plan.launch(kernel, programs, options | sizes, **named)
        if part.tma and problem.math == "tf32":
            step.tf32_operands = 2 if named["narrow"] is None else 3

    def launch_tiles(part: _Tile, first: int, count: int) -> None:
        programs = min(count, plan.gpu.sms * part.per_sm) if part.persistent else count
        pieces = tile.n // part.n
        launch(kernels.tiles, part, programs, first=first, tiles=count, PIECES=pieces)

    # These serve any sizes that round alike. A kernel skips the tiles that it lacks.
    m, n, k = map(_rounded, (m, n, k))
    total = math.prod(batch) * triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n)
    whole = min(total, problem.waves(tile)[0]) if tail or slices > 1 else total
    rest = total - whole
    launch_tiles(tile, 0, whole)
    if tail:
        launch_tiles(tail, whole * tile.n // tail.n, rest * tile.n // tail.n)
    elif rest:
        slice_k = triton.cdiv(k, slices * tile.k) * tile.k
        slices = triton.cdiv(k, slice_k)
        shape = slices * rest * tile.m, tile.n  # A tile for each program, in a column.
        partials = plan.allocate("partials", shape, torch.float32)
        split = {"partials": partials, "first": whole, "tiles": rest}
        launch(kernels.slices, tile, rest * slices, slice_k=slice_k, **split)
        named = product.arguments | product.ends | split
        named |= {"BM": tile.m, "BN": tile.n, "slices": slices}
        plan.launch(kernels.sums, rest * tile.m * tile.n // (16 * 32), options, **named)


def _is_one_launch(product: _Product, schedule: _Schedule) -> bool:
    """Whether its plan will hold nothing but a launch with a program for each tile."""
    tile, slices, tail = schedule
    copies = product.plan.steps or (tile.tma and any(product.problem.copies))
    return not (copies or tile.persistent or tail or slices > 1)
