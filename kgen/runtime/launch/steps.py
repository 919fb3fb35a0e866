"""The steps of a plan"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kgen.runtime.launch.arguments import _Argument
from kgen.runtime.launch.machine import _machine


class _Step:
    def run(self, values: dict) -> None:
        raise NotImplementedError


class _Allocate(_Step):
    """Adds an empty tensor to the call's values."""

    def __init__(self, name: str, like: Tensor, make: Callable[..., Tensor]) -> None:
        self.name, self.make = name, make
        self.layout = tuple(like.shape), like.stride(), like.dtype

    def run(self, values: dict) -> None:
        values[self.name] = self.make(*self.layout)


class _Derive(_Step):
    """Adds what torch's own ops make of the call's values."""

    def __init__(self, name: str, function: Callable[[dict], Any]) -> None:
        self.name, self.function = name, function

    def run(self, values: dict) -> None:
        values[self.name] = self.function(values)


class _Exchange(_Step):
    """Gives two of the call's values each other's names."""

    def __init__(self, one: str, other: str) -> None:
        self.one, self.other = one, other

    def run(self, values: dict) -> None:
        values[self.one], values[self.other] = values[self.other], values[self.one]


class _Launch(_Step):
    def __init__(
        self, kernel: Any, programs: int, options: dict, args: list, device: int | None
    ) -> None:
        self.kernel, self.programs, self.options = kernel, programs, options
        self.args, self.device = args, device
        self.binders = [
            (i, x.bind) for i, x in enumerate(args) if isinstance(x, _Argument)
        ]
        self.tf32_operands = 0  # How many of its descriptors must round to TF32.
        self.compiled = None  # From its first run on.

    def run(self, values: dict) -> None:
        args = self.args.copy()
        for i, bind in self.binders:
            args[i] = bind(values)
        _machine.launch(self, args, self.device)
