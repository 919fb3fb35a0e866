"""int8 weights

As uint8, each value is stored plus 128.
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
from kgen.runtime.planner.quantised import _BytesProblem
from kgen.runtime.weights.checkpoints import (
    _expect_keys,
    _expect_shape_stated,
    _expect_stored,
    _read_scale,
)
from kgen.runtime.weights.kind import _Weights


@triton.jit
def _values_int8(weight, dtype, SCALES):
    bits = weight if weight.dtype == tl.uint8 else weight.to(tl.uint8) ^ 128
    return _from_bits(bits, dtype, 128)


@triton.jit
def _dot_int8(weight, x, SCALES):
    return tl.dot(_values_int8(weight, x.dtype, SCALES), x.T)


@triton.jit
def _widen_int8_kernel(
    b, scale, wide, M, N, BM: tl.constexpr, BN: tl.constexpr, SCALES: tl.constexpr
):
    m, n = _tile_origin(tl.program_id(0), M, N, BM, BN, BAND=1)
    stored = _load(b, m, n, BM, BN)
    values = stored.to(tl.float32) - (128 if stored.dtype == tl.uint8 else 0)
    _put_widened(values, m, n, wide, scale, BM, BN, SCALES)


def _int8_scale_block(shape: Sequence[int], n: int, k: int) -> tuple[int, int] | None:
    has_groups = k % 128 == 0 and shape == (n, k // 128)
    return (1, 128) if has_groups or shape in ((1,), (n, 1)) else None


def _unpack_int8(weight: Tensor) -> Tensor:
    return weight.float() - (128 if weight.dtype == torch.uint8 else 0)


_INT8 = _Weights(
    name="int8",
    dtypes=(torch.int8, torch.uint8),
    per_item=1,
    scale_shapes="(1,), (N, 1) or (N, K / 128)",
    scale_block=_int8_scale_block,
    groups=(128,),
    largest=127,
    pack=lambda values: values.round().clamp(-127, 127).to(torch.int8),
    unpack=_unpack_int8,
    gain=512,
    widen_kernel=_widen_int8_kernel,
    problem=_BytesProblem,
)


def _read_int8(layer: Any, found: dict[str, Tensor]) -> None:
    """Turns a checkpoint's tensors into the layer's own."""
    n, k = layer.out_features, layer.in_features
    _expect_keys(found, "weight", "weight_packed", "weight_shape")
    if "weight_packed" in found and "weight" in found:
        raise RuntimeError("it has both weight_packed and weight")
    _expect_shape_stated(found.pop("weight_shape", None), n, k)
    if "weight_packed" in found:  # W8A16: four bytes in each word, each plus 128.
        _expect_stored(found, "weight_packed", torch.int32, (n, triton.cdiv(k, 4)))
        packed = found.pop("weight_packed")
        found["weight"] = packed.contiguous().view(torch.int8)[:, :k] ^ -128
    _expect_stored(found, "weight", torch.int8, (n, k))
    _read_scale(_INT8, layer, found)
