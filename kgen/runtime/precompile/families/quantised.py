"""A layer on a quantised weight"""

import argparse
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class _QuantisedFamily(_PlainFamily):
    stored_dtype: str  # torch's name for what holds the weight,
    per_item: int  # and how many values each of those holds.
    # What may share a scale: "tensor", "row", "block" or a group's size, and "nested"
    # for nf4's quantised scales. The first is what `quantize` gives.
    scale_choices: Sequence[str]

    # Its flags.
    scales: Sequence[str] = ()
    scales_are_fp32: bool = False

    @property
    def dtype_flag(self) -> str | None:
        """The flag for scales in another dtype than `quantize` gives."""
        if list(self.facts.dtypes) == ["fp32"] or "nested" in self.scale_choices:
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
    ) -> Any:
        for name, value in (("fp32_scales", fp32_scales), ("half_scales", half_scales)):
            if value and name != self.dtype_flag:
                raise _does_not_apply(self.facts, name)
        chosen = _chosen_values("scales", scales, self.scale_choices)
        are_fp32 = fp32_scales if self.dtype_flag == "fp32_scales" else not half_scales
        return dataclasses.replace(
            self, scales=chosen or self.scale_choices[:1], scales_are_fp32=are_fp32
        )

    def can_run(self, row: _TableRow) -> bool:
        return (
            row.k is not None
            and row.k % self.per_item == 0
            and bool(self.groups(row.k))
        )

    def calls(self, sample: _Sample) -> Iterable[_SampleCall]:
        n, k = sample.sizes["N"], sample.sizes["K"]
        for scales in self.scales_for(sample, k):
            call = _plain_call(self.facts, sample)
            del call.trainable["weight"]
            call.others.update(self.stored(n, k, scales, sample))
            yield call

    def stored(self, n: int, k: int, scales: str, sample: _Sample) -> dict[str, Any]:
        """The arguments for one weight."""
        if k % self.per_item or not _group_divides(scales, k):
            packing = f"{self.per_item} and of " if self.per_item > 1 else ""
            raise ValueError(f"K must be a multiple of {packing}the group, got {k}")
        weight = _meta_tensor(
            (n, k // self.per_item), getattr(torch, self.stored_dtype)
        )
        if scales == "nested":
            shapes = (256,), (math.ceil(n * k / 64 / 256),), ()
            nested = [_meta_tensor(shape, torch.float32) for shape in shapes]
            scale = _meta_tensor((n, k // 64), torch.uint8)
            return {"weight": weight, "scale": scale, "nested": nested}
        dtype = _TORCH_DTYPES["fp32" if self.scales_are_fp32 else sample.dtype]
        return {
            "weight": weight,
            "scale": _meta_tensor(_scale_shape(scales, n, k), dtype),
        }

    def groups(self, k: int) -> list[str]:
        return [each for each in self.scale_choices if _group_divides(each, k)]

    def scales_for(self, sample: _Sample, k: int) -> Sequence[str]:
        """If no chosen group divides a row's K, it takes the first that does."""
        if not sample.row:
            return self.scales
        possible = self.groups(k)
        return [each for each in self.scales if each in possible] or possible[:1]


def _group_divides(scales: str, k: int) -> bool:
    """True of scales that have no groups."""
    size = "64" if scales == "nested" else scales
    return not size.isdigit() or k % int(size) == 0


def _scale_shape(scales: str, n: int, k: int) -> tuple[int, ...]:
    if scales == "tensor":
        return (1,)
    if scales == "row":
        return n, 1
    if scales == "block":
        return math.ceil(n / 128), math.ceil(k / 128)
    return n, k // int(scales)
