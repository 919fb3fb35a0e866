"""Grouped products with a thin side, as an adapter's and a bias's are

They only wait for memory, so one tile serves them all. They read the sorted `offs`
for themselves, which saves the launch that makes a table.
"""

import triton
import triton.language as tl

from kgen.runtime.kernels.experts import _rows_of
from kgen.runtime.kernels.groups import _END, _ending_at
from kgen.runtime.kernels.matrices import _load, _pick, _store
from kgen.runtime.kernels.tiles import _batched_origin


@triton.jit
def _group_bounds(offs, group):
    start = tl.load(offs[0] + group - 1, group > 0, 0)
    return start, tl.load(offs[0] + group)


@triton.jit(do_not_specialize=["G", "K"])
def _thin_rows_kernel(
    a, b, offs, sources, slots, out, scaling, G, K, BM: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr,
):  # fmt: skip
    """Each group's rows of `a`, times its matrix of `b` and `scaling`."""
    across = tl.cdiv(out[2], BN)
    entry, n = tl.program_id(0) // across, tl.program_id(0) % across * BN
    # Group g has the entries from start // BM + g on, which are enough for its rows.
    group = 0
    for first in range(0, G, 128):
        nexts = first + 1 + tl.arange(0, 128)[None, :]
        is_past = _load(offs, 0, first, 1, 128) // BM + nexts <= entry
        group += tl.sum((is_past & (nexts < G)).to(tl.int32))
    start, end = _group_bounds(offs, group)
    m = start + (entry - start // BM - group) * BM - end + _END
    if m >= _END:
        return
    left, right = _rows_of(a, sources, end, m, BM), _pick(b, group)
    acc = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        x, y = _load(left, m, k, BM, BK), _load(right, k, n, BK, BN)
        acc = tl.dot(x, y, acc, "ieee")
    _store(_rows_of(out, slots, end, m, BM), m, n, acc * scaling)


@triton.jit
def _thin_sums_kernel(
    a, b, offs, sources, out, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    """The transpose of each group's rows of `a`, times the same rows of `b`."""
    group, m, n = _batched_origin(tl.program_id(0), out[1], out[2], BM, BN, BAND=1)
    start, end = _group_bounds(offs, group)
    acc = tl.zeros((BM, BN), tl.float32)
    for k in range(start - end + _END, _END, BK):
        x = _load(_rows_of(a, sources, end, k, BK), k, m, BK, BM)
        acc = tl.dot(x.T, _load(_ending_at(b, end), k, n, BK, BN), acc, "ieee")
    _store(_pick(out, group), m, n, acc)
