"""What a softmax tells beside its loss, and the entropy's gradient

As in the softmax, each strip of a row leaves its parts, without the target's logit,
and a second kernel joins them. A row of `statistics` then holds its entropy, its top
token, its mean logit, the log of its sum of squared probabilities, its top logit, and
the log of its sum of exp(logit - top).
"""

import triton
import triton.language as tl

from kgen.runtime.kernels.matrices import _load, _store
from kgen.runtime.kernels.softmax import _LOWEST

_NO_PLACE = tl.constexpr(3e38)


@triton.jit
def _sum_statistics(logits, terms, m, n, tops, places, moments, squares, column, V):
    WIDTH: tl.constexpr = logits.shape[1]
    cols, strip = n + tl.arange(0, WIDTH)[None, :], n // WIDTH
    others = tl.where((cols < V) & (cols != column), logits, float("-inf"))
    top = tl.maximum(tl.max(others, 1, keep_dims=True), _LOWEST)
    below = tl.maximum(others - top, _LOWEST)  # A term of 0 times -inf would be NaN.
    place = tl.min(tl.where(below == 0, cols, V), 1, keep_dims=True)
    _store(tops, m, strip, top)
    _store(places, m, strip, place.to(tl.float32))
    _store(moments, m, strip, tl.sum(terms * below, 1, keep_dims=True))
    _store(squares, m, strip, tl.sum(terms * terms, 1, keep_dims=True))


@triton.jit
def _top_of_rows(m, column, logit, tops, places, strips):
    """Each row's largest logit, and the first column that has it."""
    ROWS: tl.constexpr = column.shape[0]
    top, place = tl.maximum(logit, _LOWEST), column.to(tl.float32)
    for n in range(0, strips, 256):
        inside = n + tl.arange(0, 256)[None, :] < strips
        found = tl.where(inside, _load(tops, m, n, ROWS, 256), float("-inf"))
        higher = tl.maximum(top, tl.max(found, 1, keep_dims=True))
        firsts = tl.where(found == higher, _load(places, m, n, ROWS, 256), _NO_PLACE)
        place = tl.where(top == higher, place, _NO_PLACE)
        place, top = tl.minimum(place, tl.min(firsts, 1, keep_dims=True)), higher
    return top, place


@triton.jit
def _join_statistics(
    m, column, logit, shifts, sums, logit_sums, tops, places, moments, squares,
    statistics, V, strips,
):  # fmt: skip
    """`logit` is the target's."""
    ROWS: tl.constexpr = column.shape[0]
    top, place = _top_of_rows(m, column, logit, tops, places, strips)
    total = tl.exp(logit - top)
    moment, square = total * tl.maximum(logit - top, _LOWEST), total * total
    logit_sum = tl.zeros_like(logit)
    for n in range(0, strips, 256):
        part = _load(sums, m, n, ROWS, 256)
        factor = tl.where(part == 0, 0, tl.exp(_load(shifts, m, n, ROWS, 256) - top))
        below = tl.where(part == 0, 0, _load(tops, m, n, ROWS, 256) - top)
        own = _load(moments, m, n, ROWS, 256) * factor + part * factor * below
        total += tl.sum(part * factor, 1, keep_dims=True)
        moment += tl.sum(own, 1, keep_dims=True)
        own = _load(squares, m, n, ROWS, 256) * factor * factor
        square += tl.sum(own, 1, keep_dims=True)
        logit_sum += tl.sum(_load(logit_sums, m, n, ROWS, 256), 1, keep_dims=True)
    _store(statistics, m, 0, tl.log(total) - moment / total)
    _store(statistics, m, 1, place)
    _store(statistics, m, 2, logit_sum / V)
    _store(statistics, m, 3, tl.log(square / total / total))
    _store(statistics, m, 4, top)
    _store(statistics, m, 5, tl.log(total))


@triton.jit
def _entropy_terms(logits, m, n, statistics, upstream, V):
    """Each row's `upstream` times the gradient of its entropy H, -p * (log(p) + H)."""
    ROWS: tl.constexpr = logits.shape[0]
    log_p = logits - _load(statistics, m, 4, ROWS, 1) - _load(statistics, m, 5, ROWS, 1)
    p, factor = tl.exp(log_p), _load(upstream, m, 0, ROWS, 1)
    terms = -factor * p * (log_p + _load(statistics, m, 0, ROWS, 1))
    is_word = n + tl.arange(0, logits.shape[1])[None, :] < V
    return tl.where(is_word & (p != 0) & (factor != 0), terms, 0)
