"""A block's layers in 8 bits

All weights of a product are quantised into one matrix, and for the input's gradient
into its transpose. So such a product is never stacked along "k".
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from kgen.runtime.drivers.linears import (
    _IN_ORDER,
    _are_alike,
    _Linears,
    _named_weights,
)
from kgen.runtime.drivers.quantised_linears import _WidenedLinears
from kgen.runtime.drivers.stages import _Norm, _norm_arguments
from kgen.runtime.kernels.quantisers import _quantise_normed_kernel
from kgen.runtime.launch.arguments import _Operand
from kgen.runtime.launch.eight_bit import (
    _byte_tiles,
    _is_ready,
    _Math,
    _quantise_columns,
    _quantise_rows,
    _row_blocks,
    _sum_in_8_bits,
)
from kgen.runtime.launch.ending import _Ending
from kgen.runtime.launch.product import _Product
from kgen.runtime.launch.stacks import _WEIGHT_NAMES, _describe_stack
from kgen.runtime.planner.chunks import _padded

_TRITON_DTYPES = {
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
}


class _ByteRows(NamedTuple):
    """Rows in 8 bits, and a scale for each."""

    values: Tensor
    scale: Tensor


class _EightBitLinears(_Linears):
    normed_input: _ByteRows | None = None  # If its norm has quantised it.

    def math(self, stacked: str) -> _Math:
        return self.stages.own.math

    def is_plain(self, low: Any) -> bool:
        return False

    def pair_as_read(self, pair: tuple[bool, bool]) -> tuple[bool, bool]:
        return _IN_ORDER

    def room_for(self, rows: int, k: int) -> _ByteRows:
        stages, like = self.stages, self.weights[0]
        values = stages.empty(like, rows, _padded(k), dtype=stages.own.math.dtype)
        return _ByteRows(values, stages.empty(like, rows, 1, dtype=torch.float32))

    def quantise(
        self, launch: Callable, math: _Math, stack: Sequence[Tensor], out: _ByteRows,
        sizes: Tensor | None = None,
    ) -> _ByteRows:  # fmt: skip
        """`launch` takes the rows of the stack, or its columns."""
        stack = [self.stages.contiguous_rows(x) for x in stack]
        sources = dict(zip(_WEIGHT_NAMES, stack, strict=False))
        others = out._asdict() if sizes is None else out._asdict() | {"sizes": sizes}
        plan = self.stages.plan_with(**sources, **others)
        operands = [_Operand(*item) for item in sources.items()]
        starts = self.starts if sizes is not None or len(stack) > 1 else [0]
        launch(plan, math, operands, starts, *map(_Operand._make, others.items()))
        return out

    def input(self, x: Tensor, norm: _Norm | None) -> Tensor:
        """A norm leaves its result in `normed_input`, where the product will find it.

        Only adapters read the wide one. Without any, just its shape is returned.
        """
        stages, like = self.stages, self.weights[0]
        if norm is None or not stages.recipe:
            return self.normed(x, norm)
        x = stages.rows(x)
        normed = stages.empty(like, *x.shape) if any(self.ranks) else None
        self.normed_input = out = self.room_for(*x.shape)
        programs, options, block = _row_blocks(*x.shape)
        named = _norm_arguments(x, norm)[2] | block
        stages.launch(
            _quantise_normed_kernel, programs, options, **named, normed=normed,
            out=out.values, scale=out.scale, DTYPE=_TRITON_DTYPES[like.dtype],
            MATH=self.math("n").constants,
        )  # fmt: skip
        return like.new_empty(x.shape) if normed is None else normed

    def stacked_weights(self, stacked: str, is_flipped: bool) -> tuple[list, Tensor]:
        """The matrices that forward reads, and a scale for each of their rows."""
        weights, math = self.wide_weights(), self.math(stacked)
        out = self.room_for(self.width, weights[0].shape[1])
        values, scale = self.quantise(_quantise_rows, math, weights, out)
        if stacked == "pair":
            return [values[self.part(0)], values[self.part(1)]], scale
        return [values], scale

    def transposed_weights(self, sizes: Tensor | None) -> tuple[list, Tensor]:
        weights, math = self.wide_weights(), self.math("k")
        out = self.room_for(weights[0].shape[1], self.width)
        values, scale = self.quantise(_quantise_columns, math, weights, out, sizes)
        return [values], scale

    def room_for_sizes(self) -> Tensor | None:
        """A lone layer needs none, and nor does fp8, whose values have exponents."""
        count, like = len(self.weights), self.weights[0]
        if count == 1 or self.stages.own.math.dtype.is_floating_point:
            return None
        return self.stages.empty(like, count, 1, dtype=torch.float32)

    def operands(
        self, stacked: str, x: Tensor, low: Any, thin: Any, is_flipped: bool = False
    ) -> dict:
        if not self.stages.recipe:
            return {}
        sizes = self.room_for_sizes() if stacked == "k" else None
        if stacked == "k":
            weights, weight_scale = self.transposed_weights(sizes)
        else:
            weights, weight_scale = self.stacked_weights(stacked, is_flipped)
        # The input comes last, so that the product finds it in the cache.
        input, input_scale = self.normed_input or self.quantise(
            _quantise_rows, self.math(stacked), [x], self.room_for(*x.shape), sizes
        )
        if stacked == "k" and thin is not None:
            thin = thin.T
        found = {"input": input, "low": low, "thin": thin} | _named_weights(weights)
        return found | {"a_scale": input_scale, "b_scale": weight_scale}

    def describe(
        self, ending: _Ending, operands: dict, stacked: str, is_near: bool = True
    ) -> _Product:
        in_loop = {name: operands[name] for name in ("input", *_WEIGHT_NAMES)}
        math, is_pair = self.math(stacked), stacked == "pair"
        has_adapter = operands["low"] is not None
        tiles = _byte_tiles(math, operands["input"].shape[1], has_adapter)
        stacked = "pair" if is_pair else "n"
        product = _describe_stack(ending, in_loop, stacked, False, is_near, tiles)
        product.arguments |= {x: operands[x] for x in operands.keys() - in_loop.keys()}
        product.arguments["up_start"] = self.starts[1] if is_pair else None
        _sum_in_8_bits(product, math)
        return product


class _StoredEightBitLinears(_EightBitLinears, _WidenedLinears):
    """In forward, weights that are all ready are multiplied as they are."""

    def takes_stored(self, stacked: str) -> bool:
        stored, math = [layer.stored for layer in self.layers], self.stages.own.math
        if stacked == "k" or not all(x and _is_ready(math, *x) for x in stored):
            return False
        weights = [weight for weight, _ in stored]
        return _are_alike(weights) and all(x.stride(1) == 1 for x in weights)

    def math(self, stacked: str) -> _Math:
        """A stored weight was not rotated, so the input is not either."""
        math = self.stages.own.math
        return math._replace(rotates=False) if self.takes_stored(stacked) else math

    def pair_as_read(self, pair: tuple[bool, bool]) -> tuple[bool, bool]:
        return pair if self.takes_stored("pair") else _IN_ORDER

    def stacked_weights(self, stacked: str, is_flipped: bool) -> tuple[list, Tensor]:
        if not self.takes_stored(stacked):
            return super().stacked_weights(stacked, is_flipped)
        stages, stored = self.stages, [layer.stored for layer in self.layers]
        stored = stored[::-1] if is_flipped else stored
        joined = stages.zeros(self.weights[0], self.width, 1, dtype=torch.float32)
        for i, (_, scale) in enumerate(stored):
            stages.in_torch(Tensor.copy_, joined[self.part(i)], scale)
        return [weight for weight, _ in stored], joined
