"""Which calls multiply in 8 bits"""

import math
from typing import Any, NamedTuple

from kgen.runtime.swap.calls import _FEW_ROWS, _OTHER_FORMAT, _Swap

# Each call quantises its weights, which fewer rows do not repay.
_ROWS_FOR_8_BITS = 4096


class _EightBits(NamedTuple):
    """What `kgen adopt --math` has asked for."""

    name: str
    kernels: dict[str, Any]  # For some of the kinds that have a wide one.
    min_rows: int = _ROWS_FOR_8_BITS

    @property
    def kind(self) -> str:
        """Its calls are counted under this too."""
        return f"math_{self.name}"

    @property
    def note(self) -> str:
        calls = f"calls of {self.min_rows} rows or more" if self.min_rows else "calls"
        return (
            f"--math {self.name} is on for {calls} of this swap's blocks and MLPs. "
            "It changes results."
        )

    def pick(self, swap: _Swap, kind: str, x: Any) -> Any:
        """The rows decide the result, so torch.compile must guard on a dynamic size."""
        reason = _FEW_ROWS if math.prod(x.shape[:-1]) < self.min_rows else None
        reason = reason if kind in self.kernels else _OTHER_FORMAT
        swap.count(self.kind, reason)
        return swap.kernels[kind] if reason else self.kernels[kind]


def _arithmetic_of(swap: _Swap) -> tuple | None:
    return swap.math and (swap.math.name, swap.math.min_rows)
