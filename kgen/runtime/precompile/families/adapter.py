"""A layer with a LoRA adapter: R is its rank"""

import argparse
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from kgen.runtime.precompile.calls import _SampleCall
from kgen.runtime.precompile.families.plain import _PlainFamily
from kgen.runtime.precompile.flags import _one_or_more
from kgen.runtime.precompile.requests import _Sample
from kgen.runtime.table import _TableRow


@dataclasses.dataclass(frozen=True)
class _AdapterFamily(_PlainFamily):
    layer: _PlainFamily  # That of the layer without its adapter.

    # Its flags.
    ranks: Sequence[int] = ()
    lora_input: bool = False

    def add_flags(self, parser: argparse.ArgumentParser) -> None:
        self.layer.add_flags(parser)
        parser.add_argument("--rank", type=int, action="append", required=True)
        parser.add_argument("--lora-input", action="store_true", help="the call has it")

    def with_flags(
        self,
        rank: int | Sequence[int] | None = None,
        lora_input: bool = False,
        **layer_flags: Any,
    ) -> "_AdapterFamily":
        ranks = _one_or_more(rank)
        if not ranks or not all(isinstance(each, int) and each > 0 for each in ranks):
            raise ValueError(f"rank must be 1 or more, got {rank!r}")
        layer = self.layer.with_flags(**layer_flags)
        return _AdapterFamily(self.facts, layer, ranks, lora_input)

    def can_run(self, row: _TableRow) -> bool:
        return self.layer.can_run(row)

    def calls(self, sample: _Sample) -> Iterable[_SampleCall]:
        for rank in self.ranks:
            with_rank = dataclasses.replace(sample, sizes=sample.sizes | {"R": rank})
            for call in self.layer.calls(with_rank):
                if "fp16" in self.facts.dtypes:
                    call.others["scaling"] = 2.0  # There, one above 1 adds a kernel.
                if self.lora_input:  # It is made from the input, and trains with it.
                    is_frozen = "input" in sample.flags.frozen
                    arguments = call.others if is_frozen else call.trainable
                    arguments["lora_input"] = torch.empty_like(call.trainable["input"])
                yield call
