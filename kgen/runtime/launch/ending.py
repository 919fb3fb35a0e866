"""What the ending of a tile reads and writes"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kgen.runtime.launch.arguments import _Argument
from kgen.runtime.launch.plan import _as_matrix, _in_form, _Plan


class _Ending:
    """Gathers the arguments of a product's ending, by the names of its parameters."""

    def __init__(self, plan: _Plan, out: Tensor) -> None:
        self.plan, self.shape = plan, out.shape
        self.matrices: dict[str, Any] = {"out": _as_matrix(plan, "out", out, out.shape)}
        self.others: dict[str, Any] = {}
        # For each value of the result: the bytes that are read, and kept beside it.
        self.loaded = self.kept = 0

    def read(self, name: str, x: Tensor | None, form: str) -> None:
        self.matrices[name] = _as_matrix(self.plan, name, x, self.shape, form)
        if x is not None and form == "full":
            self.loaded = max(self.loaded, x.itemsize)

    def write(self, name: str, x: Tensor | None) -> None:
        self.matrices[name] = _as_matrix(self.plan, name, x, self.shape)
        if x is not None:
            self.kept += x.itemsize

    def number(self, name: str) -> None:
        """A float that may change between calls."""
        self.others[name] = _Argument(name)

    def constant(self, name: str, value: Any) -> None:
        self.others[name] = value


def _read_bias(ending: _Ending, bias: Tensor | None, vectors: Sequence[str]) -> Any:
    """Reads it as one of these forms of vector if it is one, and otherwise in full."""
    form = None
    if bias is not None:
        bias, form = _as_matrix(ending.plan, "bias", bias, ending.shape), "full"
        for vector in vectors:
            repeated = -2 if vector == "column" else -1
            repeats = bias.shape[repeated] == 1 or bias.stride(repeated) == 0
            if form == "full" and repeats:
                bias, form = _in_form(bias, vector), vector
        if form == "full":
            ending.loaded = max(ending.loaded, bias.itemsize)
    ending.matrices["bias"], ending.others["BIAS"] = bias, form
    return form
