"""Launching again at the same addresses

Binding a launch's arguments and encoding its descriptors take the host twice as long
as the launch. A run of equal steps gets the same memory in each, so a plan of many
launches keeps what it handed to Triton's launcher in C, by the addresses.
"""

import collections
import copy
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import triton
from torch import Tensor

from kgen.runtime.launch.machine import _machine
from kgen.runtime.launch.private import _current_stream
from kgen.runtime.launch.steps import _Allocate, _Launch, _Step

_MOST_REPLAYS = 512  # For each plan. It serves every block of a model.
_KNOWN_LAUNCHERS = "3.6.", "3.7."  # With another Triton, nothing is replayed.


def _call_in_c(launcher: Any, arguments: Sequence) -> tuple[Callable, tuple]:
    """What Triton's launcher would call, and with what. Nothing is launched."""
    noted: list[tuple] = []
    function, launcher = launcher.launch, copy.copy(launcher)
    launcher.launch = lambda *args: noted.append(args)
    if inspect.isfunction(function):  # It encodes descriptors, and then calls that.
        wrapper: Any = function
        cells = dict(
            zip(wrapper.__code__.co_freevars, wrapper.__closure__, strict=True)
        )
        function = cells["launcher"].cell_contents
        cells["launcher"] = types.CellType(launcher.launch)
        launcher.launch = types.FunctionType(
            wrapper.__code__, wrapper.__globals__, closure=tuple(cells.values())
        )
    launcher(*arguments)
    return function, noted[0]


def _recorded(launch: _Launch, values: dict, stream: int) -> tuple[Callable, tuple]:
    """It holds addresses, and so keeps no tensor alive."""
    fixed, binders = launch.with_own_sizes
    args, compiled = fixed.copy(), launch.compiled
    for i, bind, sizes in binders:
        args[i] = x = bind(values, sizes)
        if type(x) is tuple:
            args[i] = tuple(y.data_ptr() if isinstance(y, Tensor) else y for y in x)
    handles = stream, compiled.function, compiled.packed_metadata, None, None, None
    return _call_in_c(compiled.run, (launch.programs, 1, 1, *handles, *args))


def _can_replay(arch: str) -> bool:
    return arch.startswith("sm_") and triton.__version__.startswith(_KNOWN_LAUNCHERS)


class _Replays:
    """For steps that allocate, take views, launch and call torch, and then gather."""

    def __init__(self, steps: Sequence[_Step], device: int) -> None:
        *self.steps, self.gather = steps
        self.device = device
        allocations = [step for step in steps if isinstance(step, _Allocate)]
        self.names = [step.name for step in allocations]
        self.allocations = [
            (step.make, step.sizes[: step.rank], step.sizes[step.rank :], step.dtype)
            for step in allocations
        ]
        # A key that was met once has no calls yet, since most of those never return.
        self.calls: collections.OrderedDict[tuple, list] = collections.OrderedDict()

    def run(self, values: dict, given: tuple) -> None:
        """`given` has the call's numbers, and the addresses of its tensors."""
        made = [
            make(shape, strides, dtype)
            for make, shape, strides, dtype in self.allocations
        ]
        stream = _current_stream(self.device)
        key = stream, *given, *map(Tensor.data_ptr, made)
        calls = self.calls.get(key)
        if calls and not _machine.is_watched():
            values.update(zip(self.names, made, strict=True))
            for function, args in calls:
                if args is None:  # torch takes this call's tensors, not addresses.
                    function(values)
                else:
                    function(*args)
        else:
            records = calls is not None and not _machine.is_watched()
            calls = self.run_steps(values, made, stream if records else None)
            if len(self.calls) >= _MOST_REPLAYS:
                self.calls.popitem(last=False)
            self.calls[key] = calls
        self.gather.run(values, ())

    def run_steps(self, values: dict, made: list, stream: int | None) -> list:
        """Given the stream, it records the launches too."""
        tensors = iter(made)
        calls: list[tuple[Callable, tuple | None]] = []
        for step in self.steps:
            if isinstance(step, _Allocate):
                values[step.name] = next(tensors)
                continue
            step.run(values, step.sizes)
            if stream is None:
                continue
            if isinstance(step, _Launch):
                calls.append(_recorded(step, values, stream))
            elif step.is_for_torch:
                calls.append((functools.partial(step.run, sizes=step.sizes), None))
        return calls
