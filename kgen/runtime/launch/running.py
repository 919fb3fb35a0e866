"""Finding a call's plan, and running it"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from kgen.runtime.launch.arguments import _Sizes
from kgen.runtime.launch.machine import _machine
from kgen.runtime.launch.private import _current_device
from kgen.runtime.launch.ranges import _multiples, _plan_range, _range_round
from kgen.runtime.planner.problems import _rounded

_MOST_PLANS = 4096
_RANGES_START = 65  # Each smaller number of rows keeps a plan of its own.


@dataclasses.dataclass(eq=False)
class _Family:
    """Layouts that differ only in a number of rows."""

    multiples: _Sizes
    planned: int = 0  # How many of them got a plan of their own.


def _remember(key: tuple, value: Any) -> Any:
    if len(_machine.plans) >= _MOST_PLANS:
        _machine.plans.popitem(last=False)
    _machine.plans[key] = value
    return value


def _family_key(kind: tuple, sizes: _Sizes, rows: int) -> tuple:
    """A multiple of `rows` goes by its factor, negated."""
    return kind, *[size if size % rows else -size // rows for size in sizes]


def _range_plan(tensors: dict, kind: tuple, sizes: _Sizes) -> tuple[Any, int]:
    """A plan that serves a range of rows, and the call's rows. Or None and 0.

    Any size may be the rows. It is taken for them once it is seen to keep changing.
    """
    plans = _machine.plans
    for rows in sizes:
        family = rows >= _RANGES_START and plans.get(_family_key(kind, sizes, rows))
        if not family or family.planned < _machine.layouts_before_ranges:
            continue
        key: tuple = (family,)
        for multiple in family.multiples:
            key += (_rounded(multiple * rows),)
        if (plan := plans.get(key, False)) is False:
            span = _range_round(rows, family.multiples)
            make_plan, options = kind[:2]
            plan = _remember(key, _plan_range(make_plan, options, tensors, rows, span))
        if plan:
            return plan, rows
    return None, 0


def _own_plan(tensors: dict, kind: tuple, sizes: _Sizes) -> Any:
    make_plan, options = kind[:2]
    plan = _remember((kind, sizes), make_plan(*tensors.values(), *options))
    for rows in {size for size in sizes if size >= _RANGES_START}:
        key = _family_key(kind, sizes, rows)
        if (family := _machine.plans.get(key)) is None:
            family = _remember(key, _Family(_multiples(tensors, rows)))
        family.planned += 1
    return plan


def _run_plan(make_plan: Callable, tensors: dict, options: tuple, values: dict) -> dict:
    """Returns the call's values: those given, its tensors, and what the steps added.

    A layout, its kind and its sizes, is all that Triton specialises a kernel on.
    """
    facts: list = [make_plan, options]
    numbers: list[int] = []
    for x in tensors.values():
        if x is None:
            facts.append(None)
            continue
        address, strides = x.data_ptr(), x.stride()
        # Freed memory is at null plus an offset.
        if address < 2**36 and x.numel() and not x.untyped_storage().nbytes():
            raise RuntimeError("a tensor's memory has been freed")
        facts += x.dtype, x.get_device(), address % 16, len(strides)
        numbers += x.shape
        numbers += strides
    kind, sizes = layout = tuple(facts), tuple(numbers)
    plan, rows = _machine.plans.get(layout), 0
    if plan is None:
        plan, rows = _range_plan(tensors, kind, sizes)
        plan = plan or _own_plan(tensors, kind, sizes)
    if (device := plan.device.index) is not None:
        if device != _current_device():
            with torch.cuda.device(device):
                return _run_plan(make_plan, tensors, options, values)
        if not vars(_machine.thread):  # A new thread has no CUDA context yet.
            torch.cuda.set_device(device)
            _machine.thread.has_context = True
    if not rows and plan.replays:
        addresses = [x.data_ptr() for x in tensors.values() if x is not None]
        key = *values.values(), *addresses
        values |= tensors
        plan.replays.run(values, key)
        return values
    values |= tensors
    if rows:
        plan.run(values, rows)
    else:
        for step in plan.steps:
            step.run(values, step.sizes)
    return values
