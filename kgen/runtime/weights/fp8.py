"""fp8 weights"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kgen.runtime.kernels.matrices import _load
from kgen.runtime.kernels.quantised import _put_widened
from kgen.runtime.kernels.tiles import _tile_origin
from kgen.runtime.planner.quantised import _BytesProblem
from kgen.runtime.weights.checkpoints import (
    _expect_keys,
    _expect_stored,
    _read_scale,
    _stated,
)
from kgen.runtime.weights.kind import _Weights


@triton.jit
def _decode_fp8(bits, SCALES):
    """float8_e4m3fn as float32. By way of float16, a GPU converts two at a time."""
    if SCALES.has_fp8:
        x = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # The same fields in a float16, whose exponent's bias is 8 more.
        fields = bits.to(tl.int8).to(tl.int16) << 7 & ~0x4000
        x = fields.to(tl.float16, bitcast=True) * 256
        x += x * 137 * 0  # NaN's bits gave 480, the only value that overflows here.
    return x.to(tl.float32)


@triton.jit
def _values_fp8(weight, dtype, SCALES):
    return _decode_fp8(weight, SCALES).to(dtype)


@triton.jit
def _dot_fp8(weight, x, SCALES):
    return tl.dot(_values_fp8(weight, x.dtype, SCALES), x.T)


@triton.jit
def _widen_fp8_kernel(
    b, scale, wide, M, N, BM: tl.constexpr, BN: tl.constexpr, SCALES: tl.constexpr
):
    m, n = _tile_origin(tl.program_id(0), M, N, BM, BN, BAND=1)
    values = _decode_fp8(_load(b, m, n, BM, BN), SCALES)
    _put_widened(values, m, n, wide, scale, BM, BN, SCALES)


def _fp8_scale_block(shape: Sequence[int], n: int, k: int) -> tuple[int, int] | None:
    if shape in ((1,), (n, 1)):
        return 1, 128
    return (128, 128) if shape == ((n + 127) // 128, (k + 127) // 128) else None


_FP8 = _Weights(
    name="fp8",
    dtypes=(torch.float8_e4m3fn,),
    per_item=1,
    scale_shapes="(1,), (N, 1) or (ceil(N / 128), ceil(K / 128))",
    scale_block=_fp8_scale_block,
    groups=(),
    largest=448,
    pack=lambda values: values.clamp(-448, 448).to(torch.float8_e4m3fn),
    unpack=lambda weight: weight,
    gain=1,
    widen_kernel=_widen_fp8_kernel,
    problem=_BytesProblem,
    read_as=torch.uint8,  # Triton refuses fp8 on a GPU that cannot convert it.
)


def _states_blocks(layer: str, config: dict) -> bool:
    """Whether the config gives the blocks' size. Any but 128 x 128 is refused."""
    sizes = [*_stated(config, "weight_block_size"), *_stated(config, "block_structure")]
    for size in sizes:
        if size not in ([128, 128], (128, 128), "128x128"):
            wanted = "this layer takes only blocks of [128, 128]"
            raise RuntimeError(f"{layer}: {wanted}, and the config has {size}")
    return bool(sizes)


def _refuse_doubtful_blocks(shape: tuple, n: int, k: int) -> None:
    """In a small layer, smaller blocks can give a scale the shape of those of 128."""
    for size in range(16, 128, 16):
        fits = shape == (triton.cdiv(n, size), triton.cdiv(k, size)) != (1, 1)
        is_likely = size % 32 == 0 or n % size == k % size == 0
        if fits and is_likely:
            raise RuntimeError(
                f"a scale of {tuple(shape)} fits blocks of {size} as well as of 128, "
                "the only size that this layer takes. If they are of 128, make the "
                'layer with config={"weight_block_size": [128, 128]}'
            )


def _read_fp8(layer: Any, found: dict[str, Tensor]) -> None:
    """Turns a checkpoint's tensors into the layer's own."""
    n, k = layer.out_features, layer.in_features
    _expect_keys(found, "weight", "weight_scale_inv")
    if "weight_scale_inv" in found and "weight_scale" in found:
        raise RuntimeError("it has both weight_scale_inv and weight_scale")
    if "weight_scale_inv" in found:  # It multiplies, despite its name.
        found["weight_scale"] = found.pop("weight_scale_inv")
    _expect_stored(found, "weight", torch.float8_e4m3fn, (n, k))
    _read_scale(_FP8, layer, found)
    if "weight_scale" in found and not layer._knows_blocks:
        _refuse_doubtful_blocks(found["weight_scale"].shape, n, k)
