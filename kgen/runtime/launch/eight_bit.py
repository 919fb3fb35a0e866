"""Planning a product in 8 bits

A wide operand is quantised in each call, a weight too. So no copy can go stale, and
none outlives its call.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kgen.runtime.kernels.copies import _copy_kernel
from kgen.runtime.kernels.quantisers import (
    _column_peaks_kernel,
    _layer_sizes_kernel,
    _quantise_columns_kernel,
    _quantise_rows_kernel,
)
from kgen.runtime.launch.arguments import (
    _ByPointer,
    _in_blocks,
    _is_transposed,
    _Operand,
    _tma_can_load,
)
from kgen.runtime.launch.plan import _Plan
from kgen.runtime.launch.product import _aligned_copy, _Product
from kgen.runtime.planner.cards import _predates_fp8
from kgen.runtime.planner.chunks import _padded
from kgen.runtime.planner.problems import _rounded, _StackProblem
from kgen.runtime.planner.tiles import _BYTE_TILES, _Tile

_MathConstants = collections.namedtuple("_MathConstants", "largest rotates")  # MATH.
_USUAL_BLOCK, _LONGEST_ROW = 2**13, 2**14  # Values that a program holds.
_COLUMNS_AT_ONCE, _MOST_PARTS = 128, 32


class _Math(NamedTuple):
    name: str
    dtype: torch.dtype
    largest: float
    rotates: bool
    longest: int  # The K that the tensor cores may sum by themselves.
    span: int  # A longer one is summed in parts of this length.

    @property
    def constants(self) -> Any:
        return _MathConstants._make(map(tl.constexpr, (self.largest, self.rotates)))


# 2**17 products of -128 and -128 would overflow.
_INT8_MATH = _Math("int8", torch.int8, 127.0, True, longest=2**16, span=2**16)
# Its sums keep about 14 bits, so a long one would lose its last terms.
_FP8_MATH = _Math("fp8", torch.float8_e4m3fn, 448.0, False, longest=2**15, span=2**12)


def _byte_tiles(math: _Math, k: int, has_adapter: bool) -> tuple[_Tile, ...]:
    if k > math.longest:  # A second set of sums takes registers.
        return tuple(tile for tile in _BYTE_TILES if not tile.is_crowded)
    tiles = [tile for tile in _BYTE_TILES if tile.warps == 4 or not tile.tma]
    # The widest tile fills an SM. In int8, Triton waits for each step's wgmma, which
    # only a second program can hide.
    if math.name == "fp8":
        tiles += [tile for tile in _BYTE_TILES if tile.warps == 8 and tile.is_crowded]
    # Triton overlaps a persistent tile with the next only if it has no second loop.
    return tuple(tile for tile in tiles if not (has_adapter and tile.persistent))


def _sum_in_8_bits(product: _Product, math: _Math) -> None:
    """Its tiles are single blocks. K is never split, which would round int8's sums."""
    arch, k = product.plan.gpu.arch, product.arguments["K"]
    if math.name == "fp8" and _predates_fp8(arch):
        raise RuntimeError(
            f"{product.plan.module.function}: this GPU, {arch}, has no fp8 products. "
            "Use --math int8, which runs on every card since the A100"
        )
    problem = product.problem._replace(math=math.name, itemsize=1, passes=0.5)
    product.problem = _StackProblem(*problem._replace(may_split=False))
    product.is_tunable = False
    product.arguments["SPAN"] = math.span if k > math.longest else 0


def _along_k(plan: _Plan, x: _Operand) -> _Operand:
    """Its rows are contiguous and aligned, which may take a copy."""
    return x if _tma_can_load(x.view) else _aligned_copy(plan, _copy_kernel, x, False)


def _multiply_in_8_bits(
    product: _Product, math: _Math, a: _Operand, b: _Operand, has_adapter: bool = False
) -> None:
    """These 8-bit operands, of (M, K) and (N, K), replace the product's own."""
    a, b = _along_k(product.plan, a), _along_k(product.plan, b)
    product.a, product.b = a, b.mT
    k = product.arguments["K"] = min(a.view.shape[1], b.view.shape[1])
    product.problem = product.problem._replace(
        copies=(False, False), aligned=True, lines=("along k", "along k")
    )
    product.tiles = _byte_tiles(math, k, has_adapter)
    product.for_tile = lambda tile: {"right": _in_blocks(b, tile.n, tile.k, tile.tma)}
    _sum_in_8_bits(product, math)


def _row_blocks(rows: int, width: int) -> tuple[int, dict, dict]:
    """The programs, Triton's options and the block of a kernel that holds rows."""
    cols = triton.next_power_of_2(max(width, 128))
    block = {"ROWS": max(_USUAL_BLOCK // cols, 1), "COLS": cols}
    # With 16 warps an SM holds one program, and none loads while that one computes.
    options = {"num_warps": 8 if cols <= _LONGEST_ROW else 16}
    return triton.cdiv(_rounded(rows), block["ROWS"]), options, block


def _quantiser_arguments(
    math: _Math, stack: Sequence[_Operand], starts: Sequence[int], **others: Any
) -> dict:
    """A launch renames its arguments in place, so each needs new ones."""
    others |= dict(itertools.zip_longest(("first", "second", "third"), stack))
    named: dict[str, Any] = {name: x and _ByPointer(*x) for name, x in others.items()}
    named |= itertools.zip_longest(("second_start", "third_start"), starts[1:])
    return named | {"MATH": math.constants}


def _quantise_rows(
    plan: _Plan, math: _Math, stack: Sequence[_Operand], starts: Sequence[int],
    out: _Operand, scale: _Operand, sizes: _Operand | None = None,
) -> None:  # fmt: skip
    """`starts` are those of the stack's matrices. With `sizes`, they are instead those
    of the layers among a gradient's columns.
    """
    rows, width = out.view.shape
    is_long = width > _LONGEST_ROW
    programs, options, block = _row_blocks(rows, _USUAL_BLOCK if is_long else width)
    named = _quantiser_arguments(math, stack, starts, out=out, scale=scale, sizes=sizes)
    plan.launch(
        _quantise_rows_kernel, programs, options, **named, **block, LONG=is_long
    )


def _quantise_columns(
    plan: _Plan, math: _Math, stack: Sequence[_Operand], starts: Sequence[int],
    out: _Operand, scale: _Operand, sizes: _Operand | None = None,
) -> None:  # fmt: skip
    """`out` gets the stack's transpose. With `sizes`, it finds and divides by those."""
    rows, height = _rounded(len(out.view)), max(len(x.view) for x in stack)
    bands = triton.cdiv(rows, _COLUMNS_AT_ONCE) * len(stack)
    to_fill = triton.cdiv(4 * plan.gpu.sms, max(bands, 1))
    parts = min(to_fill, _MOST_PARTS // len(stack), triton.cdiv(height, 64) or 1)
    name, shape = f"peaks {len(plan.steps)}", (rows, parts * len(stack))
    matrices = {"out": out, "scale": scale, "sizes": sizes}
    matrices["peaks"] = _Operand(name, plan.allocate(name, shape, torch.float32))

    def launch(kernel: Any, programs: int, **block: int) -> None:
        named = _quantiser_arguments(math, stack, starts, **matrices)
        plan.launch(kernel, programs, {"num_warps": 8}, **named, parts=parts, **block)

    block = {"ROWS": _COLUMNS_AT_ONCE, "PARTS": _MOST_PARTS}
    launch(_column_peaks_kernel, bands * parts, **block)
    if sizes:
        launch(_layer_sizes_kernel, len(stack), ROWS=512, PARTS=_MOST_PARTS // 2)
    launch(_quantise_columns_kernel, bands * parts, **block)


def _quantised_copy(plan: _Plan, math: _Math, x: _Operand) -> tuple[_Operand, _Operand]:
    """Of x's rows, which are padded with zeros to whole groups; and their scales."""
    (rows, k), names = x.view.shape, (f"{x.name} in 8 bits", f"scale of {x.name}")
    out = _Operand(names[0], plan.allocate(names[0], (rows, _padded(k)), math.dtype))
    scale = _Operand(names[1], plan.allocate(names[1], (rows, 1), torch.float32))
    if _is_transposed(x.view):
        _quantise_columns(plan, math, [x.mT], [0], out, scale)
    else:
        _quantise_rows(plan, math, [x], [0], out, scale)
    return out, scale


def _is_ready(math: _Math, weight: Tensor, scale: Tensor) -> bool:
    """Whether a stored weight is multiplied as it is. Any other is widened first."""
    return weight.dtype == math.dtype and scale.shape in ((1,), (len(weight), 1))


def _quantise_operands(
    product: _Product, math: _Math, stored: tuple[Tensor, Tensor] | None = None,
    has_adapter: bool = False,
) -> None:  # fmt: skip
    """`stored` is the call's `b` and `scale`, if that weight is ready."""
    plan = product.plan
    if stored:  # It was not rotated, so the input is not either.
        math = math._replace(rotates=False)
        b = _Operand("b", stored[0])
        b_scale = _Operand("scale", stored[1].expand(len(b.view), 1))
    else:
        b, b_scale = _quantised_copy(plan, math, product.b.mT)
    a, a_scale = _quantised_copy(plan, math, product.a)
    product.arguments["a_scale"] = _ByPointer(*a_scale)
    product.arguments["b_scale"] = _ByPointer(*b_scale)
    _multiply_in_8_bits(product, math, a, b, has_adapter)
