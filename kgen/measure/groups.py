"""Uneven routing, and torch's own way to multiply groups without waiting for the GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from kgen.spec.variant import Spec

SKEW = 0.5  # The standard deviation of the logarithm of an expert's share.
# The adapters of `experts --lora`, in the letters of inputs.py.
ADAPTER_AXES = {
    "gate_up_lora_a": "brk",
    "gate_up_lora_b": "bwr",
    "down_lora_a": "brn",
    "down_lora_b": "bkr",
}


def draw_choices(tokens: int, groups: int, top: int, generator: torch.Generator) -> Tensor:
    """Each token's `top` different experts, of which some are far more popular than others."""
    popularity = torch.empty(groups, device=generator.device)
    popularity.log_normal_(0, SKEW, generator=generator)
    return popularity.expand(tokens, groups).multinomial(top, generator=generator)


def draw_offsets(rows: int, groups: int, generator: torch.Generator) -> Tensor:
    sizes = draw_choices(rows, groups, 1, generator).flatten().bincount(minlength=groups)
    return sizes.cumsum(0, dtype=torch.int32)


def by_torch(spec: Spec) -> Callable[..., Tensor]:
    if spec.epilogue is None:
        return grouped_mm
    apply_gate: Any = eval(f"lambda gate, x: {spec.epilogue.in_torch({})}", {"torch": torch})

    def layer(
        input: Tensor,
        gate_up_weight: Tensor,
        down_weight: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        **adapters: Tensor,
    ) -> Tensor:
        experts, slots = top_k_index.flatten().sort()
        limits = torch.arange(len(down_weight), device=input.device)
        offs = torch.searchsorted(experts, limits, right=True, out_int32=True)

        def project(rows: Tensor, weight: Tensor, name: str) -> Tensor:
            result = grouped_mm(rows, weight.mT, offs=offs)
            if not adapters:
                return result
            low = grouped_mm(rows, adapters[f"{name}_lora_a"].mT, offs=offs)
            return result + grouped_mm(low, adapters[f"{name}_lora_b"].mT, offs=offs)

        both = project(input[slots // top_k_index.shape[1]], gate_up_weight, "gate_up")
        rows = project(apply_gate(*both.chunk(2, 1)), down_weight, "down")
        parts = torch.empty_like(rows).index_copy(0, slots, rows).view(*top_k_index.shape, -1)
        return (parts * top_k_weights[..., None]).sum(1)

    return layer
