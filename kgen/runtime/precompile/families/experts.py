"""The experts

B counts the experts, and M the tokens. N is an expert's width, and K the model's.
"""

import argparse
import dataclasses
from collections.abc import Iterable

import torch

from kgen.runtime.precompile.calls import _meta_tensor, _plain_call, _SampleCall
from kgen.runtime.precompile.families.plain import _PlainFamily
from kgen.runtime.precompile.requests import _Request, _Sample
from kgen.runtime.table import _TableRow


@dataclasses.dataclass(frozen=True)
class _ExpertsFamily(_PlainFamily):
    """In its facts, W is the gate's and the up weight's N together, and T is `top`."""

    # Its flags.
    top: int = 0
    int32: bool = False

    def add_flags(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--top", type=int, help="experts for each token of --shape")
        parser.add_argument(
            "--int32", action="store_true", help="the indices are int32"
        )

    def with_flags(self, top: int = 0, int32: bool = False) -> "_ExpertsFamily":
        return dataclasses.replace(self, top=top, int32=int32)

    def size_columns(self) -> list[str]:
        return [*super().size_columns(), "top"]

    def can_run(self, row: _TableRow) -> bool:
        return row.top is not None and row.batch is not None and row.top <= row.batch

    def requests(self, request: _Request) -> Iterable[_Request]:
        has_top = isinstance(self.top, int) and self.top > 0
        if not has_top and request.row is None:  # A row has its own.
            raise ValueError(f"--top must be 1 or more for a shape, got {self.top!r}")
        yield request

    def calls(self, sample: _Sample) -> Iterable[_SampleCall]:
        top = sample.row.top if sample.row and sample.row.top else self.top
        sizes = sample.sizes | {"W": 2 * sample.sizes["N"], "T": top}
        call = _plain_call(self.facts, dataclasses.replace(sample, sizes=sizes))
        index_dtype = torch.int32 if self.int32 else torch.int64
        call.others["top_k_index"] = _meta_tensor((sizes["M"], top), index_dtype)
        yield call
