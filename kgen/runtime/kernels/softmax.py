"""The softmax of a row of logits, in strips

No program sees a whole row. So each strip has a shift of its own, and sums its terms,
exp(logit - shift). A second kernel joins a row's strips.
"""

import triton
import triton.language as tl

from kgen.runtime.kernels.matrices import _load, _locate, _store
from kgen.runtime.kernels.tiles import _tile_origin

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-3e38)  # Stands in for a maximum of -inf: inf - inf is NaN.
# Gradients are held at this multiple, which keeps small ones in float16's range.
_GRAD_SCALE = tl.constexpr(2.0**14)


@triton.jit
def _load_target(target, m, ROWS, V):
    """A target outside the vocabulary becomes a column that is past every edge."""
    column = _load(target, m, 0, ROWS, 1)
    return tl.where((column >= 0) & (column < V), column, 2**31 - 1).to(tl.int32)


@triton.jit
def _pick_target(x, m, n, picked, column):
    """Stores each row's value at its target, if that lies in this strip."""
    cols = n + tl.arange(0, x.shape[1])[None, :]
    pointers, inside = _locate(picked, m, 0, x.shape[0], 1)
    found = tl.sum(tl.where(cols == column, x, 0), 1, keep_dims=True)
    tl.store(pointers, found, inside & (column >= n) & (column < n + x.shape[1]))


@triton.jit
def _sum_logits(logits, m, n, logit_sums, class_weight, V):
    WIDTH: tl.constexpr = logits.shape[1]
    counted = tl.where(n + tl.arange(0, WIDTH)[None, :] < V, logits, 0)
    if class_weight is not None:
        counted *= _load(class_weight, 0, n, 1, WIDTH)
    _store(logit_sums, m, n // WIDTH, tl.sum(counted, 1, keep_dims=True))


@triton.jit
def _sum_terms(logits, m, n, shifts, sums, column, V, window):
    """Returns the terms. The target has none. Within `window` the shift is 0."""
    WIDTH: tl.constexpr = logits.shape[1]
    cols = n + tl.arange(0, WIDTH)[None, :]
    others = tl.where((cols < V) & (cols != column), logits, float("-inf"))
    top = tl.maximum(tl.max(others, 1, keep_dims=True), _LOWEST)
    shift = tl.where(tl.abs(top) < window, 0, top)
    terms = tl.exp2((others - shift) * _LOG2_E)
    _store(shifts, m, n // WIDTH, shift)
    _store(sums, m, n // WIDTH, tl.sum(terms, 1, keep_dims=True))
    return terms


@triton.jit
def _put_sloped(terms, m, n, out, slope, slopes, units, steepest, V):
    """Stores the terms times an epilogue's slope, and for smoothing the slope alone.

    A slope may lie outside float16's range. Each row of a strip then has a unit.
    """
    WIDTH: tl.constexpr = terms.shape[1]
    if units is not None:
        _, inside = _locate(units, m, 0, terms.shape[0], 1)
        inside = inside & (n + tl.arange(0, WIDTH)[None, :] < V)
        size = tl.where(inside & (tl.abs(slope) < float("inf")), tl.abs(slope), 0)
        largest = tl.maximum(tl.max(size, 1, keep_dims=True), 1e-30)
        tl.atomic_max(steepest[0], tl.max(largest), sem="relaxed")
        _store(units, m, n // WIDTH, largest / _GRAD_SCALE)
        slope /= largest / _GRAD_SCALE
    _store(out, m, n, terms * slope)
    if slopes is not None:
        _store(slopes, m, n, slope)


@triton.jit
def _join_strips(
    m, column, logit, slope, class_weight, shifts, sums, logit_sums, losses, out,
    factors, peaks, gains, window, steepest, V, strips, smoothing,
):  # fmt: skip
    """Stores the rows' losses, and with `out` what makes their terms a gradient.

    `logit` is the target's, and `slope` the epilogue's there.
    """
    ROWS: tl.constexpr = column.shape[0]
    peak = tl.maximum(logit, _LOWEST)
    rest, logit_sum = tl.zeros_like(logit), tl.zeros_like(logit)
    shifted = tl.zeros_like(column)
    for n in range(0, strips, 256):
        shift, part = _load(shifts, m, n, ROWS, 256), _load(sums, m, n, ROWS, 256)
        shifted += tl.sum((shift != 0) & (part != 0), 1, keep_dims=True).to(tl.int32)
        shift = tl.where(part == 0, _LOWEST, shift)  # Masked, or past the edge.
        higher = tl.maximum(peak, tl.max(shift, 1, keep_dims=True))
        rest *= tl.exp(peak - higher)
        rest += tl.sum(part * tl.exp(shift - higher), 1, keep_dims=True)
        peak = higher
        if logit_sums is not None:
            logit_sum += tl.sum(_load(logit_sums, m, n, ROWS, 256), 1, keep_dims=True)
    total = rest + tl.exp(logit - peak)
    own, mean, mass = 1.0, 1.0, 1.0  # The target's weight, the classes', and the row's.
    if class_weight is not None:
        own = _load(class_weight, 0, column, 1, 1)
        mean = _load(class_weight, 0, V, 1, 1)
        mass = (1 - smoothing) * own + smoothing * mean
    loss = own * (peak - logit)
    if logit_sums is not None:
        loss = (1 - smoothing) * loss + smoothing * (mean * peak - logit_sum / V)
    loss += mass * tl.log(total)
    # Another rank may have the target. It then needs the log of this one's sum.
    _store(losses, m, 0, tl.where(column < V, loss, peak + tl.log(total)))
    if out is not None:
        # Unshifted terms are the gradient but for a factor. Others must be mended.
        ready = (shifted == 0) & (peak >= 0) & (peak < window)
        factor = tl.where(ready, _GRAD_SCALE * tl.exp(-peak) / total, 1)
        if steepest is not None:  # The whole chunk is held in units of that slope.
            factor *= tl.load(steepest[0])
        entry = smoothing * mean - smoothing * own / V - mass * rest / total
        entry = entry * _GRAD_SCALE / factor
        entry *= slope
        pointers, inside = _locate(out, m + tl.arange(0, ROWS)[:, None], column, 1, 1)
        rounded = entry.to(pointers.dtype.element_ty)
        tl.store(pointers, rounded, inside)
        # The target's entry is the row's largest, so the factor undoes its rounding.
        is_rounded = ready & (column < V) & (tl.abs(entry) > 1e-30)
        factor *= tl.where(is_rounded, entry / rounded, 1)
        _store(factors, m, 0, factor)
        _store(peaks, m, 0, peak)
        _store(gains, m, 0, tl.where(ready, 0, mass * _GRAD_SCALE / total))


@triton.jit(do_not_specialize=["M", "V"])
def _mend_kernel(
    out, slopes, units, steepest, target, class_weight, shifts, peaks, gains, live, M,
    V, smoothing, ROWS: tl.constexpr, COLS: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    """Turns terms into the gradient itself, in the rows that have a gain."""
    m, first = _tile_origin(tl.program_id(0), M, V, ROWS, COLS, BAND=1)
    if m >= tl.load(live[0]):
        return
    gain, peak = _load(gains, m, 0, ROWS, 1), _load(peaks, m, 0, ROWS, 1)
    column = _load_target(target, m, ROWS, V)
    pending = gain != 0
    if class_weight is not None:  # No row is ready, though some may have a gain of 0.
        pending = tl.full(gain.shape, True, tl.int1)
    if tl.sum(pending) > 0:
        for n in range(first, tl.minimum(first + COLS, V), STRIP):
            terms = _load(out, m, n, ROWS, STRIP).to(tl.float32)
            scale = tl.exp(_load(shifts, m, n // STRIP, ROWS, 1) - peak) * gain
            floor = _GRAD_SCALE * smoothing / V
            if class_weight is not None:
                floor *= _load(class_weight, 0, n, 1, STRIP)
            if slopes is not None:
                floor *= _load(slopes, m, n, ROWS, STRIP).to(tl.float32)
            if units is not None:
                unit = _load(units, m, n // STRIP, ROWS, 1) / tl.load(steepest[0])
                scale, floor = scale * unit, floor * unit
            done = ~pending | (n + tl.arange(0, STRIP)[None, :] == column)
            _store(out, m, n, tl.where(done, terms, terms * scale - floor))


@triton.jit(do_not_specialize=["M", "N"])
def _scale_kernel(x, factors, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    """Multiplies each row by its factor."""
    m, n = _tile_origin(tl.program_id(0), M, N, BM, BN, BAND=1)
    block = _load(x, m, n, BM, BN).to(tl.float32)
    _store(out, m, n, block * _load(factors, m, 0, BM, 1))


@triton.jit(do_not_specialize=["M", "N"])
def _restore_kernel(
    x, factors, terms, target, out, M, N, BM: tl.constexpr, BN: tl.constexpr
):
    """Adds to each target's row of a gradient what _scale_kernel rounded off."""
    m, n = _tile_origin(tl.program_id(0), M, N, BM, BN, BAND=1)
    block = _load(x, m, n, BM, BN)
    exact = block.to(tl.float32) * _load(factors, m, 0, BM, 1)
    column = _load_target(target, m, BM, out[1])
    entry = _load(terms, m + tl.arange(0, BM)[:, None], column, 1, 1).to(tl.float32)
    pointers, inside = _locate(out, column, n, 1, BN)
    lost = entry * (exact - exact.to(block.dtype))
    tl.atomic_add(pointers, lost, inside & (entry != 0), sem="relaxed")
