"""nf4 weights

Each byte holds two indices into a table of 16 values, the first in its high half.
Kernels read four bytes at a time. A load for each value would take longer than the
product, so on NVIDIA's GPUs they pick bytes out of a table in registers.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kgen.runtime.kernels.matrices import _load
from kgen.runtime.kernels.quantised import _put_widened
from kgen.runtime.kernels.tiles import _tile_origin
from kgen.runtime.planner.quantised import _TableProblem
from kgen.runtime.weights.kind import _Weights

# NormalFloat, from the paper on QLoRA by Dettmers and others.
_NF4_TABLE = tl.constexpr((
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
))  # fmt: skip


def _nf4_table(device: torch.device | str) -> Tensor:
    return torch.tensor(_NF4_TABLE.value, dtype=torch.float32, device=device)


def _table_words(dtype: torch.dtype) -> Any:
    """Four words with the lowest byte of each entry, four with the next, and so on."""
    entries = _nf4_table("cpu").to(dtype)[:, None].view(torch.uint8)
    return tl.constexpr(tuple(entries.T.flatten().view(torch.int32).tolist()))


_BF16_WORDS = _table_words(torch.bfloat16)
_FP16_WORDS = _table_words(torch.float16)
_FP32_WORDS = _table_words(torch.float32)


@triton.jit
def _pick_bytes(low, high, selectors):
    """Each of the four lowest nibbles of `selectors` picks one of the 8 bytes."""
    code: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
    given = low, high, selectors
    return tl.inline_asm_elementwise(code, "=r,r,r,r", given, tl.int32, True, 1)


@triton.jit
def _table_bytes(places, halves, WORDS, BYTE):
    """That byte of four entries. Each has a place in one half of the table."""
    words = ()
    for i in tl.static_range(4):
        words += (tl.full(places.shape, WORDS[4 * BYTE + i], tl.int32),)
    in_first = _pick_bytes(words[0], words[1], places)
    in_second = _pick_bytes(words[2], words[3], places)
    return _pick_bytes(in_first, in_second, halves)


@triton.jit
def _table_bits(words, WORDS, BYTE):
    """16 bits of what _table_entries gives, from BYTE up."""
    places = words & 0x77777777
    # By its highest bit, nibble i picks byte i or byte 4 + i: one from either half.
    halves = words >> 1 & 0x44444444 | 0x32103210
    pairs = ()
    for shift in tl.static_range(0, 32, 16):
        low = _table_bytes(places >> shift, halves >> shift, WORDS, BYTE)
        high = _table_bytes(places >> shift, halves >> shift, WORDS, BYTE + 1)
        for j in tl.static_range(2):
            # The bytes 1, 5, 0, 4 and then 3, 7, 2, 6: a high nibble's entry is first.
            order = tl.full(words.shape, 0x4051 + 0x2222 * j, tl.int32)
            pair = _pick_bytes(low, high, order)
            pairs += (tl.join(pair, pair >> 16).to(tl.int16),)
    # The outer join gives the last axis, so this puts the pairs in their order.
    bits = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    return bits.reshape(words.shape[0], words.shape[1], 2, 4)


@triton.jit
def _table_entries(words, dtype, SCALES):
    """With two more axes: a word's value 2j + h is at h, j."""
    if SCALES.has_ptx:
        if dtype == tl.float32:
            low = _table_bits(words, _FP32_WORDS, 0)
            high = _table_bits(words, _FP32_WORDS, 2)
            bits = high.to(tl.int32) << 16 | low.to(tl.int32) & 0xFFFF
        else:
            bits = _table_bits(
                words, _FP16_WORDS if dtype == tl.float16 else _BF16_WORDS, 0
            )
        return bits.to(dtype, bitcast=True)
    else:
        shifts = 8 * tl.arange(0, 4)[None, :] + 4 - 4 * tl.arange(0, 2)[:, None]
        nibbles = words[:, :, None, None] >> shifts[None, None, :, :] & 15
        entries = tl.zeros(nibbles.shape, tl.float32)
        for i in tl.static_range(16):
            entries = tl.where(nibbles == i, _NF4_TABLE[i], entries)
        return entries.to(dtype)


@triton.jit
def _values_nf4(words, dtype, SCALES):
    values = _table_entries(words, dtype, SCALES).permute(0, 1, 3, 2)
    return values.reshape(words.shape[0], 8 * words.shape[1])


@triton.jit
def _dot_nf4(words, x, SCALES):
    """Each word is widened by the one thread that loads it.

    Of every 32 columns, thread t of four feeds the tensor core 8j + 2t + h, for j < 4
    and h < 2, but its word holds 8t + 2j + h. Shuffling x's columns to match leaves the
    sum as it is, and spares the widened values a trip through shared memory.
    """
    M: tl.constexpr = x.shape[0]
    N: tl.constexpr = words.shape[0]
    K: tl.constexpr = x.shape[1]
    w = _table_entries(words, x.dtype, SCALES).reshape(N, K // 32, 4, 2, 4)
    # To the tensor core's order j, t, h: w from t, h, j, and x from t, j, h.
    w = w.permute(0, 1, 4, 2, 3).reshape(N, K)
    x = x.reshape(M, K // 32, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(M, K)
    return tl.dot(w, x.T)


@triton.jit
def _widen_nf4_kernel(
    b, scale, wide, M, N, BM: tl.constexpr, BN: tl.constexpr, SCALES: tl.constexpr
):
    m, n = _tile_origin(tl.program_id(0), M, N, BM, BN, BAND=1)
    values = _values_nf4(_load(b, m, n // 8, BM, BN // 8), tl.float32, SCALES)
    _put_widened(values, m, n, wide, scale, BM, BN, SCALES)


def _nf4_scale_block(shape: Sequence[int], n: int, k: int) -> tuple[int, int] | None:
    return (1, 64) if k % 64 == 0 and shape == (n, k // 64) else None


def _pack_nf4(values: Tensor) -> Tensor:
    table = _nf4_table(values.device)
    nibbles = torch.bucketize(values, (table[1:] + table[:-1]) / 2).to(torch.uint8)
    return nibbles[:, ::2] << 4 | nibbles[:, 1::2]


def _unpack_nf4(weight: Tensor) -> Tensor:
    nibbles = torch.stack([weight >> 4, weight & 15], 2).flatten(1)
    return _nf4_table(weight.device)[nibbles.int()]


_NF4 = _Weights(
    name="nf4",
    dtypes=(torch.uint8,),
    per_item=2,
    scale_shapes="(N, K / 64)",
    scale_block=_nf4_scale_block,
    groups=(64,),
    largest=1,
    pack=_pack_nf4,
    unpack=_unpack_nf4,
    gain=1,
    widen_kernel=_widen_nf4_kernel,
    problem=_TableProblem,
    read_as=torch.int32,
    may_nest=True,
)


def _nested_parts(label: str, nested: Any) -> tuple:
    """The three tensors of scales that are quantised themselves, or three Nones."""
    if nested is None:
        return None, None, None
    is_three = isinstance(nested, tuple | list) and len(nested) == 3
    if not (is_three and all(isinstance(x, Tensor) for x in nested)):
        raise TypeError(f"{label} must be three tensors: (quant_map, absmax, offset)")
    return tuple(x.contiguous() for x in nested)


def _unnested(scale: Tensor, nested: Sequence | None) -> Tensor:
    if nested is None:
        return scale
    quant_map, absmax, offset = nested
    factors = absmax.repeat_interleave(256)[: scale.numel()].view(scale.shape)
    return quant_map[scale.int()] * factors + offset.float()
