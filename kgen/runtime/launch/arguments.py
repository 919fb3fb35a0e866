"""A kernel's arguments

A plan is made once for a layout, so it holds no tensor. It holds these instead,
and each call binds them to its own values, which it keeps by name.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_Sizes = tuple[int, ...]


class _Operand(NamedTuple):
    """One of a call's tensors while it is planned: its name, and its layout."""

    name: str
    view: Tensor

    @property
    def mT(self) -> "_Operand":
        return _Operand(self.name, self.view.mT)


class _Argument:
    """One of the call's values, as it is. `facts` and `sizes` are as in a _Step."""

    def __init__(self, name: str, sizes: _Sizes = (), block: Sequence = ()) -> None:
        self.name, self.sizes, self.block = name, sizes, block
        self.facts = type(self), name, block

    def rename(self, aliases: dict) -> None:
        self.name = aliases.get(self.name, self.name)

    def bind(self, values: dict, sizes: _Sizes) -> Any:
        return values[self.name]


class _ByPointer(_Argument):
    """A tensor as its pointer, its last two sizes and its strides."""

    def __init__(self, name: str, view: Tensor) -> None:
        super().__init__(name, (*view.shape[-2:], *view.stride()))

    def bind(self, values: dict, sizes: _Sizes) -> Any:
        return (values[self.name],) + sizes


class _Descriptor(TensorDescriptor):
    """It skips Triton's checks on every call: _tma_can_load made them for the plan."""

    def __init__(self, base: Tensor, sizes: _Sizes, block: Sequence) -> None:
        self.base, self.block_shape, rank = base, block, len(block)
        self.shape, self.strides = sizes[:rank], sizes[rank:]


class _ByTma(_Argument):
    """A tensor as a TMA descriptor."""

    def __init__(self, name: str, shape: Sequence, strides: Sequence, block: list):
        super().__init__(name, (*shape, *strides), block)

    def bind(self, values: dict, sizes: _Sizes) -> Any:
        return _Descriptor(values[self.name], sizes, self.block)


def _in_blocks(operand: _Operand, rows: int, cols: int, tma: bool) -> _Argument:
    """A matrix of which a kernel takes rows x cols at a time."""
    name, x = operand
    if not tma:
        return _ByPointer(name, x)
    if _is_transposed(x):
        x, rows, cols = x.mT, cols, rows
    return _ByTma(name, x.shape, x.stride(), [1, rows, cols][-x.dim() :])


def _is_transposed(x: Tensor) -> bool:
    return x.stride()[-2] == 1 and x.stride()[-1] != 1


def _tma_can_load(x: Tensor) -> bool:
    """TMA reads contiguous rows that each start at a multiple of 16 bytes."""
    starts = math.gcd(x.data_ptr(), *(step * x.itemsize for step in x.stride()[:-1]))
    return starts % 16 == 0 and x.stride(-1) == 1 and x.stride(-2) > 0


def _tma_can_store(x: Tensor) -> bool:
    """TMA stores 16 bytes at a time, even past a row's end."""
    return _tma_can_load(x) and x.shape[-1] * x.itemsize % 16 == 0
