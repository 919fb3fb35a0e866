"""The K loop for float32

A float32 is the sum of three bfloat16 planes, which the tensor cores can multiply.
"""

import triton
import triton.language as tl

from kgen.runtime.kernels.k_loop import _multiply
from kgen.runtime.kernels.matrices import _load, _pick, _store
from kgen.runtime.kernels.tiles import _batched_origin, _tile_origin


@triton.jit
def _split(x):
    """Three bfloat16 planes that add up to x, or a NaN among them where none can."""
    # Under 2**-110 the last plane would be subnormal. A huge value gives inf - inf.
    x = tl.where((x != 0) & (tl.abs(x) < 2.0**-110), float("nan"), x)
    high = x.to(tl.bfloat16)
    rest = x - high.to(tl.float32)
    middle = rest.to(tl.bfloat16)
    return high, middle, (rest - middle.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def _load_planes(matrix, raw, row, col, ROWS, COLS, T, TMA):
    """Pointers read the raw values. For TMA, an earlier kernel has split them."""
    if not TMA:
        return _split(_load(raw, row, col, ROWS, COLS))
    elif isinstance(matrix, tl.tensor_descriptor):
        planes = (matrix, 0), (matrix, 1), (matrix, 2)
        return [_load(plane, row, col, ROWS, COLS, T) for plane in planes]
    else:
        batch, z = matrix
        first = 3 * z % batch.shape[0]  # An expanded matrix was split only once.
        planes = (batch, first), (batch, first + 1), (batch, first + 2)
        return [_load(plane, row, col, ROWS, COLS, T) for plane in planes]


@triton.jit
def _multiply_planes(left, right, raw_a, raw_b, m, n, start, stop, TILE):
    """A float32 tile from the six largest products of the operands' planes."""
    acc = tl.zeros((TILE.m, TILE.n), tl.float32)
    large, small = acc, acc
    for k in range(start, stop, TILE.k):
        xs = _load_planes(left, raw_a, m, k, TILE.m, TILE.k, TILE.left_t, TILE.tma)
        ys = _load_planes(right, raw_b, k, n, TILE.k, TILE.n, TILE.right_t, TILE.tma)
        xs = [x.T if TILE.left_t else x for x in xs]
        ys = [y.T if TILE.right_t else y for y in ys]
        small = tl.dot(xs[1], ys[1], tl.dot(xs[0], ys[2], tl.dot(xs[2], ys[0], small)))
        small = tl.dot(xs[0], ys[1], tl.dot(xs[1], ys[0], small))
        # The tensor core's own sum truncates, so the large terms are summed out here.
        # Doing so a step late lets the last products run while the next loads start.
        acc += large
        large = tl.dot(xs[0], ys[0])
    acc += large + small
    # A value that the planes cannot hold has left a NaN: do that tile again, exactly.
    if tl.sum(acc * 0) != 0:
        exact = tl.zeros((TILE.m, TILE.n), tl.float32)
        for k in range(start, stop, 16):
            x = _load(raw_a, m, k, TILE.m, 16)
            y = _load(raw_b, k, n, 16, TILE.n)
            exact = tl.dot(x, y, exact, input_precision="ieee")
        # In a batch-invariant module, the other rows must keep their bits.
        acc = tl.where(acc * 0 == 0, acc, exact) if TILE.invariant else exact
    return (acc,)


@triton.jit
def _multiply_float32(left, right, narrow, raw_a, raw_b, m, n, start, stop, TILE):
    if TILE.math == "planes":
        return _multiply_planes(left, right, raw_a, raw_b, m, n, start, stop, TILE)
    else:
        return _multiply(left, right, narrow, m, n, start, stop, TILE)


@triton.jit
def _split_kernel(source, target, M, N, BM: tl.constexpr, BN: tl.constexpr):
    """Writes an operand's three planes."""
    m, n = _tile_origin(tl.program_id(0), M, N, BM, BN, BAND=1)
    planes = _split(_load(source, m, n, BM, BN))
    for i in tl.static_range(3):
        _store(_pick(target, i), m, n, planes[i])


@triton.jit
def _split_batch_kernel(source, target, M, N, BM: tl.constexpr, BN: tl.constexpr):
    """Writes three planes for each of an operand's matrices."""
    z, m, n = _batched_origin(tl.program_id(0), M, N, BM, BN, BAND=1)
    planes = _split(_load(_pick(source, z), m, n, BM, BN))
    for i in tl.static_range(3):
        _store(_pick(target, 3 * z + i), m, n, planes[i])
