"""A layer on a quantised weight"""

import argparse
import dataclasses
import math
from collections.abc import Iterable, Sequence

import torch

from kgen.runtime.precompile.calls import (
    _TORCH_DTYPES,
    _meta_tensor,
    _plain_call,
    _SampleCall,
)
from kgen.runtime.precompile.families.plain import _PlainFamily
from kgen.runtime.precompile.flags import _chosen_values, _does_not_apply
from kgen.runtime.precompile.requests import _Sample
from kgen.runtime.table import _TableRow


@dataclasses.dataclass(frozen=True)
class _QuantisedFamily(_PlainFamily):
    stored_dtype: str  # torch's name for what holds the weight,
    per_item: int  # and how many values each of those holds.
    # What may share a scale: "tensor", "row", "block" or a group's size. The first is
    # what `quantize` gives.
    scale_choices: Sequence[str]

    # Its flags.
    scales: Sequence[str] = ()
    scales_are_fp32: bool = False

    @property
    def dtype_flag(self) -> str | None:
        """The flag for scales in another dtype than `quantize` gives."""
        if list(self.facts.dtypes) == ["fp32"]:
            return None
        return "fp32_scales" if list(self.facts.dtypes) == ["bf16"] else "half_scales"

    def add_flags(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        about = f"what shares a scale; default: {self.scale_choices[0]}"
        add("--scales", action="append", choices=self.scale_choices, help=about)
        if self.dtype_flag == "fp32_scales":
            add("--fp32-scales", action="store_true", help="default: bf16")
        elif self.dtype_flag == "half_scales":
            add("--half-scales", action="store_true", help="default: fp32")

    def with_flags(
        self,
        scales: int | str | Sequence[int | str] | None = None,
        fp32_scales: bool = False,
        half_scales: bool = False,
    ) -> "_QuantisedFamily":
        for name, value in (("fp32_scales", fp32_scales), ("half_scales", half_scales)):
            if value and name != self.dtype_flag:
                raise _does_not_apply(self.facts, name)
        chosen = _chosen_values("scales", scales, self.scale_choices)
        are_fp32 = fp32_scales if self.dtype_flag == "fp32_scales" else not half_scales
        return dataclasses.replace(
            self, scales=chosen or self.scale_choices[:1], scales_are_fp32=are_fp32
        )

    def can_run(self, row: _TableRow) -> bool:
        return row.k is not None and row.k % self.per_item == 0

    def calls(self, sample: _Sample) -> Iterable[_SampleCall]:
        n, k = sample.sizes["N"], sample.sizes["K"]
        stored_dtype = getattr(torch, self.stored_dtype)
        scale_dtype = _TORCH_DTYPES["fp32" if self.scales_are_fp32 else sample.dtype]
        for scales in self.scales_for_a_row(k) if sample.row else self.scales:
            if k % self.per_item or not _group_divides(scales, k):
                packing = f"{self.per_item} and of " if self.per_item > 1 else ""
                raise ValueError(f"K must be a multiple of {packing}the group, got {k}")
            call = _plain_call(self.facts, sample)
            del call.trainable["weight"]
            call.others["weight"] = _meta_tensor((n, k // self.per_item), stored_dtype)
            call.others["scale"] = _meta_tensor(_scale_shape(scales, n, k), scale_dtype)
            yield call

    def scales_for_a_row(self, k: int) -> Sequence[str]:
        """If none of the chosen groups divides its K, it takes the first that does."""
        possible = [each for each in self.scale_choices if _group_divides(each, k)]
        return [each for each in self.scales if each in possible] or possible[:1]


def _group_divides(scales: str, k: int) -> bool:
    """True of scales that have no groups."""
    return not scales.isdigit() or k % int(scales) == 0


def _scale_shape(scales: str, n: int, k: int) -> tuple[int, ...]:
    if scales == "tensor":
        return (1,)
    if scales == "row":
        return n, 1
    if scales == "block":
        return math.ceil(n / 128), math.ceil(k / 128)
    return n, k // int(scales)
