"""Quantising an operand to 8 bits

Each row of the copy gets one scale, which takes its largest magnitude to that of the
format. If MATH.rotates, each 64 values are first multiplied by a Hadamard matrix,
which spreads an outlier over all of them. The matrix is orthogonal and both operands
get it, so their product stays the same.

In the input's gradient, the layers of a stack share each scale, and int8 would lose a
layer whose weight is far smaller than another's. So each weight is divided by its
size, and its result's gradient is multiplied by that.
"""

import triton
import triton.language as tl

from kgen.runtime.kernels.matrices import _load, _read, _store
from kgen.runtime.kernels.norms import _unit_rows, _with_gain
from kgen.runtime.kernels.stacks import _weight_at


@triton.jit
def _hadamard(dtype):
    """An entry is negative if its row and its column share an odd number of bits."""
    shared = tl.arange(0, 64)[:, None] & tl.arange(0, 64)[None, :]
    is_odd = 0x96 >> ((shared ^ shared >> 3) & 7) & 1  # 0x96 has those of 0 to 7.
    return tl.where(is_odd != 0, -0.125, 0.125).to(dtype)


@triton.jit
def _spread(block, MATH):
    """The values to quantise, in float32."""
    if MATH.rotates:
        if block.dtype == tl.float32:  # That rounds far less than 8 bits will.
            block = block.to(tl.bfloat16)
        groups = block.reshape(block.shape[0] * block.shape[1] // 64, 64)
        return tl.dot(groups, _hadamard(block.dtype)).reshape(block.shape)
    else:
        return block.to(tl.float32)


@triton.jit
def _magnitudes(block):
    """As integers, among which NaN is the largest. A maximum of floats drops it."""
    return block.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _row_scales(magnitudes, MATH):
    """That of a row with inf or NaN is NaN, and so are all of that row's results."""
    peak = tl.max(magnitudes, 1, keep_dims=True).to(tl.float32, bitcast=True)
    return tl.maximum(peak / MATH.largest, 2.0**-126) + peak * 0


@triton.jit
def _put_quantised(block, m, k, out, scales):
    block *= 1 / scales
    if out[0].dtype.element_ty == tl.int8:
        # Adding 1.5 * 2**23 rounds to nearest, and leaves the integer in the low bits.
        block = (block + 12582912.0).to(tl.int32, bitcast=True)
    _store(out, m, k, block)


@triton.jit
def _times_sizes(block, k, sizes, second_start, third_start):
    """For the gradient of a stack, whose layers start at these columns."""
    if sizes is not None:
        GROUPS: tl.constexpr = block.shape[1] // 64
        starts = k + 64 * tl.arange(0, GROUPS)
        layers = (starts >= second_start).to(tl.int32)
        if third_start is not None:
            layers += starts >= third_start
        factors = tl.load(sizes[0] + layers)[None, :, None]
        groups = block.reshape(block.shape[0], GROUPS, 64)
        block = (groups * factors).reshape(block.shape)
    return block


@triton.jit
def _quantise_rows_kernel(
    first, second, third, second_start, third_start, sizes, out, scale,
    ROWS: tl.constexpr, COLS: tl.constexpr, LONG: tl.constexpr, MATH: tl.constexpr,
):  # fmt: skip
    """A program holds whole rows. Of LONG ones, it reads all but the start twice."""
    m = tl.program_id(0) * ROWS
    x, row = _weight_at(m, first, second, third, second_start, third_start)
    block = _spread(_load(x, row, 0, ROWS, COLS), MATH)
    block = _times_sizes(block, 0, sizes, second_start, third_start)
    largest = tl.max(_magnitudes(block), 1, keep_dims=True)
    if LONG:
        for k in range(COLS, x[2], COLS):
            further = _spread(_load(x, row, k, ROWS, COLS), MATH)
            further = _times_sizes(further, k, sizes, second_start, third_start)
            peak = tl.max(_magnitudes(further), 1, keep_dims=True)
            largest = tl.maximum(largest, peak)
    scales = _row_scales(largest, MATH)
    _store(scale, m, 0, scales)
    _put_quantised(block, m, 0, out, scales)
    if LONG:
        for k in range(COLS, x[2], COLS):
            further = _spread(_load(x, row, k, ROWS, COLS), MATH)
            further = _times_sizes(further, k, sizes, second_start, third_start)
            _put_quantised(further, m, k, out, scales)


@triton.jit
def _quantise_normed_kernel(
    x, weight, bias, normed, out, scale, eps, offset, ROWS: tl.constexpr,
    COLS: tl.constexpr, CENTERED: tl.constexpr, DTYPE: tl.constexpr, MATH: tl.constexpr,
):  # fmt: skip
    """Norms rows on the way. `normed` gets them in DTYPE, for adapters to read."""
    m = tl.program_id(0) * ROWS
    unit, _ = _unit_rows(x, m, eps, ROWS, COLS, CENTERED)
    gain = _read(weight, 0, 0, 1, COLS, "full") + offset
    block = _with_gain(unit, gain, bias).to(DTYPE)
    if normed is not None:
        _store(normed, m, 0, block)
    block = _spread(block, MATH)
    scales = _row_scales(_magnitudes(block), MATH)
    _store(scale, m, 0, scales)
    _put_quantised(block, m, 0, out, scales)


@triton.jit
def _part_of_columns(first, second, third, parts, ROWS):
    """A program takes ROWS columns of one matrix, and one of their `parts`.

    Returns that matrix, its number, the first column, the part's number among those of
    all the matrices, and its range of rows.
    """
    count: tl.constexpr = 1 + (second is not None) + (third is not None)
    band, part = tl.program_id(0) // (count * parts), tl.program_id(0) % (count * parts)
    x, _ = _weight_at(part // parts, first, second, third, 1, 2)
    depth = tl.cdiv(x[1], 64 * parts) * 64
    start = part % parts * depth
    return x, part // parts, band * ROWS, part, start, tl.minimum(start + depth, x[1])


@triton.jit(do_not_specialize=["parts"])
def _column_peaks_kernel(
    first, second, third, peaks, parts, ROWS: tl.constexpr, MATH: tl.constexpr
):
    """Finds the largest magnitude in each part of each column."""
    x, _, m, part, start, stop = _part_of_columns(first, second, third, parts, ROWS)
    largest = tl.zeros((ROWS, 64), tl.int32)
    for k in tl.range(start, stop, 64, num_stages=3):
        block = _spread(_load(x, k, m, 64, ROWS).T, MATH)
        largest = tl.maximum(largest, _magnitudes(block))
    peak = tl.max(largest, 1, keep_dims=True)
    _store(peaks, m, part, peak.to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize=["parts"])
def _layer_sizes_kernel(peaks, sizes, parts, ROWS: tl.constexpr, PARTS: tl.constexpr):
    """A layer's size is the mean of its columns' peaks."""
    layer = tl.program_id(0)
    base, height, _, row_stride, _ = peaks
    own = base + layer * parts, height, parts, row_stride, 1
    total = tl.zeros((ROWS,), tl.float32)
    for m in range(0, height, ROWS):
        total += tl.max(_load(own, m, 0, ROWS, PARTS), 1) / height
    tl.store(sizes[0] + layer, tl.maximum(tl.sum(total), 2.0**-126))


@triton.jit(do_not_specialize=["parts"])
def _quantise_columns_kernel(
    first, second, third, second_start, third_start, peaks, sizes, out, scale, parts,
    ROWS: tl.constexpr, PARTS: tl.constexpr, MATH: tl.constexpr,
):  # fmt: skip
    """Writes them as rows, since the tensor cores read 8 bits only along K."""
    x, layer, m, part, start, stop = _part_of_columns(first, second, third, parts, ROWS)
    peak, size, offset = _load(peaks, m, 0, ROWS, PARTS), 1.0, 0
    if sizes is not None:
        layers = tl.minimum(tl.arange(0, PARTS) // parts, sizes[1] - 1)
        peak, size = peak / tl.load(sizes[0] + layers), tl.load(sizes[0] + layer)
    if second is not None:
        offset = tl.where(layer == 1, second_start, offset)
    if third is not None:
        offset = tl.where(layer == 2, third_start, offset)
    scales = _row_scales(_magnitudes(peak), MATH)
    if part == 0:
        _store(scale, m, 0, scales)
    for k in tl.range(start, stop, 64, num_stages=3):
        block = _spread(_load(x, k, m, 64, ROWS).T, MATH) * (1 / size)
        _put_quantised(block, m, offset + k, out, scales)
