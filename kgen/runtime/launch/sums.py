"""The buffers for a vector's gradient"""

import math
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from kgen.runtime.launch.plan import _allocate_zeros, _elementwise_block, _Plan
from kgen.runtime.planner.problems import _rounded


def _plan_sums(
    plan: _Plan, name: str, shape: Sequence[int], form: str, ordered: bool
) -> Tensor:
    """A view of `shape` in which all that _add_sums must add up has one address.

    If `ordered`, each block has a slot of its own, so that no two adds race.
    """
    axis, other = (-1, -2) if form == "row" else (-2, -1)
    block = _elementwise_block(shape[-1])
    slots = triton.cdiv(_rounded(shape[axis]), block[axis]) if ordered else 1
    vector = [*shape[:-2], shape[other]]
    _allocate_zeros(plan, name, (slots, *vector))
    strides = [vector[-1], 1, 1][-len(shape) :]
    strides[axis] = math.prod(vector) if ordered else 0
    return torch.empty_strided(shape, strides, device="meta")


def _sum_slots(
    slots: Tensor | None, shape: Sequence[int], ordered: bool
) -> Tensor | None:
    if slots is None:
        return None
    return (slots.sum(0) if ordered else slots).view(shape)


def _vector_shape(shape: Sequence[int], form: str) -> tuple[int, ...]:
    """That of a row or a column which broadcasts to `shape`."""
    if form == "row":
        return *shape[:-1], 1
    return (1,) * (len(shape) - 1) + (shape[-1],)
