"""How a tool steers a generated module

A module asks the machine for everything that a tool could want to change or to see.
So the shim, `kgen tune` and the tests replace parts of that one object, and nothing
else.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any
from unittest import mock


def _machine_of(module: Any) -> Any:
    """With --shared it is in the runtime, and serves all the modules of a folder."""
    return getattr(module, "_rt", module)._machine


def _replaced(module: Any, **parts: Any) -> Any:
    """While this is entered, these attributes replace those of the module's machine."""
    return mock.patch.multiple(_machine_of(module), **parts)


def _planning_afresh(module: Any, **parts: Any) -> Any:
    """The same for parts that plans depend on."""
    return _replaced(module, plans=OrderedDict(), **parts)


def _pretending(module: Any, gpu: tuple[str, int, int]) -> Any:
    """The module plans for this architecture, number of SMs and shared memory."""
    described = getattr(module, "_rt", module)._Gpu(*gpu)
    return _planning_afresh(module, gpu=lambda function, device: described)


def _on_meta_tensors(module: Any) -> Any:
    """The module takes tensors that have no memory for real ones."""
    return _planning_afresh(module, is_direct=lambda tensors, cast=False: True)


def _recording(module: Any, record: Callable[[Any, list], None], *, run: bool) -> Any:
    """`record` gets each launch and its arguments. Without `run`, no kernel runs."""
    real = _machine_of(module).launch

    def launch(step: Any, args: list, device: int | None) -> None:
        record(step, args)
        if run:
            real(step, args, device)

    return _replaced(module, launch=launch)


def _choosing(module: Any, choose: Callable[[Any, Any], Any]) -> Any:
    """`choose` gets each product and its schedule so far, and gives the one to use.

    For a quantised weight, None says to widen it in memory. A plain product follows.
    """
    real = _machine_of(module).choose

    def chained(product: Any, planned: Any) -> Any:
        return choose(product, real(product, planned))

    # With no plans for ranges, `choose` sees only the sizes of real calls.
    return _planning_afresh(module, choose=chained, layouts_before_ranges=math.inf)


def _retune(module: Any, rows: tuple) -> None:
    """From now on, these replace the module's own tuning. It must have some."""
    machine = _machine_of(module)
    if rows != machine.tuned:
        machine.tuned = rows
        machine.plans.clear()
