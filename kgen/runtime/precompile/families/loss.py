"""The loss: M counts the tokens, N the vocabulary, and K is the width"""

import argparse
import dataclasses
import itertools
from collections.abc import Iterable

import torch

from kgen.runtime.planner.chunks import _chunk_rows
from kgen.runtime.precompile.calls import (
    _TORCH_DTYPES,
    _meta_tensor,
    _plain_call,
    _SampleCall,
)
from kgen.runtime.precompile.families.plain import _PlainFamily
from kgen.runtime.precompile.flags import _does_not_apply
from kgen.runtime.precompile.requests import _Request, _Sample
from kgen.runtime.precompile.shapes import _sampled_sizes

_USUAL_MAX_SCRATCH = 2**30


@dataclasses.dataclass(frozen=True)
class _LossFamily(_PlainFamily):
    is_a_loss: bool  # Or it gives log-probabilities, and has fewer options.
    takes_class_weights: bool
    trains_through_epilogue: bool

    # Its flags.
    max_scratch: int = _USUAL_MAX_SCRATCH
    label_smoothing: bool = False
    class_weights: bool = False
    probabilities: bool = False

    def add_flags(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("--max-scratch", type=int, default=self.max_scratch, help="as in the call")
        if not self.is_a_loss:
            return
        add("--label-smoothing", action="store_true", help="the call has it")
        if self.takes_class_weights:
            add("--class-weights", action="store_true", help="the call has weight")
        add("--probabilities", action="store_true", help="target holds them")

    def with_flags(
        self,
        max_scratch: int = _USUAL_MAX_SCRATCH,
        label_smoothing: bool = False,
        class_weights: bool = False,
        probabilities: bool = False,
    ) -> "_LossFamily":
        if not isinstance(max_scratch, int) or max_scratch < 1:
            wanted = "max_scratch must be an int from 1 up"
            raise ValueError(f"{self.facts.function}: {wanted}, got {max_scratch!r}")
        if class_weights and not self.takes_class_weights:
            raise _does_not_apply(self.facts, "class_weights")
        if label_smoothing and not self.is_a_loss:
            raise _does_not_apply(self.facts, "label_smoothing")
        if probabilities and not self.is_a_loss:
            raise _does_not_apply(self.facts, "probabilities")
        return dataclasses.replace(
            self,
            max_scratch=max_scratch,
            label_smoothing=label_smoothing,
            class_weights=class_weights,
            probabilities=probabilities,
        )

    def requests(self, request: _Request) -> Iterable[_Request]:
        """A last chunk may have any size, so a range of tokens is cut to its chunks."""
        yield request
        tokens, vocabularies = request.shape["M"], request.shape["N"]
        if len(tokens) == 1:
            return
        has_slopes = self.trains_through_epilogue and self.label_smoothing
        for dtype, n in itertools.product(request.flags.dtypes, vocabularies):
            itemsize = _TORCH_DTYPES[dtype].itemsize
            chunk = _chunk_rows(n, itemsize, has_slopes, self.max_scratch)
            for last_chunk in _sampled_last_chunks(tokens, chunk):
                m = chunk + last_chunk  # One whole chunk stands for any number.
                shape = request.shape | {"M": range(m, m + 1), "N": range(n, n + 1)}
                yield dataclasses.replace(request, shape=shape)

    def calls(self, sample: _Sample) -> Iterable[_SampleCall]:
        tokens, vocabulary = sample.sizes["M"], sample.sizes["N"]
        dtype = _TORCH_DTYPES[sample.dtype]
        reductions = [
            {"reduction": "mean"},
            {"reduction": "none"},
        ]  # "sum" is as "mean".
        for options in reductions if self.is_a_loss else [{}]:
            call = _plain_call(self.facts, sample)
            call.others.update(options)
            call.others["max_scratch"] = self.max_scratch
            if self.probabilities:
                call.others["target"] = _meta_tensor((tokens, vocabulary), dtype)
            else:
                call.others["target"] = _meta_tensor((tokens,), torch.int64)
            if self.label_smoothing:  # Any amount has the same kernels.
                call.others["label_smoothing"] = 0.125
            if self.class_weights:
                call.others["weight"] = _meta_tensor((vocabulary,), dtype)
            yield call


def _sampled_last_chunks(tokens: range, chunk: int) -> list[int]:
    """Sizes that stand for the last chunk of each call that has several."""
    early = tokens[: 2 * chunk]  # Later ones repeat the last chunks of these.
    last_chunks = {(m - 1) % chunk + 1 for m in early if m > chunk}
    if not last_chunks:
        return []
    return _sampled_sizes(range(min(last_chunks), max(last_chunks) + 1), "M", "MNK")
