"""The K loop for 8-bit operands, and their scales

The tensor cores read such operands only along K, so both are (rows, K).
"""

import triton
import triton.language as tl

from kgen.runtime.kernels.matrices import _load, _read
from kgen.runtime.kernels.stacks import _load_pair, _weight_at


@triton.jit
def _sum_bytes(input, weight, other, m, n, start, stop, TILE, PAIR):
    """In int32 for int8. A PAIR has half of a tile's columns from `other`."""
    acc = tl.zeros((TILE.m, TILE.n), tl.int32 if TILE.math == "int8" else tl.float32)
    stop = tl.maximum(stop, start + 1)
    if not TILE.persistent:  # Or ptxas runs an 8-warp tile's wgmma one at a time.
        tl.assume(stop > start)
    for k in range(start, stop, TILE.k):
        x = _load(input, m, k, TILE.m, TILE.k)
        if PAIR:
            y = _load_pair(weight, other, n, k, TILE.n, TILE.k)
        else:
            y = _load(weight, n, k, TILE.n, TILE.k)
        acc = tl.dot(x, y.T, acc, out_dtype=acc.dtype)
    return acc


@triton.jit
def _multiply_bytes(
    input, weight, m, n, start, stop, TILE, SPAN, other=None, PAIR: tl.constexpr = False
):
    """A K that is too long for the tensor cores' own sums is taken SPAN at a time."""
    if SPAN == 0:
        return (_sum_bytes(input, weight, other, m, n, start, stop, TILE, PAIR),)
    else:
        dtype: tl.constexpr = tl.int64 if TILE.math == "int8" else tl.float32
        total = tl.zeros((TILE.m, TILE.n), dtype)
        for k in range(start, stop, SPAN):
            end = k + tl.minimum(stop - k, SPAN)
            total += _sum_bytes(input, weight, other, m, n, k, end, TILE, PAIR)
        return (total,)


@triton.jit
def _multiply_byte_stack(
    input, first_weight, second_weight, third_weight, second_start, third_start, m, n,
    start, stop, TILE, STACKED, SPAN,
):  # fmt: skip
    PAIR: tl.constexpr = STACKED == "pair"
    weight, row = first_weight, n
    if not PAIR:
        others = second_weight, third_weight, second_start, third_start
        weight, row = _weight_at(n, weight, *others)
    return _multiply_bytes(
        input, weight, m, row, start, stop, TILE, SPAN, second_weight, PAIR
    )


@triton.jit
def _load_beside_weight(matrix, n, k, ROWS, COLS, up_start):
    """Of a matrix with a row for each of a weight's. A pair's has an `up_start`."""
    if up_start is None:
        return _load(matrix, n, k, ROWS, COLS)
    else:
        base, height, width, row_stride, _ = matrix
        gates = base, height - up_start, width, row_stride
        return _load_pair(gates, (base + up_start * row_stride,), n, k, ROWS, COLS)


@triton.jit
def _times_scales(sums, m, n, a_scale, b_scale, up_start=None):
    """Each operand has a scale for each of its rows."""
    COLS: tl.constexpr = sums.shape[1]
    of_rows = _read(a_scale, m, n, sums.shape[0], COLS, "row")
    of_columns = _load_beside_weight(b_scale, n, 0, COLS, 1, up_start).reshape(COLS)
    # The weight's scale comes first, so that a huge input does not overflow on the way.
    return sums.to(tl.float32) * of_columns.to(tl.float32)[None, :] * of_rows


@triton.jit
def _plus_adapters(block, m, n, low, thin, up_start):
    """Adds low @ thin.T. It stays wide, and so cannot be a step of the K loop."""
    for r in range(0, low[2], 16):
        lows = _load(low, m, r, block.shape[0], 16)
        thins = _load_beside_weight(thin, n, r, block.shape[1], 16, up_start)
        block = tl.dot(lows, thins.T, block, "ieee")
    return block
