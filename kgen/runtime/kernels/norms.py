"""Norms over the last axis

A program takes whole rows. The gain is weight + offset, since Gemma stores it less 1.
"""

import triton
import triton.language as tl

from kgen.runtime.kernels.matrices import _load, _read, _store


@triton.jit
def _less_its_mean(block, width):
    inside = tl.arange(0, block.shape[1])[None, :] < width
    return tl.where(inside, block - tl.sum(block, 1, keep_dims=True) / width, 0)


@triton.jit
def _unit_rows(x, m, eps, ROWS, COLS, CENTERED):
    """Rows of x with a mean square of 1, and the factors that made them so."""
    block = _read(x, m, 0, ROWS, COLS, "full")
    if CENTERED:
        block = _less_its_mean(block, x[2])
    factor = tl.rsqrt(tl.sum(block * block, 1, keep_dims=True) / x[2] + eps)
    inside = m + tl.arange(0, ROWS)[:, None] < x[1]  # With no eps, others would be NaN.
    return tl.where(inside, block * factor, 0), factor


@triton.jit
def _with_gain(unit, gain, bias):
    if bias is None:
        return unit * gain
    else:
        return unit * gain + _read(bias, 0, 0, 1, unit.shape[1], "full")


@triton.jit
def _norm_kernel(
    x, weight, bias, residual, out, eps, offset, ROWS: tl.constexpr, COLS: tl.constexpr,
    CENTERED: tl.constexpr,
):  # fmt: skip
    m = tl.program_id(0) * ROWS
    unit, _ = _unit_rows(x, m, eps, ROWS, COLS, CENTERED)
    block = _with_gain(unit, _read(weight, 0, 0, 1, COLS, "full") + offset, bias)
    if residual is not None:
        block += _read(residual, m, 0, ROWS, COLS, "full")
    _store(out, m, 0, block)


@triton.jit
def _norm_gradient_kernel(
    grad, skipped, x, weight, bias, d_x, normed, d_weight, d_bias, eps, offset,
    ROWS: tl.constexpr, COLS: tl.constexpr, CENTERED: tl.constexpr,
):  # fmt: skip
    """Adds `skipped`, the gradient that went round the norm. It also writes the norm's
    result again, so that the forward pass need not keep that.

    Each program sums its rows into a row of its own in d_weight and d_bias.
    """
    program, width = tl.program_id(0), x[2]
    gain = _read(weight, 0, 0, 1, COLS, "full") + offset
    weight_sums = tl.zeros((ROWS, COLS), tl.float32)
    bias_sums = tl.zeros((ROWS, COLS), tl.float32)
    for m in tl.range(program * ROWS, x[1], tl.num_programs(0) * ROWS):
        block = _read(grad, m, 0, ROWS, COLS, "full")
        if skipped is not None:  # It is on its way while the sums are taken.
            other = _load(skipped, m, 0, ROWS, COLS)
        unit, factor = _unit_rows(x, m, eps, ROWS, COLS, CENTERED)
        weight_sums += block * unit
        bias_sums += block
        block *= gain
        block -= unit * (tl.sum(block * unit, 1, keep_dims=True) / width)
        if CENTERED:
            block = _less_its_mean(block, width)
        block *= factor
        if skipped is not None:
            block += other
        _store(d_x, m, 0, block)
        if normed is not None:
            _store(normed, m, 0, _with_gain(unit, gain, bias))
    if d_weight is not None:
        _store(d_weight, program, 0, tl.sum(weight_sums, 0, keep_dims=True))
    if d_bias is not None:
        _store(d_bias, program, 0, tl.sum(bias_sums, 0, keep_dims=True))


@triton.jit
def _column_sums_kernel(x, out, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Each row of `out` gets the sum of its share of x's rows."""
    parts, sums = out[1], tl.zeros((ROWS, COLS), tl.float32)
    part, n = tl.program_id(0) % parts, tl.program_id(0) // parts * COLS
    for m in range(part * ROWS, x[1], parts * ROWS):
        sums += _load(x, m, n, ROWS, COLS)
    _store(out, part, n, tl.sum(sums, 0, keep_dims=True))
