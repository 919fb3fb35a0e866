"""The K loop for a quantised weight"""

import triton
import triton.language as tl

from kgen.runtime.kernels.matrices import _load, _store


@triton.jit
def _load_scales(scale, n, group, ROWS, GROUPS, SCALES):
    """The scales of some rows and groups of the weight, with zeros past its edges."""
    base, height, width, row_stride, col_stride = scale
    rows = (n + tl.arange(0, ROWS)[:, None]) // SCALES.height
    cols = group + tl.arange(0, GROUPS)[None, :]
    pointers = base + rows.to(tl.int64) * row_stride + cols.to(tl.int64) * col_stride
    return tl.load(pointers, (rows < height) & (cols < width), 0)


@triton.jit
def _put_widened(values, m, n, wide, scale, BM, BN, SCALES):
    """Stores a block of weight * scale, computed in float32 and rounded once."""
    GROUPS: tl.constexpr = (BN + SCALES.width - 1) // SCALES.width
    scales = _load_scales(scale, m, n // SCALES.width, BM, GROUPS, SCALES)[:, :, None]
    values = values.reshape(BM, GROUPS, BN // GROUPS) * scales.to(tl.float32)
    _store(wide, m, n, values.reshape(BM, BN))


@triton.jit
def _from_bits(bits, dtype, ZERO, UNIT=1):
    """(bits / UNIT - ZERO) / 512 for bits under 256, in one exact multiply-add.

    The 256 smallest floats are evenly spaced, so as a float, `bits` is that many times
    the smallest: 2**-24 in float16, and 2**-133 in bfloat16. A GPU keeps subnormals.
    """
    x = bits.to(tl.int16).to(dtype, bitcast=True)
    return x * ((2.0**15 if dtype == tl.float16 else 2.0**124) / UNIT) - ZERO / 512


@triton.jit
def _multiply_quantised(input, weight, scale, m, n, start, stop, TILE, SCALES, DOT):
    """Widens the weight in registers, and scales each group's sums in float32.

    DOT gives weight @ input.T / SCALES.gain. The tile is computed as its transpose,
    since wgmma takes only its first operand from registers.
    """
    WIDTH: tl.constexpr = SCALES.width
    ITEMS: tl.constexpr = WIDTH // SCALES.per_item
    GROUPS: tl.constexpr = TILE.k // WIDTH
    acc, first = tl.zeros((TILE.n, TILE.m), tl.float32), start // TILE.k
    coming = ()  # Triton does not pipeline a load as small as a scale's.
    for i in tl.static_range(GROUPS):
        coming += (_load_scales(scale, n, first * GROUPS + i, TILE.n, 1, SCALES),)
    for step in range(first, tl.maximum(tl.cdiv(stop, TILE.k), first + 1)):
        xs, ws, scales, later = (), (), coming, ()
        for i in tl.static_range(GROUPS):
            group = step * GROUPS + i
            xs += (_load(input, m, group * WIDTH, TILE.m, WIDTH),)
            ws += (_load(weight, n, group * ITEMS, TILE.n, ITEMS),)
            later += (_load_scales(scale, n, group + GROUPS, TILE.n, 1, SCALES),)
        coming = later
        for i in tl.static_range(GROUPS):
            acc += DOT(ws[i], xs[i], SCALES) * scales[i].to(tl.float32)
    return (acc.T * SCALES.gain,)
