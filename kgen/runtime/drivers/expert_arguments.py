"""Casting and checking the arguments of experts"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.runtime.drivers.adapter import _scales_late
from kgen.runtime.drivers.block_checks import _for_each_layer
from kgen.runtime.launch.arguments import _is_transposed
from kgen.runtime.launch.plan import _Module
from kgen.runtime.launch.thin_groups import _THIN_GRAIN
from kgen.runtime.torch_ops.checks import (
    _FLOATS,
    _expect,
    _expect_own_dtype,
    _expect_shape,
    _number,
)


class _ExpertWeight(NamedTuple):
    """One of the two projections of every expert."""

    weight: Any  # (G, N, K)
    bias: Any = None  # (G, N)
    lora_a: Any = None  # (G, r, K)
    lora_b: Any = None  # (G, N, r)


class _ExpertTensors(NamedTuple):
    """A call's tensors. Backward also keeps in one whether each needs a gradient."""

    input: Any
    choices: Any  # top_k_index
    weights: Any  # top_k_weights
    gate_up: _ExpertWeight
    down: _ExpertWeight

    def flat(self) -> tuple:
        """As the ops take them."""
        return self.input, self.choices, self.weights, *self.gate_up, *self.down


_EXPERT_SCHEMA = (
    "Tensor? input, Tensor index, Tensor weights, "
    "Tensor? gate_up, Tensor? gate_up_bias, Tensor? gate_up_a, Tensor? gate_up_b, "
    "Tensor down, Tensor? down_bias, Tensor? down_a, Tensor? down_b"
)


def _expert_tensors(flat: Sequence) -> _ExpertTensors:
    """Undoes _ExpertTensors.flat. It ignores an op's arguments that follow those."""
    input, choices, weights = flat[:3]
    gate_up, down = _ExpertWeight(*flat[3:7]), _ExpertWeight(*flat[7:11])
    return _ExpertTensors(input, choices, weights, gate_up, down)


def _check_experts(module: _Module, tensors: _ExpertTensors) -> None:
    function, (input, index, weights, gate_up, down) = module.function, tensors
    if input.dim() != 2 or down.weight.dim() != 3 or index.dim() != 2:
        names, shapes = (
            "input, down_weight and top_k_index",
            "(T, H), (G, H, I) and (T, top)",
        )
        got = ", ".join(str(tuple(x.shape)) for x in (input, down.weight, index))
        raise RuntimeError(f"{function}: {names} must be {shapes}, got {got}")
    (tokens, hidden), (groups, _, inner) = input.shape, down.weight.shape
    if groups >= 2**15:  # They are sorted as int16, in half the time.
        raise RuntimeError(f"{function}: {groups} experts exceed the limit, 32767")
    _expect_own_dtype(module, "input", input)
    expected = [
        *_expected_of(function, "down", down, input, (groups, hidden, inner)),
        *_expected_of(function, "gate_up", gate_up, input, (groups, 2 * inner, hidden)),
        ("top_k_index", index, (torch.int64, torch.int32), (tokens, index.shape[1])),
        ("top_k_weights", weights, _FLOATS, (tokens, index.shape[1])),
    ]
    for name, x, dtypes, shape in expected:
        _expect(label := f"{function}: {name}", x, dtypes, input.device)
        _expect_shape(label, x, shape)


def _expected_of(
    function: str, name: str, given: _ExpertWeight, input: Tensor, shape: tuple
) -> list[tuple]:
    """Each of its tensors, with its name, its possible dtypes and its shape."""
    (weight, bias, lora_a, lora_b), (groups, n, k) = given, shape
    found: list[tuple] = [(f"{name}_weight", weight, (input.dtype,), shape)]
    if bias is not None:
        found.append((f"{name}_bias", bias, _FLOATS, (groups, n)))
    if lora_a is None and lora_b is None:
        return found
    if lora_a is None or lora_b is None or lora_a.dim() != 3 or not lora_a.shape[1]:
        wanted = "must both be given, as (G, r, K) and (G, N, r) with r > 0"
        raise RuntimeError(f"{function}: {name}_lora_a and {name}_lora_b {wanted}")
    rank = lora_a.shape[1]
    found.append((f"{name}_lora_a", lora_a, _FLOATS, (groups, rank, k)))
    found.append((f"{name}_lora_b", lora_b, _FLOATS, (groups, n, rank)))
    return found


def _gate_form(
    function: str, gate_limit: Any, up_limit: Any, alpha: float, up_offset: float
) -> list[float]:
    """These four numbers as the kernels take them. A plain gate has none."""
    if gate_limit is None and up_limit is None and alpha == 1 and up_offset == 0:
        return []
    if not 0 < alpha < math.inf:
        raise ValueError(f"{function}: alpha must be finite and above 0, got {alpha}")
    limits = []
    for name, limit in ("gate_limit", gate_limit), ("up_limit", up_limit):
        limit = math.inf if limit is None else _number(f"{function}: {name}", limit)
        if not limit > 0:
            wanted = "must be above 0, or None for no limit"
            raise ValueError(f"{function}: {name} {wanted}, got {limit}")
        limits.append(limit)
    return [*limits, alpha, up_offset]


def _expert_scalings(function: str, scaling: Any) -> list[float]:
    return list(_for_each_layer(f"{function}: scaling", scaling, 2))


def _laid_out_like(weight: Tensor, x: Tensor) -> Tensor:
    """In the weight's dtype, and contiguous along the same one of the last two axes."""
    is_flipped = _is_transposed(weight)
    x = x.mT if is_flipped else x
    x = x.to(weight.dtype, memory_format=torch.contiguous_format).contiguous()
    return x.mT if is_flipped else x


def _adapter_for_k_loop(given: _ExpertWeight, scaling: float) -> tuple:
    """The same projection and scaling, with an adapter that is read as the weight is.

    These are torch's own ops, so the gradients find their way back.
    """
    weight, bias, lora_a, lora_b = given
    if lora_a is None:
        return given, scaling
    if _scales_late(weight.dtype, scaling):
        lora_b, scaling = lora_b * scaling, 1.0
    if padding := -lora_a.shape[1] % _THIN_GRAIN:
        lora_a = torch.nn.functional.pad(lora_a, (0, 0, 0, padding))
        lora_b = torch.nn.functional.pad(lora_b, (0, padding))
    lora_a, lora_b = _laid_out_like(weight, lora_a), _laid_out_like(weight, lora_b)
    return _ExpertWeight(weight, bias, lora_a, lora_b), scaling


def _with_adapters_ready(tensors: _ExpertTensors, scalings: list[float]) -> tuple:
    input, choices, weights, gate_up, down = tensors
    gate_up_scaling, down_scaling = scalings
    gate_up, gate_up_scaling = _adapter_for_k_loop(gate_up, gate_up_scaling)
    down, down_scaling = _adapter_for_k_loop(down, down_scaling)
    ready = _ExpertTensors(input, choices, weights, gate_up, down)
    return ready, [gate_up_scaling, down_scaling]
