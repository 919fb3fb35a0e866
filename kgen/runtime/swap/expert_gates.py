"""What the gate of a layer of experts computes

Its code runs on a grid of gates and up projections. Each number that it uses is then
tried as a limit, as alpha and as an offset, with each activation.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kgen.runtime.swap.layers import _Unfit
from kgen.runtime.swap.reads import _op_name
from kgen.runtime.swap.tracing import _ACTIVATIONS, _probe_values, _Trace

_IN_TURNS = (
    (..., slice(None, None, 2)),
    (..., slice(0, None, 2)),
    (..., slice(1, None, 2)),
)


class _ExpertGate(NamedTuple):
    """After the activation, its fields are keywords of `experts`."""

    activation: str
    interleaved: bool
    gate_limit: float | None
    up_limit: float | None
    alpha: float
    up_offset: float

    def of(self, both: Tensor) -> tuple[Tensor, Tensor]:
        """Its result, and the size against which an error in that counts."""
        if self.interleaved:
            gate, up = both[..., ::2], both[..., 1::2]
        else:
            gate, up = both.chunk(2, -1)
        up_limit = self.up_limit or math.inf
        gate = gate.clamp(max=self.gate_limit or math.inf)
        up = up.clamp(-up_limit, up_limit) + self.up_offset
        result = _ACTIVATIONS[self.activation](self.alpha * gate) / self.alpha * up
        return result, torch.maximum(result.abs(), (gate * up).abs())


class _GateTrace(_Trace):
    """A gate may also clamp, and take every other value."""

    def __init__(self, module: nn.Module, training: bool) -> None:
        super().__init__(module, training)
        self.numbers: dict[str, set[float]] = defaultdict(set)  # By their ops.

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, operands = _op_name(func), [*args[1:], *(kwargs or {}).values()]
        is_clamp = name.startswith(("clamp", "clip"))
        numbers = {float(x) for x in operands if type(x) in (int, float)}
        self.numbers["clamp" if is_clamp else name.removeprefix("r")] |= numbers
        has_tensor = any(isinstance(x, Tensor) for x in operands)
        is_in_turns = name == "getitem" and not has_tensor and args[1] in _IN_TURNS
        if (is_clamp and not has_tensor) or is_in_turns:
            self.expect_usual_modes()
            return func(*args, **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)


def _reaching(activation: Callable, limit: float) -> float:
    """Where it reaches this limit. Above 0 each one rises, so a clamp after it is
    the same as one before it at this point.
    """
    low, high = torch.tensor([0, limit + 10], dtype=torch.float64, device="cpu")
    for _ in range(64):
        middle = (low + high) / 2
        low, high = (middle, high) if activation(middle) <= limit else (low, middle)
    return low.item()


def _possible_gates(numbers: dict, interleaved: bool) -> Iterator[_ExpertGate]:
    """The plainest come first."""
    bounds = sorted(x for x in numbers["clamp"] if 0 < x < math.inf)
    alphas = [1.0, *sorted(x for x in numbers["mul"] if 0 < x < math.inf)]
    offsets = [0.0, *sorted(numbers["add"])]
    for alpha, offset, name in itertools.product(alphas, offsets, _ACTIVATIONS):
        after = [_reaching(_ACTIVATIONS[name], x) for x in bounds if alpha == 1]
        limits = itertools.product([None, *bounds, *after], [None, *bounds])
        for gate_limit, up_limit in limits:
            yield _ExpertGate(name, interleaved, gate_limit, up_limit, alpha, offset)


def _gate_of_experts(trace: _GateTrace) -> _ExpertGate:
    apply_gate, values = trace.record.read("_apply_gate"), _probe_values(0)[0].detach()
    pairs = torch.cartesian_prod(values, values[::29])
    for interleaved in False, True:
        both = (pairs if interleaved else pairs.T).reshape(1, -1)
        given = both.clone()  # The gate may work in place.
        with trace:
            result = apply_gate(given)
        if not isinstance(result, Tensor) or result.shape != (1, len(pairs)):
            break
        for gate in _possible_gates(trace.numbers, interleaved):
            wanted, size = gate.of(both)
            if ((result - wanted).abs() <= 1e-7 * size).all():
                return gate
    names = ", ".join(_ACTIVATIONS)
    raise _Unfit(f"its gate is none of {names}, with or without limits")
