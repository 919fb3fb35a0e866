"""One plan for an op of many stages

Such an op's code runs once for each layout, on tensors with no memory. Its
allocations, launches and calls of torch become the steps of one plan, which later
calls just run. For torch.compile the same code runs with no plan, and only makes its
results.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.launch.arguments import _Sizes
from kgen.runtime.launch.machine import _machine
from kgen.runtime.launch.plan import _Plan
from kgen.runtime.launch.ranges import _stand_in
from kgen.runtime.launch.replays import _can_replay, _Replays
from kgen.runtime.launch.steps import _Allocate, _Step


class _Results(_Step):
    """Gathers some of the call's values. None stays None."""

    def __init__(self, names: tuple) -> None:
        self.facts = names

    def run(self, values: dict, sizes: _Sizes) -> None:
        values["results"] = tuple(map(values.get, self.facts))


class _TakeView(_Step):
    """Adds a view of one of the call's tensors, which starts `offset` values later."""

    def __init__(self, name: Any, source: Any, view: Tensor, offset: int) -> None:
        self.facts = name, source, view.dim()
        self.sizes = (*view.shape, *view.stride(), offset)

    def run(self, values: dict, sizes: _Sizes) -> None:
        name, source, rank = self.facts
        x = values[source]
        offset = x.storage_offset() + sizes[-1]
        values[name] = x.as_strided(sizes[:rank], sizes[rank:-1], offset)


class _InTorch(_Step):
    """Calls a function that writes into the first of its tensors."""

    is_for_torch = True

    def __init__(self, function: Callable, names: tuple) -> None:
        self.function, self.names = self.facts = function, names

    def run(self, values: dict, sizes: _Sizes) -> None:
        self.function(*[values[name] for name in self.names])


class _Recipe:
    """Knows which of a call's values each of the code's tensors lies in."""

    def __init__(self, plan: _Plan) -> None:
        self.plan = plan
        self.known: dict[Any, tuple[Any, Tensor]] = {}  # By storage: a name, a tensor.

    def given(self, name: Any, x: Tensor | None) -> Tensor | None:
        """Each stand-in has a storage of its own, even if two tensors share one."""
        if (x := _stand_in(x, 1, 1)) is not None:
            self.known[x.untyped_storage()] = name, x
        return x

    def allocate(self, shape: Sequence[int], strides: Any, dtype: Any) -> Tensor:
        x = torch.empty(shape, dtype=dtype, device="meta")
        x = x if strides is None else x.as_strided(shape, strides)
        name, make = f"made {len(self.known)}", _machine.allocator(self.plan.device)
        self.known[x.untyped_storage()] = name, x
        self.plan.steps.append(_Allocate(name, x, make))
        return x

    def name(self, x: Tensor, is_pointer: bool = False) -> Any:
        """A kernel gets its sizes from the plan, and so needs only the pointer."""
        name, whole = self.known[x.untyped_storage()]
        offset = int(x.storage_offset() - whole.storage_offset())
        if x is whole or (is_pointer and not offset):
            return name
        view = f"view {len(self.plan.steps)}"
        step = _TakeView(view, name, x, offset)
        step.is_for_torch = not is_pointer
        self.plan.steps.append(step)
        return view

    def whole_name(self, x: Tensor) -> Any:
        name, whole = self.known[x.untyped_storage()]
        assert x is whole, "a result is never a view"
        return name

    def rename(self, tensors: dict[str, Any]) -> None:
        """The next launches may ask for the tensors by these names."""
        given = [(new, x) for new, x in tensors.items() if x is not None]
        self.plan.aliases = {new: self.name(x, is_pointer=True) for new, x in given}

    def finish(self, results: Sequence[Any]) -> _Plan:
        names = tuple(None if x is None else self.whole_name(x) for x in results)
        plan = self.plan
        plan.steps.append(_Results(names))
        is_on_a_gpu = plan.device.type == "cuda" and _can_replay(plan.gpu.arch)
        # A replay would hold all copies of operands at once.
        if is_on_a_gpu and not plan.has_copies:
            plan.replays = _Replays(plan.steps, plan.device.index)
        return plan

    def call(self, function: Callable, tensors: Sequence[Tensor]) -> None:
        names = tuple(map(self.name, tensors))
        self.plan.steps.append(_InTorch(function, names))
