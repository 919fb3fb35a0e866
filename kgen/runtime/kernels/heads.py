"""Norming and rotating the heads of q and k

A token's heads are the rows of a matrix. They are held as three pieces: the first and
the second value of each pair that RoPE rotates, and the values that it leaves alone.
HEAD has a head's `size`, how many of its values are `rotated`, whether a pair's
values are neighbours (`interleaved`), and the pieces' widths as powers of two.
"""

import triton
import triton.language as tl

from kgen.runtime.kernels.matrices import _load, _store


@triton.jit
def _pieces_of(matrix, HEAD):
    """Three matrices. If a pair's values are neighbours, the first holds both."""
    base, heads, _, head_stride, stride = matrix
    HALF: tl.constexpr = HEAD.rotated // 2
    FIRST: tl.constexpr = HEAD.rotated if HEAD.interleaved else HALF
    REST: tl.constexpr = HEAD.size - HEAD.rotated
    return (
        (base, heads, FIRST, head_stride, stride),
        (base + stride * HALF, heads, HALF, head_stride, stride),
        (base + stride * HEAD.rotated, heads, REST, head_stride, stride),
    )


@triton.jit
def _load_pieces(matrix, ROWS, HEAD):
    places = _pieces_of(matrix, HEAD)
    if HEAD.interleaved:
        both = _load(places[0], 0, 0, ROWS, 2 * HEAD.half)
        first, second = both.reshape(ROWS, HEAD.half, 2).split()
    else:
        first = _load(places[0], 0, 0, ROWS, HEAD.half)
        second = _load(places[1], 0, 0, ROWS, HEAD.half)
    rest = _load(places[2], 0, 0, ROWS, HEAD.rest)
    return first.to(tl.float32), second.to(tl.float32), rest.to(tl.float32)


@triton.jit
def _store_pieces(matrix, pieces, HEAD):
    places = _pieces_of(matrix, HEAD)
    first, second, rest = pieces
    if HEAD.interleaved:
        both = tl.join(first, second).reshape(first.shape[0], 2 * HEAD.half)
        _store(places[0], 0, 0, both)
    else:
        _store(places[0], 0, 0, first)
        _store(places[1], 0, 0, second)
    _store(places[2], 0, 0, rest)


@triton.jit
def _of_token(tensor, token, length):
    """A token's heads in a tensor of (B, S, heads, size)."""
    base, heads, width, batch_stride, token_stride, head_stride, stride = tensor
    base += (token // length).to(tl.int64) * batch_stride
    base += (token % length).to(tl.int64) * token_stride
    return base, heads, width, head_stride, stride


@triton.jit
def _in_stack(stack, token, start, heads, HEAD):
    """A token's heads among the columns of the stacked product."""
    base = stack[0] + token.to(tl.int64) * stack[3] + start
    return base, heads, HEAD.size, HEAD.size, 1


@triton.jit
def _mean_product(one, other, HEAD):
    total = tl.sum(one[0] * other[0] + one[1] * other[1], 1, keep_dims=True)
    return (total + tl.sum(one[2] * other[2], 1, keep_dims=True)) / HEAD.size


@triton.jit
def _unit_heads(pieces, heads, eps, HEAD):
    """Heads with a mean square of 1, and the factors that made them so."""
    factor = tl.rsqrt(_mean_product(pieces, pieces, HEAD) + eps)
    factor = tl.where(tl.arange(0, factor.shape[0])[:, None] < heads, factor, 0)
    return (pieces[0] * factor, pieces[1] * factor, pieces[2] * factor), factor


@triton.jit
def _times_gain(pieces, weight, offset, HEAD):
    a, b, c = _load_pieces(weight, 1, HEAD)
    return pieces[0] * (a + offset), pieces[1] * (b + offset), pieces[2] * (c + offset)


@triton.jit
def _rotated(pieces, cos, sin, token, length, HEAD, BACK: tl.constexpr = False):
    if cos is None:
        return pieces
    else:
        cos_1, cos_2, _ = _load_pieces(_of_token(cos, token, length), 1, HEAD)
        sin_1, sin_2, _ = _load_pieces(_of_token(sin, token, length), 1, HEAD)
        if BACK:
            sin_1, sin_2 = -sin_2, -sin_1
        first, second, rest = pieces
        return first * cos_1 - second * sin_1, second * cos_2 + first * sin_2, rest


@triton.jit
def _finish_heads(
    stack, start, out, weight, cos, sin, token, length, eps, offset, ROWS, HEAD
):  # fmt: skip
    pieces = _load_pieces(_in_stack(stack, token, start, out[1], HEAD), ROWS, HEAD)
    if weight is not None:
        unit, _ = _unit_heads(pieces, out[1], eps, HEAD)
        pieces = _times_gain(unit, weight, offset, HEAD)
    pieces = _rotated(pieces, cos, sin, token, length, HEAD)
    _store_pieces(_of_token(out, token, length), pieces, HEAD)


@triton.jit(do_not_specialize=["tokens", "length"])
def _heads_kernel(
    stack, q, k, v, q_weight, k_weight, cos, sin, k_start, v_start, tokens, length, eps,
    offset, Q: tl.constexpr, KV: tl.constexpr, HEAD: tl.constexpr,
):  # fmt: skip
    """Takes one token's q, k and v out of the stacked product."""
    token = tl.program_id(0)
    if token < tokens:
        place = token, length, eps, offset
        _finish_heads(stack, 0, q, q_weight, cos, sin, *place, Q, HEAD)
        _finish_heads(stack, k_start, k, k_weight, cos, sin, *place, KV, HEAD)
        _finish_heads(stack, v_start, v, None, None, None, *place, KV, HEAD)


@triton.jit
def _head_gradient(
    sums, d_stack, stack, start, grad, weight, cos, sin, token, length, eps, offset,
    ROWS, HEAD,
):  # fmt: skip
    """Returns `sums` with this token's part of the weight's gradient."""
    heads = grad[1]
    pieces = _load_pieces(_of_token(grad, token, length), ROWS, HEAD)
    pieces = _rotated(pieces, cos, sin, token, length, HEAD, BACK=True)
    if weight is not None:
        raw = _load_pieces(_in_stack(stack, token, start, heads, HEAD), ROWS, HEAD)
        unit, factor = _unit_heads(raw, heads, eps, HEAD)
        scaled = _times_gain(pieces, weight, offset, HEAD)
        along = _mean_product(scaled, unit, HEAD)
        new_sums, new_pieces = (), ()
        for i in tl.static_range(3):
            new_sums += (sums[i] + pieces[i] * unit[i],)
            new_pieces += ((scaled[i] - unit[i] * along) * factor,)
        sums, pieces = new_sums, new_pieces
    _store_pieces(_in_stack(d_stack, token, start, heads, HEAD), pieces, HEAD)
    return sums


@triton.jit
def _zero_pieces(ROWS, HEAD):
    half = tl.zeros((ROWS, HEAD.half), tl.float32)
    return half, half, tl.zeros((ROWS, HEAD.rest), tl.float32)


@triton.jit
def _store_head_sums(d_weight, sums, HEAD):
    """Each program has a row of its own."""
    if d_weight is not None:
        row = d_weight[0] + tl.program_id(0) * HEAD.size, 1, HEAD.size, 0, 1
        _store_pieces(row, [tl.sum(piece, 0, keep_dims=True) for piece in sums], HEAD)


@triton.jit(do_not_specialize=["tokens", "length"])
def _heads_gradient_kernel(
    d_stack, stack, q, k, v, q_weight, k_weight, d_q_weight, d_k_weight, cos, sin,
    k_start, v_start, tokens, length, eps, offset, Q: tl.constexpr, KV: tl.constexpr,
    HEAD: tl.constexpr,
):  # fmt: skip
    """Puts the gradients of q, k and v back into the stacked product's columns."""
    q_sums, k_sums = _zero_pieces(Q, HEAD), _zero_pieces(KV, HEAD)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        place = tl.cast(token, tl.int32), length, eps, offset
        q_sums = _head_gradient(
            q_sums, d_stack, stack, 0, q, q_weight, cos, sin, *place, Q, HEAD
        )
        k_sums = _head_gradient(
            k_sums, d_stack, stack, k_start, k, k_weight, cos, sin, *place, KV, HEAD
        )
        _head_gradient(
            k_sums, d_stack, stack, v_start, v, None, None, None, *place, KV, HEAD
        )
    _store_head_sums(d_q_weight, q_sums, HEAD)
    _store_head_sums(d_k_weight, k_sums, HEAD)


@triton.jit
def _rotate_heads(x, out, cos, sin, token, length, ROWS, HEAD, BACK):
    pieces = _load_pieces(_of_token(x, token, length), ROWS, HEAD)
    pieces = _rotated(pieces, cos, sin, token, length, HEAD, BACK)
    _store_pieces(_of_token(out, token, length), pieces, HEAD)


@triton.jit(do_not_specialize=["tokens", "length"])
def _rope_kernel(
    q, k, q_out, k_out, cos, sin, tokens, length, Q: tl.constexpr, KV: tl.constexpr,
    HEAD: tl.constexpr, BACK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    if token < tokens:
        _rotate_heads(q, q_out, cos, sin, token, length, Q, HEAD, BACK)
        _rotate_heads(k, k_out, cos, sin, token, length, KV, HEAD, BACK)
