"""An adapter's term"""

import triton
import triton.language as tl

from kgen.runtime.kernels.k_loop import _multiply
from kgen.runtime.kernels.matrices import _load, _store
from kgen.runtime.kernels.tiles import _tile_origin


@triton.jit
def _multiply_adapted(lefts, rights, narrows, rank, m, n, start, stop, TILE):
    """Sums the adapter's term as the first steps of the K loop, which lie before 0.

    Each operand comes with the adapter's matrix. Only a descriptor changes in those
    steps, so the loads stay in their pipeline.
    """
    # Of a split K, only the first slice has them.
    start = tl.where(start == 0, -tl.cdiv(rank, TILE.k) * TILE.k, start)
    tl.assume(start < stop)  # Or ptxas runs an 8-warp tile's wgmma one at a time.
    return _multiply(lefts, rights, narrows, m, n, start, stop, TILE)


@triton.jit(do_not_specialize=["M", "N"])
def _share_kernel(
    x, largest, out, scaling, M, N, BM: tl.constexpr, BN: tl.constexpr, UP: tl.constexpr
):
    """`up` takes as much of `scaling` as float16 has room for, and `low` the rest."""
    m, n = _tile_origin(tl.program_id(0), M, N, BM, BN, BAND=1)
    room = 32768 / tl.load(largest[0]).to(tl.float32)
    share = tl.where(room > 1, tl.minimum(room, tl.abs(scaling)), 1)
    factor = share if UP else scaling / share
    _store(out, m, n, _load(x, m, n, BM, BN).to(tl.float32) * factor)
