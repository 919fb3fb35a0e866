"""A quantised layer of a block, which may stand for several of an op's"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from kgen.runtime.swap.sites.stored import _OnStoredWeight


class _StoredLayer(NamedTuple):
    site: _OnStoredWeight
    layer: Any
    prefixes: tuple[str, ...]
    heights: Any  # Of those layers, unless they are all alike.

    def parts(self) -> Iterator[tuple[int, int]]:
        """The first row of each of the op's layers, and the one after its last."""
        count = len(self.prefixes)
        heights = self.heights or [self.layer.out_features // count] * count
        return itertools.pairwise([0, *itertools.accumulate(heights)])

    def can_be_cut(self) -> bool:
        if len(self.prefixes) == 1 or self.site.held(self.layer) is None:
            return True
        stored = self.site.stored(self.layer)
        scale, grain = stored["scale"], 1
        if "nested" in stored:
            grain = 256 // math.gcd(256, scale.shape[1])
        elif scale.dim() == 2 and len(scale) < len(stored["weight"]):
            grain = 128
        return all(start % grain == 0 for start, _ in self.parts())

    def keywords(self) -> dict[str, Any]:
        stored = self.site.stored(self.layer)
        if len(self.prefixes) == 1:
            return {self.prefixes[0] + key: x for key, x in stored.items()}
        found: dict[str, Any] = {}
        for prefix, rows in zip(self.prefixes, self.parts(), strict=True):
            found |= {prefix + key: x for key, x in _stored_rows(stored, *rows).items()}
        return found


def _stored_rows(stored: dict[str, Any], start: int, stop: int) -> dict[str, Any]:
    weight, scale = stored["weight"], stored["scale"]
    found = {"weight": weight[start:stop], "scale": scale}
    if scale.dim() == 2:  # A row of it serves one row of the weight, or a block.
        height = 1 if len(scale) == len(weight) else 128
        found["scale"] = scale[start // height : math.ceil(stop / height)]
    if "nested" in stored:
        (quant_map, absmax, offset), width = stored["nested"], scale.shape[1]
        factors = absmax[start * width // 256 : math.ceil(stop * width / 256)]
        found["nested"] = quant_map, factors, offset
    return found
