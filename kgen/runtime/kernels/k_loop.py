"""The K loop"""

import triton
import triton.language as tl

from kgen.runtime.kernels.matrices import _load


@triton.jit
def _round_to_tf32(x):
    """To nearest even. The tensor core would truncate, which biases every product."""
    bits = x.to(tl.uint32, bitcast=True)
    bits = (bits + 0xFFF + (bits >> 13 & 1)) >> 13 << 13
    # Cut to its top bits, a NaN could turn into inf.
    return tl.where(tl.abs(x) >= 0, bits.to(tl.float32, bitcast=True), float("nan"))


@triton.jit
def _multiply(left, right, narrow, m, n, start, stop, TILE):
    """The blocks of the tile at (m, n), summed over start <= k < stop.

    A descriptor has one size of block, so `narrow` is `right` for the narrow blocks.
    """
    m, n = (n, m) if TILE.transposed else (m, n)
    accs = (tl.zeros((TILE.rows, TILE.wide), tl.float32),) * int(TILE.parts)
    if TILE.narrow:
        accs += (tl.zeros((TILE.rows, TILE.narrow), tl.float32),) * int(TILE.parts)
    # If the loop might not run, ptxas runs an 8-warp tile's wgmma one at a time.
    stop = tl.maximum(stop, start + 1)
    if not TILE.persistent:  # There it would change how Triton flattens the loops.
        tl.assume(stop > start)  # The compiler fears that start + 1 overflows.
    for k in range(start, stop, TILE.k):
        xs, sums = (), ()
        for i in tl.static_range(TILE.parts):
            xs += (_load(left, m + i * TILE.rows, k, TILE.rows, TILE.k, TILE.left_t),)
        ys = (_load(right, k, n, TILE.k, TILE.wide, TILE.right_t),)
        if TILE.narrow:
            ys += (_load(narrow, k, n + TILE.wide, TILE.k, TILE.narrow, TILE.right_t),)
        # Transposing only after all the loads lets them share one barrier.
        xs = [x.T if TILE.left_t else x for x in xs]
        ys = [y.T if TILE.right_t else y for y in ys]
        if TILE.math == "tf32" and not TILE.tma:  # TMA rounds as it loads.
            xs, ys = [_round_to_tf32(x) for x in xs], [_round_to_tf32(y) for y in ys]
        for i in tl.static_range(len(accs)):  # The wide blocks, then the narrow ones.
            x, y = (xs * 2)[i], ys[i // TILE.parts]
            sums += (tl.dot(x, y, accs[i], "tf32" if TILE.math == "tf32" else "ieee"),)
        accs = sums
    return [acc.T if TILE.transposed else acc for acc in accs]
