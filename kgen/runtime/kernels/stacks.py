"""Several layers in one product

Up to three weights are read as if they were stacked, each from its own memory. The
stack's rows lie along N in the forward pass, and along K for the input's gradient.
All adapters together are one more pair of matrices, `low` and `thin`, which the K
loop reads as steps that lie before 0. Every matrix here has contiguous rows.
"""

import triton
import triton.language as tl

from kgen.runtime.kernels.k_loop import _round_to_tf32
from kgen.runtime.kernels.matrices import _load, _locate, _read, _store
from kgen.runtime.kernels.tiles import _strips, _tile_origin


@triton.jit
def _either(condition, one, other):
    """One matrix if the condition holds, and otherwise the other."""
    if isinstance(one, tl.tensor_descriptor):
        chosen = other
        if condition:
            chosen = one
        return chosen
    else:
        base = tl.where(condition, one[0], other[0])
        height = tl.where(condition, one[1], other[1])
        width = tl.where(condition, one[2], other[2])
        return base, height, width, tl.where(condition, one[3], other[3]), 1


@triton.jit
def _weight_at(row, first, second, third, second_start, third_start):
    """The weight that holds a row of the stack, and that row's number there."""
    weight, start = first, 0
    if second is not None:
        weight = _either(row >= second_start, second, weight)
        start = tl.where(row >= second_start, second_start, start)
    if third is not None:
        weight = _either(row >= third_start, third, weight)
        start = tl.where(row >= third_start, third_start, start)
    return weight, row - start


@triton.jit
def _load_pair(one, other, n, k, ROWS, COLS):
    """Half of a block's rows from each weight, so that a tile has a gate and its `up`.

    For TMA, `one` holds both: its first stride is the distance between them.
    """
    if isinstance(one, tl.tensor_descriptor):
        return one.load([0, n // 2, k]).reshape(ROWS, COLS)
    elif tl.target_info.is_hip():  # Its compiler cannot choose a pointer for each row.
        layout = one[1], one[2], one[3], 1
        first = _load((one[0],) + layout, n // 2, k, ROWS // 2, COLS)
        second = _load((other[0],) + layout, n // 2, k, ROWS // 2, COLS)
        return tl.join(first, second).permute(2, 0, 1).reshape(ROWS, COLS)
    else:
        i = tl.arange(0, ROWS)[:, None]
        rows = n // 2 + i % (ROWS // 2)
        base = tl.where(i < ROWS // 2, one[0], other[0]) + rows.to(tl.int64) * one[3]
        height = tl.where(rows < one[1], ROWS, 0)
        return _load((base, height, one[2], 0, 1), 0, k, ROWS, COLS)


@triton.jit
def _multiply_stack(
    input, first_weight, second_weight, third_weight, second_start, third_start, m, n,
    start, stop, TILE, STACKED, low=None, thin=None, rank=None,
):  # fmt: skip
    """A tile of one block. Weights are STACKED along "n" or "k", or are a "pair"."""
    others = second_weight, third_weight, second_start, third_start
    shape: tl.constexpr = (TILE.n, TILE.m) if TILE.transposed else (TILE.m, TILE.n)
    acc = tl.zeros(shape, tl.float32)
    stop = tl.maximum(stop, start + 1)
    if low is not None:  # Of a split K, only the first slice has the adapters' steps.
        start = tl.where(start == 0, -tl.cdiv(rank, TILE.k) * TILE.k, start)
    if not TILE.persistent:  # Or ptxas runs an 8-warp tile's wgmma one at a time.
        tl.assume(stop > start)
    for step in range(start, stop, TILE.k):
        k = tl.maximum(step, -step - TILE.k)
        source, weight, other, row = input, first_weight, second_weight, n
        if STACKED != "pair":
            weight, row = _weight_at(k if STACKED == "k" else n, weight, *others)
        if low is not None:
            source, weight = (
                _either(step < 0, low, input),
                _either(step < 0, thin, weight),
            )
            row = tl.where(step < 0, k if STACKED == "k" else n, row)
            if STACKED == "pair" and not TILE.tma:
                other = (
                    tl.where(step < 0, thin[0] + second_start * thin[3], other[0]),
                )
        x = _load(source, m, k, TILE.m, TILE.k)
        if STACKED == "k":
            y = _load(weight, row, n, TILE.k, TILE.n)
        elif STACKED == "n":
            y = _load(weight, row, k, TILE.n, TILE.k).T
        else:
            y = _load_pair(weight, other, n, k, TILE.n, TILE.k).T
        if TILE.math == "tf32":
            x, y = _round_to_tf32(x), _round_to_tf32(y)
        precision: tl.constexpr = "tf32" if TILE.math == "tf32" else "ieee"
        if TILE.transposed:
            acc = tl.dot(y.T, x.T, acc, precision)
        else:
            acc = tl.dot(x, y, acc, precision)
    return (acc.T if TILE.transposed else acc,)


@triton.jit
def _put_activated(
    acc, m, n0, out, gate, up, gate_bias, up_bias, flipped, GATE, STRIP, STACKED, FAST
):  # fmt: skip
    """A pair's tile has the gate on its left and `up` on its right, or `flipped`."""
    HALVES: tl.constexpr = 2 if STACKED == "pair" else 1
    strips = _strips(acc, STRIP)
    for i in tl.static_range(len(strips) // HALVES):
        gates, n = strips[i], n0 // HALVES + i * STRIP
        ups = tl.full(gates.shape, 1, tl.float32)
        if STACKED == "pair":
            right = strips[i + len(strips) // 2]
            ups = tl.where(flipped != 0, gates, right)
            gates = tl.where(flipped != 0, right, gates)
        if gate_bias is not None:
            gates += _read(gate_bias, m, n, *gates.shape, "column")
        if up_bias is not None:
            ups += _read(up_bias, m, n, *gates.shape, "column")
        if gate is not None:  # The backward pass needs these.
            _store(gate, m, n, gates)
        if up is not None:
            _store(up, m, n, ups)
        _store(out, m, n, GATE(ups, gates, FAST))


@triton.jit
def _put_activation_gradients(
    strip, m, n, out, d_up, middle, gate, up, GATE, GRADIENTS, FAST
):  # fmt: skip
    """`out` gets the gate's gradient, and `middle` the activation, computed again."""
    gates = _read(gate, m, n, *strip.shape, "full")
    ups = tl.full(gates.shape, 1, tl.float32)
    if up is not None:
        ups = _read(up, m, n, *strip.shape, "full")
    result = GATE(ups, gates, FAST)
    d_ups, d_gates = GRADIENTS(strip, ups, gates, result, FAST)
    _store(out, m, n, d_gates)
    if d_up is not None:
        _store(d_up, m, n, d_ups)
    if middle is not None:
        _store(middle, m, n, result)


@triton.jit
def _placed(matrix, row, col, ROWS, COLS):
    """A block with zeros on every side of the matrix. Its origin may be negative."""
    pointers, inside = _locate(matrix, row, col, ROWS, COLS)
    inside &= tl.arange(0, ROWS)[:, None] >= -row
    inside &= tl.arange(0, COLS)[None, :] >= -col
    return tl.load(pointers, inside, 0).to(tl.float32)


@triton.jit
def _with_adapter(down, up, rank, a, b, scaling, start, place, r):
    """Adds one adapter, whose ranks follow `rank` others, to the joined ones."""
    if a is not None:
        down += _placed(a, r - rank, place, *down.shape)
        up += _placed(b, place - start, r - rank, *up.shape) * scaling
        rank += a[1]
    return down, up, rank


@triton.jit(do_not_specialize=["M", "N", "start_0", "start_1", "start_2"])
def _join_adapters_kernel(
    a_0, b_0, scaling_0, start_0, a_1, b_1, scaling_1, start_1, a_2, b_2, scaling_2,
    start_2, downs, ups, M, N, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """`downs` stacks each lora_a. `ups` has each scaled lora_b on its diagonal."""
    place, r = _tile_origin(tl.program_id(0), M, N, BM, BN, BAND=1)
    joined = tl.zeros((BN, BM), tl.float32), tl.zeros((BM, BN), tl.float32), 0
    joined = _with_adapter(*joined, a_0, b_0, scaling_0, start_0, place, r)
    joined = _with_adapter(*joined, a_1, b_1, scaling_1, start_1, place, r)
    joined = _with_adapter(*joined, a_2, b_2, scaling_2, start_2, place, r)
    _store(downs, r, place, joined[0])
    _store(ups, place, r, joined[1])
