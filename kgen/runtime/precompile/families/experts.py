"""The experts

B counts the experts, and M the tokens. N is an expert's width, and K the model's.
"""

import argparse
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from kgen.runtime.precompile.calls import _meta_tensor, _plain_call, _SampleCall
from kgen.runtime.precompile.families.plain import _PlainFamily
from kgen.runtime.precompile.flags import _chosen_values, _does_not_apply, _one_or_more
from kgen.runtime.precompile.requests import _Request, _Sample
from kgen.runtime.table import _TableRow

_EXPERT_SWITCHES = "limits", "interleaved", "transposed"


@dataclasses.dataclass(frozen=True)
class _ExpertsFamily(_PlainFamily):
    """In its facts, W is the gate's and the up weight's N together, and T is `top`.
    R is an adapter's rank.
    """

    # Its flags.
    top: int = 0
    int32: bool = False
    given: Sequence[str] = ()
    ranks: Sequence[int] = ()

    @property
    def has_adapters(self) -> bool:
        return "down_lora_a" in self.facts.inputs

    @property
    def choices(self) -> list[str]:
        biases = [name for name in self.facts.inputs if name.endswith("bias")]
        adapters = ["gate_up_lora", "down_lora"] if self.has_adapters else []
        return [*biases, *_EXPERT_SWITCHES, *adapters]

    def add_flags(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("--top", type=int, help="experts for each token of --shape")
        add("--int32", action="store_true", help="the indices are int32")
        add("--given", action="append", choices=self.choices, help="the call has it")
        if self.has_adapters:
            add("--rank", type=int, action="append", required=True, help="an adapter's")

    def with_flags(
        self, top: int = 0, int32: bool = False, given: Any = None, rank: Any = None
    ) -> "_ExpertsFamily":
        ranks = _one_or_more(rank)
        if ranks and not self.has_adapters:
            raise _does_not_apply(self.facts, "rank")
        are_whole = all(isinstance(each, int) and each > 0 for each in ranks)
        if self.has_adapters and not (ranks and are_whole):
            raise ValueError(f"rank must be 1 or more, got {rank!r}")
        given = _chosen_values("given", given, self.choices)
        return dataclasses.replace(self, top=top, int32=int32, given=given, ranks=ranks)

    def given_for(self, row: _TableRow | None) -> list[str]:
        """A row's `given` adds to the flags. Unless one adapter is named, both are."""
        words = row.given.lower().split() if row and row.given else []
        given = [*self.given, *_chosen_values("given", words, self.choices)]
        if not any(name.endswith("lora") for name in given):
            given += [name for name in self.choices if name.endswith("lora")]
        return given

    def size_columns(self) -> list[str]:
        return [*super().size_columns(), "top"]

    def can_run(self, row: _TableRow) -> bool:
        return row.top is not None and row.batch is not None and row.top <= row.batch

    def requests(self, request: _Request) -> Iterable[_Request]:
        has_top = isinstance(self.top, int) and self.top > 0
        if not has_top and request.row is None:  # A row has its own.
            raise ValueError(f"--top must be 1 or more for a shape, got {self.top!r}")
        self.given_for(request.row)  # It refuses a wrong word.
        yield request

    def calls(self, sample: _Sample) -> Iterable[_SampleCall]:
        """Each kernel has one adapter, so these calls cover any pair of the ranks."""
        top = sample.row.top if sample.row and sample.row.top else self.top
        for rank in self.ranks or [0]:
            sizes = sample.sizes | {"W": 2 * sample.sizes["N"], "T": top, "R": rank}
            yield self.call(dataclasses.replace(sample, sizes=sizes))

    def call(self, sample: _Sample) -> _SampleCall:
        call, given = _plain_call(self.facts, sample), self.given_for(sample.row)
        for name in self.facts.inputs:
            if not name.startswith(("top_k_weights", *given)):
                del call.trainable[name]
        index_dtype = torch.int32 if self.int32 else torch.int64
        shape = sample.sizes["M"], sample.sizes["T"]
        call.others["top_k_index"] = _meta_tensor(shape, index_dtype)
        if "limits" in given:  # Any limits, alpha and offset have the same kernels.
            call.others["gate_limit"] = 1.0
        if "interleaved" in given:
            call.others["interleaved"] = True
        if "transposed" in given:
            for name in "gate_up_weight", "down_weight":
                x = call.trainable[name]
                call.trainable[name] = _meta_tensor(x.shape, x.dtype, transposed=True)
        return call
