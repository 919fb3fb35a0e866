"""The steps of a plan"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kgen.runtime.launch.arguments import _Argument, _Sizes
from kgen.runtime.launch.machine import _machine


class _Step:
    """Two steps with equal `facts` differ only in their `sizes`. So given the other's
    sizes, each does the other's work.
    """

    facts: tuple
    sizes: _Sizes = ()
    is_for_torch = False  # Whether it calls torch, or makes what such a call takes.

    def run(self, values: dict, sizes: _Sizes) -> None:
        raise NotImplementedError


class _Allocate(_Step):
    """Adds a new tensor to the call's values."""

    def __init__(self, name: str, like: Tensor, make: Callable[..., Tensor]) -> None:
        self.name, self.make, self.rank, self.dtype = name, make, like.dim(), like.dtype
        self.facts, self.sizes = (name, like.dtype), (*like.shape, *like.stride())

    def run(self, values: dict, sizes: _Sizes) -> None:
        rank = self.rank
        values[self.name] = self.make(sizes[:rank], sizes[rank:], self.dtype)


class _CopyRows(_Step):
    """Replaces a tensor by a matrix, whose rows are its leading dimensions."""

    def __init__(self, name: str, broadcast_shape: _Sizes) -> None:
        self.name, self.facts, self.sizes = name, (name,), broadcast_shape

    def run(self, values: dict, sizes: _Sizes) -> None:
        values[self.name] = values[self.name].expand(sizes).flatten(0, -2)


class _Derive(_Step):
    """Adds what torch's own ops make of the call's values."""

    def __init__(self, name: str, function: Callable[[dict], Any]) -> None:
        self.name, self.function = self.facts = name, function

    def run(self, values: dict, sizes: _Sizes) -> None:
        values[self.name] = self.function(values)


class _Exchange(_Step):
    """Gives two of the call's values each other's names."""

    def __init__(self, one: str, other: str) -> None:
        self.one, self.other = self.facts = one, other

    def run(self, values: dict, sizes: _Sizes) -> None:
        values[self.one], values[self.other] = values[self.other], values[self.one]


class _Launch(_Step):
    def __init__(
        self, kernel: Any, programs: int, options: dict, args: list, device: int | None
    ) -> None:
        self.kernel, self.programs, self.options = kernel, programs, options
        self.device = device
        self.tf32_operands = 0  # How many of its descriptors must round to TF32.
        self.compiled: Any = None  # From its first run on.

        self.fixed: list = list(args)  # The arguments that no size or call changes,
        self.numbers: list[tuple[int, int]] = []  # those that are one of `sizes`,
        self.bound: list[tuple[int, Callable, slice]] = []  # and the others.
        for i, x in enumerate(args):
            start = len(self.sizes)
            if isinstance(x, _Argument):
                self.sizes += x.sizes
                self.bound.append((i, x.bind, slice(start, len(self.sizes))))
                self.fixed[i] = x.facts
            elif type(x) is int:
                self.sizes += (x,)
                self.numbers.append((i, start))
                self.fixed[i] = int
        self.facts = kernel, programs, options, self.fixed
        self.with_own_sizes = self.with_sizes(self.sizes)

    def with_sizes(self, sizes: _Sizes) -> tuple[list, list]:
        """The arguments that are known then, and how a call binds each other one."""
        args = self.fixed.copy()
        for i, place in self.numbers:
            args[i] = sizes[place]
        return args, [(i, bind, sizes[part]) for i, bind, part in self.bound]

    def run(self, values: dict, sizes: _Sizes) -> None:
        is_own = sizes is self.sizes
        args, binders = self.with_own_sizes if is_own else self.with_sizes(sizes)
        args = args.copy()
        for i, bind, part in binders:
            args[i] = bind(values, part)
        _machine.launch(self, args, self.device)
