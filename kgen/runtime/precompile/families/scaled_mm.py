"""A product of operands that come in 8 bits"""

import argparse
import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import torch

from kgen.runtime.precompile.calls import _meta_tensor, _plain_call, _SampleCall
from kgen.runtime.precompile.families.plain import _PlainFamily
from kgen.runtime.precompile.flags import _chosen_values, _OneOrMore
from kgen.runtime.precompile.requests import _Sample

# What may share a scale. The first is the default.
_SCALES_OF_A = "row", "tensor"
_SCALES_OF_B = "column", "tensor"
# Each reaches a kernel with strides of its own, which Triton specialises on.
_SHAPES_OF_ONE_VALUE = (), (1,), (1, 1)


@dataclasses.dataclass(frozen=True)
class _ScaledFamily(_PlainFamily):
    operand_dtype: str  # torch's name.

    # Its flags.
    scales_of_a: Sequence[str] = ()
    scales_of_b: Sequence[str] = ()

    def add_flags(self, parser: argparse.ArgumentParser) -> None:
        for flag, choices in ("--scale-a", _SCALES_OF_A), ("--scale-b", _SCALES_OF_B):
            about = f"what shares a scale; default: {choices[0]}"
            parser.add_argument(flag, action="append", choices=choices, help=about)

    def with_flags(
        self, scale_a: _OneOrMore = None, scale_b: _OneOrMore = None
    ) -> "_ScaledFamily":
        of_a = _chosen_values("scale_a", scale_a, _SCALES_OF_A) or _SCALES_OF_A[:1]
        of_b = _chosen_values("scale_b", scale_b, _SCALES_OF_B) or _SCALES_OF_B[:1]
        return dataclasses.replace(self, scales_of_a=of_a, scales_of_b=of_b)

    def calls(self, sample: _Sample) -> Iterable[_SampleCall]:
        m, n = sample.sizes["M"], sample.sizes["N"]
        shapes: dict[str, Sequence[tuple[int, ...]]] = {
            "row": [(m, 1)],
            "column": [(1, n)],
            "tensor": _SHAPES_OF_ONE_VALUE,
        }
        of_a = [shape for kind in self.scales_of_a for shape in shapes[kind]]
        of_b = [shape for kind in self.scales_of_b for shape in shapes[kind]]
        dtype = getattr(torch, self.operand_dtype)
        for shape_a, shape_b in itertools.product(of_a, of_b):
            call = _plain_call(self.facts, sample)
            for name in self.facts.operands:  # Neither gets a gradient.
                call.others[name] = call.trainable.pop(name).to(dtype)
            call.others["scale_a"] = _meta_tensor(shape_a, torch.float32)
            call.others["scale_b"] = _meta_tensor(shape_b, torch.float32)
            yield call
