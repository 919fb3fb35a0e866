"""One plan for a range of rows

Batches without padding have another number of rows in each call, and planning takes
ten times as long as a call. So a range of rows that the planner rounds alike is
planned at both its ends. If those plans differ only in sizes that are multiples of
the rows, a call in between just multiplies. Otherwise each layout gets its own plan.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.launch.arguments import _Sizes
from kgen.runtime.launch.plan import _Plan
from kgen.runtime.launch.steps import _Step
from kgen.runtime.planner.problems import _grain, _rounded


class _StandIn(torch.nn.Parameter):
    """A meta tensor that claims to be on a call's device."""

    device: Any = None


def _stand_in(x: Tensor | None, rows: int, other_rows: int) -> Tensor | None:
    """The layout that x would have with `other_rows` in place of its `rows`."""
    if x is None:
        return None
    shape, strides = (
        [size if size % rows else size // rows * other_rows for size in sizes]
        for sizes in (x.shape, x.stride())
    )
    memory = torch.empty(2**56, dtype=x.dtype, device="meta")
    offset = x.data_ptr() % 16 // x.itemsize
    found = _StandIn(memory.as_strided(shape, strides, offset), requires_grad=False)
    found.device = x.device
    return found


def _multiples(tensors: dict, rows: int) -> _Sizes:
    """Those of `rows` that the planner may round: sizes, and leading sizes joined."""
    shapes = [x.shape for x in tensors.values() if x is not None]
    sizes = {size for shape in shapes for size in (*shape, math.prod(shape[:-1]))}
    return tuple({1} | {size // rows for size in sizes if size and size % rows == 0})


def _range_round(rows: int, multiples: _Sizes) -> range:
    """The rows whose multiples all round as those of `rows` do."""
    starts, stops = [], []
    for multiple in multiples:
        top = _rounded(multiple * rows)
        starts.append((top - _grain(top)) // multiple + 1)
        stops.append(top // multiple + 1)
    return range(max(starts), min(stops))


class _RangePlan:
    """`scaled` has, for each step, the places and factors of the sizes that vary."""

    def __init__(self, plan: _Plan, scaled: list[list[tuple[int, int]]]) -> None:
        self.device = plan.device
        factors = {factor for sizes in scaled for _, factor in sizes}
        # A launch keeps its kernel, and Triton has one for sizes that divide by 16 and
        # another for others. So the rows of each such kind get copies of the steps.
        copies: dict[tuple, list] = {}
        self.steps_by_gcd = {}
        for gcd in 1, 2, 4, 8, 16:
            kind = tuple(factor * gcd % 16 == 0 for factor in factors)
            if kind not in copies:
                steps = map(copy.copy, plan.steps)
                copies[kind] = list(zip(steps, scaled, strict=True))
            self.steps_by_gcd[gcd] = copies[kind]

    def run(self, values: dict, rows: int) -> None:
        for step, scaled in self.steps_by_gcd[math.gcd(rows, 16)]:
            sizes = [*step.sizes]
            for place, factor in scaled:
                sizes[place] = factor * rows
            step.run(values, tuple(sizes))


def _scaled_sizes(steps: Sequence[_Step], probes: _Sizes) -> Iterator[tuple[int, int]]:
    """Takes one step as planned for each of `probes`. A factor of 0 means no fit."""
    columns = zip(*(step.sizes for step in steps), strict=True)
    for place, sizes in enumerate(columns):
        if len(set(sizes)) > 1:
            factor = sizes[0] // probes[0]
            follows = sizes == tuple(factor * rows for rows in probes)
            changes_type = sizes[0] < 2**31 <= sizes[-1]
            yield place, factor if follows and not changes_type else 0


def _plan_range(
    make_plan: Callable, options: tuple, tensors: dict, rows: int, span: range
) -> _RangePlan | None:
    # Alignment can change a plan too, so an odd number and the roundest are tried.
    first, last = span[0], span[-1]
    roundest = last & -(1 << (last ^ (first - 1)).bit_length() - 1)
    probes = tuple(sorted({first, min(first | 1, last), roundest, last}))
    try:
        plans = [
            make_plan(*(_stand_in(x, rows, probe) for x in tensors.values()), *options)
            for probe in probes
        ]
    except RuntimeError:  # If the call itself is wrong, its own plan will say so.
        return None

    def outline(plan: _Plan) -> tuple:
        return plan.problems, [(step.facts, len(step.sizes)) for step in plan.steps]

    if any(outline(plan) != outline(plans[0]) for plan in plans):
        return None
    alike = zip(*(plan.steps for plan in plans), strict=True)
    scaled = [list(_scaled_sizes(steps, probes)) for steps in alike]
    fits = all(factor for sizes in scaled for _, factor in sizes)
    return _RangePlan(plans[0], scaled) if fits else None
