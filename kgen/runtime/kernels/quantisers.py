"""Quantising an operand to 8 bits

Each row of the copy gets one scale, which takes its largest magnitude to MATH.largest.
If MATH.rotates, each 64 values are first multiplied by a Hadamard matrix, which
spreads an outlier over all of them. The matrix is orthogonal and both operands get
it, so their product stays the same.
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
    return tl.maximum(peak, 1e-30) / MATH.largest + peak * 0


@triton.jit
def _put_quantised(block, m, k, out, scales):
    block *= 1 / scales
    if out[0].dtype.element_ty == tl.int8:
        # Adding 1.5 * 2**23 rounds to nearest, and leaves the integer in the low bits.
        block = (block + 12582912.0).to(tl.int32, bitcast=True)
    _store(out, m, k, block)


@triton.jit
def _quantise_rows_kernel(
    first, second, third, second_start, third_start, out, scale, ROWS: tl.constexpr,
    COLS: tl.constexpr, LONG: tl.constexpr, MATH: tl.constexpr,
):  # fmt: skip
    """A program holds whole rows. Of LONG ones, it reads all but the start twice."""
    m = tl.program_id(0) * ROWS
    x, row = _weight_at(m, first, second, third, second_start, third_start)
    block = _spread(_load(x, row, 0, ROWS, COLS), MATH)
    largest = tl.max(_magnitudes(block), 1, keep_dims=True)
    if LONG:
        for k in range(COLS, x[2], COLS):
            further = _spread(_load(x, row, k, ROWS, COLS), MATH)
            peak = tl.max(_magnitudes(further), 1, keep_dims=True)
            largest = tl.maximum(largest, peak)
    scales = _row_scales(largest, MATH)
    _store(scale, m, 0, scales)
    _put_quantised(block, m, 0, out, scales)
    if LONG:
        for k in range(COLS, x[2], COLS):
            further = _spread(_load(x, row, k, ROWS, COLS), MATH)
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


@triton.jit(do_not_specialize=["parts"])
def _column_peaks_kernel(
    first, second, third, second_start, third_start, peaks, parts, depth,
    ROWS: tl.constexpr, MATH: tl.constexpr,
):  # fmt: skip
    """The largest magnitude in each of a column's `parts`, which are `depth` long."""
    m, part = tl.program_id(0) // parts * ROWS, tl.program_id(0) % parts
    largest = tl.zeros((ROWS, 64), tl.int32)
    for k in tl.range(part * depth, (part + 1) * depth, 64, num_stages=3):
        x, row = _weight_at(k, first, second, third, second_start, third_start)
        block = _spread(_load(x, row, m, 64, ROWS).T, MATH)
        largest = tl.maximum(largest, _magnitudes(block))
    peak = tl.max(largest, 1, keep_dims=True)
    _store(peaks, m, part, peak.to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize=["parts"])
def _quantise_columns_kernel(
    first, second, third, second_start, third_start, peaks, out, scale, parts, depth,
    ROWS: tl.constexpr, PARTS: tl.constexpr, MATH: tl.constexpr,
):  # fmt: skip
    """Writes them as rows, since the tensor cores read 8 bits only along K."""
    m, part = tl.program_id(0) // parts * ROWS, tl.program_id(0) % parts
    scales = _row_scales(_magnitudes(_load(peaks, m, 0, ROWS, PARTS)), MATH)
    if part == 0:
        _store(scale, m, 0, scales)
    for k in tl.range(part * depth, (part + 1) * depth, 64, num_stages=3):
        x, row = _weight_at(k, first, second, third, second_start, third_start)
        block = _spread(_load(x, row, m, 64, ROWS).T, MATH)
        _put_quantised(block, m, k, out, scales)
