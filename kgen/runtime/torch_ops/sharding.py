"""DTensor's rules"""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_PENDING_RULES: dict[Any, Callable] = {}  # The rules that DTensor has yet to be given.


def _sharding_rules(schema: str, axes: str, *args: Any) -> Iterator[tuple[list, list]]:
    """Any one axis may be sharded. A result that lacks it is then a partial sum."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    def place(names: str, shape: Sequence[int], axis: str, other: Any) -> Any:
        dim = len(shape) - len(names) + names.find(axis)  # Aligned as they broadcast.
        return Shard(dim) if axis in names and dim >= 0 and shape[dim] > 1 else other

    ins, outs = (side.split() for side in axes.split("->"))
    given = [(names, x.shape) for names, x in zip(ins, args, strict=False) if x]
    yield [Replicate()] * len(outs), [Replicate()] * len(given)
    named = dict(zip(re.findall(r"(\w+)[,)]", schema), args, strict=False))
    if named.get("fused"):  # An epilogue needs the whole sum.
        axes = axes.replace("K", "")
    for axis in sorted(filter(str.isalpha, set(axes))):
        lacking = Partial() if axis == "K" else Replicate()  # A bias is added once.
        placed = [place(names, shape, axis, lacking) for names, shape in given]
        if any(x.is_shard() for x in placed):
            yield [place(x, [2] * args[0].ndim, axis, Partial()) for x in outs], placed


def _teach_dtensor() -> None:
    """DTensor is slow to import, so it gets its rules only once someone else has."""
    while _PENDING_RULES and "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor.experimental import register_sharding

        op, rules = _PENDING_RULES.popitem()
        register_sharding(op)(rules)


# torch.compile runs it rather than traces it. The decorator for that imports Dynamo.
vars(_teach_dtensor)["_dynamo_marked_constant"] = True
