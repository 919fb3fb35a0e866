"""The ops of a block, on quantised weights"""

import argparse
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from kgen.runtime.precompile.calls import _SampleCall
from kgen.runtime.precompile.families.block import _BlockFamily
from kgen.runtime.precompile.families.quantised import _QuantisedFamily
from kgen.runtime.precompile.requests import _Sample
from kgen.runtime.table import _TableRow

_SCALE_FLAGS = "scales", "fp32_scales", "half_scales"


@dataclasses.dataclass(frozen=True)
class _QuantisedBlockFamily(_BlockFamily, _QuantisedFamily):
    def add_flags(self, parser: argparse.ArgumentParser) -> None:
        _BlockFamily.add_flags(self, parser)
        _QuantisedFamily.add_flags(self, parser)

    def with_flags(self, *given: Any, **flags: Any) -> Any:
        of_scales = {name: flags.pop(name) for name in _SCALE_FLAGS if name in flags}
        family = _QuantisedFamily.with_flags(self, **of_scales)
        return _BlockFamily.with_flags(family, *given, **flags)

    def can_run(self, row: _TableRow) -> bool:
        """N is the K of its last layer."""
        last_layer = dataclasses.replace(row, k=row.n)
        return super().can_run(row) and super().can_run(last_layer)

    def block_calls(self, sample: _Sample) -> Iterable[_SampleCall]:
        widths = math.gcd(sample.sizes["N"], sample.sizes["K"])
        for scales in self.scales_for(sample, widths):
            for call in super().block_calls(sample):
                for name in self.facts.operands.keys() & call.trainable.keys():
                    n, k = call.trainable.pop(name).shape
                    prefix = name.removesuffix("weight")
                    for key, x in self.stored(n, k, scales, sample).items():
                        call.others[prefix + key] = x
                yield call
