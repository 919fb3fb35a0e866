"""int4 weights

Each int32 holds eight values, lowest bits first, each plus 8.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kgen.runtime.kernels.matrices import _load
from kgen.runtime.kernels.quantised import _from_bits, _put_widened
from kgen.runtime.kernels.tiles import _tile_origin
from kgen.runtime.planner.quantised import _NibblesProblem
from kgen.runtime.weights.checkpoints import (
    _expect_keys,
    _expect_shape_stated,
    _expect_stored,
    _read_scale,
)
from kgen.runtime.weights.kind import _Weights


@triton.jit
def _pair(words, dtype, UNIT):
    """From each word, the nibble at the place of UNIT, and the one 16 bits above it."""
    words &= 0x000F000F * UNIT
    return _from_bits(tl.join(words, words >> 16), dtype, 8, UNIT)


@triton.jit
def _values_int4(words, dtype, SCALES):
    """Each of four threads loads every word, and widens one of its bytes."""
    byte = words[:, :, None] >> 8 * tl.arange(0, 4)[None, None, :] & 255
    values = _pair(byte * 0x1001, dtype, 1)
    return values.reshape(words.shape[0], 8 * words.shape[1])


@triton.jit
def _dot_int4(words, x, SCALES):
    """Each word is widened by the one thread that loads it.

    Of every 32 columns, thread t of four feeds the tensor core 8j + 2t + h, for j < 4
    and h < 2, but its word holds 8t + j + 4h. Shuffling x's columns to match leaves the
    sum as it is, and spares the widened values a trip through shared memory.
    """
    a, b = _pair(words, x.dtype, 1), _pair(words, x.dtype, 16)
    c, d = _pair(words >> 8, x.dtype, 1), _pair(words >> 8, x.dtype, 16)
    M: tl.constexpr = x.shape[0]
    N: tl.constexpr = words.shape[0]
    K: tl.constexpr = x.shape[1]
    w = tl.join(tl.join(a, c), tl.join(b, d)).reshape(N, K // 32, 4, 2, 4)
    w = w.permute(0, 1, 4, 2, 3).reshape(N, K)  # From t, h, j to j, t, h.
    x = x.reshape(M, K // 32, 4, 2, 4).permute(0, 1, 4, 2, 3).reshape(M, K)
    return tl.dot(w, x.T)


@triton.jit
def _widen_int4_kernel(
    b, scale, wide, M, N, BM: tl.constexpr, BN: tl.constexpr, SCALES: tl.constexpr
):
    m, n = _tile_origin(tl.program_id(0), M, N, BM, BN, BAND=1)
    words = _load(b, m, n // 8, BM, BN // 8)[:, :, None]
    values = (words >> 4 * tl.arange(0, 8)[None, None, :] & 15) - 8
    _put_widened(values.to(tl.float32), m, n, wide, scale, BM, BN, SCALES)


def _int4_scale_block(shape: Sequence[int], n: int, k: int) -> tuple[int, int] | None:
    for width in (128, 64, 32):
        if shape == (n, 1) or (k % width == 0 and shape == (n, k // width)):
            return 1, width
    return None


def _pack_int4(values: Tensor) -> Tensor:
    n, k = values.shape
    nibbles = (values.round().clamp(-8, 7).int() + 8).view(n, k // 8, 8)
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=values.device)
    return (nibbles << shifts).sum(2, dtype=torch.int32)


def _unpack_int4(weight: Tensor) -> Tensor:
    return torch.stack([(weight >> 4 * i & 15) - 8 for i in range(8)], 2).flatten(1)


_INT4 = _Weights(
    name="int4",
    dtypes=(torch.int32,),
    per_item=8,
    scale_shapes="(N, 1), or (N, K / group) for a group of 32, 64 or 128",
    scale_block=_int4_scale_block,
    groups=(32, 64, 128),
    largest=7.5,  # Half of -8 to 7.
    pack=_pack_int4,
    unpack=_unpack_int4,
    gain=512,
    widen_kernel=_widen_int4_kernel,
    problem=_NibblesProblem,
)


def _read_int4(layer: Any, found: dict[str, Tensor]) -> None:
    """Turns a checkpoint's tensors into the layer's own."""
    n, k = layer.out_features, layer.in_features
    _expect_keys(found, "weight_packed", "weight_shape")
    _expect_shape_stated(found.get("weight_shape"), n, k)
    _expect_stored(found, "weight_packed", torch.int32, (n, k // 8))
    if "weight_packed" in found:
        found.setdefault("weight_shape", torch.tensor([n, k]))
    _read_scale(_INT4, layer, found)
