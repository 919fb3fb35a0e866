"""Gathering, gating and scattering the rows of experts"""

import triton
import triton.language as tl

from kgen.runtime.kernels.elementwise import _clamp, _minimum
from kgen.runtime.kernels.groups import _END, _ending_at
from kgen.runtime.kernels.matrices import _load, _pick, _store
from kgen.runtime.kernels.tiles import _strips, _tile_origin


@triton.jit
def _rows_of(matrix, rows, end, m, ROWS):
    """A view for one tile, whose row i is the matrix's rows[i]. TMA cannot gather.

    Without `rows`, the matrix is in the order of the experts already.
    """
    if rows is None:
        return _ending_at(matrix, end)
    else:
        base, _, width, row_stride, col_stride = matrix
        picked = _load(_ending_at(rows, end), m, 0, ROWS, 1).reshape(ROWS)[:, None]
        return base + picked * row_stride, _END, width, 0, col_stride


@triton.jit
def _gate_and_up(weight, group, n, WIDTH, INTERLEAVED):
    """A view for one tile: WIDTH columns of the gate, and then the same of `up`."""
    if INTERLEAVED:  # Any run of its columns has both.
        return _pick(weight, group)
    elif isinstance(weight, tl.tensor_descriptor):
        return weight, group, 0  # Its blocks have both halves.
    else:
        base, height, both, row_stride, col_stride = _pick(weight, group)
        i, half = tl.arange(0, 2 * WIDTH)[None, :], both // 2
        cols = n + i % WIDTH
        base += (cols + i // WIDTH * half).to(tl.int64) * col_stride
        # Each column has a width of its own, which masks it if it lies past its half.
        return base, height, tl.where(cols < half, 2**31 - 1, 0), row_stride, 0


@triton.jit
def _joined_views(view, thin):
    """One view, in which the steps of K before 0 read `thin`."""
    if not isinstance(view[0], tl.tensor_descriptor):
        return view, thin
    elif len(thin) == 2:  # Descriptors share their coordinates.
        return view[0], thin[0], thin[1]
    else:  # Triton 3.7 cannot return a sum of tuples that holds a constant.
        return view[0], thin[0], thin[1], thin[2]


@triton.jit
def _plus_row(block, m, n, matrix, row):
    """Adds one row of the matrix to each of the block's."""
    COLS: tl.constexpr = block.shape[1]
    return block + _load(matrix, row, n, 1, COLS).reshape(COLS)[None, :].to(tl.float32)


@triton.jit
def _in_gate_form(gates, ups, form):
    """What a plain gate takes, to give activation(alpha * gate) / alpha * up."""
    if form is not None:
        gate_limit, up_limit, alpha, up_offset = form
        gates = _minimum(gates, gate_limit) * alpha
        ups = (_clamp(ups, -up_limit, up_limit) + up_offset) * (1 / alpha)
    return gates, ups


@triton.jit
def _through_gate_form(d_gates, d_ups, gates, ups, form):
    """The gradients of _in_gate_form's inputs. As in torch, a limit itself has one."""
    if form is not None:
        gate_limit, up_limit, alpha, _ = form
        d_gates = tl.where(gates <= gate_limit, d_gates * alpha, 0)
        d_ups = tl.where(tl.abs(ups) <= up_limit, d_ups * (1 / alpha), 0)
    return d_gates, d_ups


@triton.jit
def _plus_gate_bias(acc, m, n, bias, group, INTERLEAVED):
    """It is (G, 1, 2I), and so is read as one row of the weight."""
    view = _gate_and_up(bias, group, n, acc.shape[1] // 2, INTERLEAVED)
    return _plus_row(acc, m, n, view, 0)


@triton.jit
def _put_gated(acc, m, n0, out, gate, up, form, end, GATE, STRIP, FAST, INTERLEAVED):
    """`acc` has the gate and the up projection, as its halves or in turns."""
    if INTERLEAVED:
        halves = acc.reshape(acc.shape[0], acc.shape[1] // 2, 2).split()
        strips, n0 = _strips(halves[0], STRIP) + _strips(halves[1], STRIP), n0 // 2
    else:
        strips = _strips(acc, STRIP)
    for i in tl.static_range(len(strips) // 2):
        gates, ups, n = strips[i], strips[i + len(strips) // 2], n0 + i * STRIP
        if gate is not None:  # The backward pass needs both.
            _store(_ending_at(gate, end), m, n, gates)
            _store(_ending_at(up, end), m, n, ups)
        gates, ups = _in_gate_form(gates, ups, form)
        _store(_ending_at(out, end), m, n, GATE(ups, gates, FAST))


@triton.jit
def _put_gate_gradients(
    acc, m, n0, out, slots, gate, up, d_gate, d_up, weights, d_weights, form, end, GATE,
    GRADIENTS, STRIP, FAST, INTERLEAVED,
):  # fmt: skip
    """From grad @ down_weight, the gradients of the gate and of the routing weights.

    `out` gets the weighted activation, which the forward pass then need not keep. If
    the gate and the up projection are interleaved, `d_gate` gets both gradients so.
    """
    ROWS: tl.constexpr = acc.shape[0]
    weight = _load(_rows_of(weights, slots, end, m, ROWS), m, 0, ROWS, 1)
    strips, total = _strips(acc, STRIP), tl.zeros(weight.shape, tl.float32)
    for i in tl.static_range(len(strips)):
        strip, n = strips[i], n0 + i * STRIP
        raw_gates = _load(_ending_at(gate, end), m, n, *strip.shape).to(tl.float32)
        raw_ups = _load(_ending_at(up, end), m, n, *strip.shape).to(tl.float32)
        gates, ups = _in_gate_form(raw_gates, raw_ups, form)
        middle = GATE(ups, gates, FAST)
        total += tl.sum(strip * middle, 1, keep_dims=True)
        if d_gate is not None:
            d_ups, d_gates = GRADIENTS(strip * weight, ups, gates, middle, FAST)
            d_both = _through_gate_form(d_gates, d_ups, raw_gates, raw_ups, form)
            if INTERLEAVED:
                d_both = _strips(tl.interleave(d_both[0], d_both[1]), STRIP)
                _store(_ending_at(d_gate, end), m, 2 * n, d_both[0])
                _store(_ending_at(d_gate, end), m, 2 * n + STRIP, d_both[1])
            else:
                _store(_ending_at(d_gate, end), m, n, d_both[0])
                _store(_ending_at(d_up, end), m, n, d_both[1])
        if out is not None:
            _store(_ending_at(out, end), m, n, middle * weight)
    if d_weights is not None:  # Each tile across has a column of its own.
        _store(_rows_of(d_weights, slots, end, m, ROWS), m, n0 // acc.shape[1], total)


@triton.jit(do_not_specialize=["M", "N", "G", "top"])
def _combine_kernel(
    parts, index, weights, out, G, top, M, N, BM: tl.constexpr, BN: tl.constexpr
):
    """Sums each token's parts, in the order of its choices."""
    m, n = _tile_origin(tl.program_id(0), M, N, BM, BN, BAND=1)
    total = tl.zeros((BM, BN), tl.float32)
    for i in range(top):
        part, expert = _load(_pick(parts, i), m, n, BM, BN), _load(index, m, i, BM, 1)
        part = part.to(tl.float32)
        if weights is not None:
            part *= _load(weights, m, i, BM, 1).to(tl.float32)
        # No product wrote the part of an index outside 0..G-1.
        total += tl.where((expert >= 0) & (expert < G), part, 0)
    _store(out, m, n, total)
