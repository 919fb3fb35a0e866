"""The grouped product: B counts the groups, and M the rows of them all"""

from collections.abc import Iterable

import torch

from kgen.runtime.precompile.calls import _meta_tensor, _plain_call, _SampleCall
from kgen.runtime.precompile.families.plain import _PlainFamily
from kgen.runtime.precompile.requests import _Sample


class _GroupedFamily(_PlainFamily):
    def calls(self, sample: _Sample) -> Iterable[_SampleCall]:
        groups, m, n = (sample.sizes[axis] for axis in "BMN")
        call = _plain_call(self.facts, sample)
        call.others["offs"] = _meta_tensor((groups,), torch.int32)
        if sample.layout == "TN":  # Here the groups divide the sum: (K, M) by (M, N).
            rows = call.trainable["mat_a"].contiguous()
            call.trainable["mat_a"] = rows.T
            call.trainable["mat_b"] = _meta_tensor((m, n), rows.dtype)
        yield call
