"""The K loop for a quantised weight"""

import triton
import triton.language as tl

from kgen.runtime.kernels.matrices import _load, _store


@triton.jit
def _load_scales(scale, n, group, ROWS, GROUPS, SCALES):
    """The scales of some rows and groups of the weight, with zeros past its edges."""
    base, height, width, row_stride, col_stride = scale[:5]
    rows = (n + tl.arange(0, ROWS)[:, None]) // SCALES.height
    cols = group + tl.arange(0, GROUPS)[None, :]
    inside = (rows < height) & (cols < width)
    rows, cols = rows.to(tl.int64), cols.to(tl.int64)
    scales = tl.load(base + rows * row_stride + cols * col_stride, inside, 0)
    if len(scale) > 5:  # They are indices into a table, and each 256 have a factor.
        table, factors, offset = scale[5:]
        factor = tl.load(factors + (rows * width + cols >> 8), inside, 0)
        # Rounded before the offset is added, as bitsandbytes does it.
        scales = tl.fma(tl.load(table + scales.to(tl.int32)), factor, 0.0)
        scales = tl.where(inside, scales + tl.load(offset).to(tl.float32), 0)
    return scales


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


@triton.jit
def _multiply_scaled(input, weight, scale, m, n, start, stop, TILE, SCALES, VALUES):
    """For a tile with no registers left for a group's sums: it scales the weight.

    VALUES gives the weight / SCALES.gain, exactly and in the input's dtype.
    """
    PARTS: tl.constexpr = TILE.k // 32  # No group is narrower than one.
    parts = 32 * tl.arange(0, PARTS)[None, :]
    acc = tl.zeros((TILE.n, TILE.m), tl.float32)
    coming = _load_scales(scale, n, (start + parts) // SCALES.width, TILE.n, 1, SCALES)
    for k in range(start, tl.maximum(stop, start + 1), TILE.k):
        x = _load(input, m, k, TILE.m, TILE.k)
        w = _load(weight, n, k // SCALES.per_item, TILE.n, TILE.k // SCALES.per_item)
        w = VALUES(w, x.dtype, SCALES)
        if not SCALES.by_row:
            scales, groups = coming, (k + TILE.k + parts) // SCALES.width
            coming = _load_scales(scale, n, groups, TILE.n, 1, SCALES)
            if scales.dtype != x.dtype:
                scales = scales.to(tl.float32)
            # In any other shape, the product would pass through shared memory.
            w = (w * SCALES.gain).reshape(TILE.n, PARTS, 32) * scales[:, :, None]
            w = w.to(x.dtype).reshape(TILE.n, TILE.k)
        acc = tl.dot(w, x.T, acc)
        # Any use of the sums waits for wgmma. With none, Triton 3.6 lets the next step
        # overwrite `w` while the tensor cores still read it.
        if SCALES.has_wgmma:
            acc = tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, True, 1)
    if SCALES.by_row:
        acc *= _load_scales(scale, n, 0, TILE.n, 1, SCALES).to(tl.float32) * SCALES.gain
    return (acc.T,)
