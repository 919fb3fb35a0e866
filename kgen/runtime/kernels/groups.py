"""Where a tile lies, when only the GPU knows the groups' sizes"""

import triton
import triton.language as tl

from kgen.runtime.kernels.matrices import _load, _locate, _store
from kgen.runtime.kernels.tiles import _tile_origin

# A group's rows are numbered so that it ends here, and a matrix's height cuts it off.
# So TMA and the pointers' masks stop at its end, and the K loop knows of no groups.
_END = tl.constexpr(2**30)


@triton.jit
def _ending_at(matrix, end, T: tl.constexpr = False):
    """A view whose last row is the one before `end`. With T, pointers transpose it."""
    if isinstance(matrix, tl.tensor_descriptor):
        return matrix, _END, end  # See _by_groups.
    else:
        base, _, width, row_stride, col_stride = matrix
        base += (end - _END).to(tl.int64) * row_stride
        if T:
            return base, width, _END, col_stride, row_stride
        else:
            return base, _END, width, row_stride, col_stride


@triton.jit
def _larger(x, y):
    return tl.maximum(x, y)


@triton.jit(do_not_specialize=["G", "rows"])
def _table_kernel(offs, table, blank, G, rows, ROWS: tl.constexpr, PDL: tl.constexpr):
    """Cuts the groups into entries of ROWS rows. With ROWS=0, each is one entry.

    The table holds their count, and then each one's group, first row and group's end.
    """
    if PDL:  # The previous kernel may still be running.
        tl.extra.cuda.gdc_wait()
    entry, count, last = tl.program_id(0), 0, 0
    for first in range(0, G, 128):
        groups = first + tl.arange(0, 128)[None, :]
        # An offset stops at the last row, and one that falls gives an empty group.
        pointers, inside = _locate(offs, 0, first - 1, 1, 128)
        starts = tl.load(pointers, inside & (groups > 0), 0)
        starts = tl.associative_scan(starts, 1, _larger)
        starts = tl.minimum(tl.maximum(starts, last), rows)
        ends = tl.minimum(tl.maximum(_load(offs, 0, first, 1, 128), starts), rows)
        counts = tl.cdiv(ends - starts, ROWS) if ROWS else (groups < G).to(tl.int32)
        within = entry - count - tl.cumsum(counts, 1) + counts
        mine, place = (within >= 0) & (within < counts), table + 3 * entry + groups * 0
        tl.store(place + 1, groups, mine)
        tl.store(place + 2, starts + within * ROWS, mine)
        tl.store(place + 3, ends, mine)
        count, last = count + tl.sum(counts), tl.max(ends)
    tl.store(table, count, entry == 0)
    if blank is not None:  # Programs with no entry zero the rows past the last group.
        row = last + (entry - count) * ROWS
        for n in range(0, tl.where((entry >= count) & (row < rows), blank[2], 0), 64):
            _store(blank, row, n, tl.zeros((ROWS, 64), tl.float32))


@triton.jit
def _read_entry(table, entry):
    """Its group, that group's end, and its own first row."""
    group, end = tl.load(table + 3 * entry + 1), tl.load(table + 3 * entry + 3)
    return group, end, tl.load(table + 3 * entry + 2) - end + _END


@triton.jit
def _origin_in_rows(table, tile, entries, N, BN):
    """A tile's group, that group's end, and its origin, where groups divide M."""
    entry, n = _tile_origin(tile, entries, N, 1, BN)
    group, end, m = _read_entry(table, entry)
    return group, end, m, n


@triton.jit
def _origin_along_k(table, tile, M, N, BM, BN):
    """Where groups divide K: a tile's group, its end and start, and the origin."""
    each = tl.cdiv(M, BM) * tl.cdiv(N, BN)
    entry = tile // each
    m, n = _tile_origin(tile % each, M, N, BM, BN)
    group, end, start = _read_entry(table, entry)
    return group, end, start, m, n
