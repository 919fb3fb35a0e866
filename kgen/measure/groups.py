"""Uneven routing, and torch's own way to multiply groups without waiting for the GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from kgen.spec.variant import Spec

SKEW = 0.5  # The standard deviation of the logarithm of an expert's share.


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
    ) -> Tensor:
        experts, slots = top_k_index.flatten().sort()
        limits = torch.arange(len(down_weight), device=input.device)
        offs = torch.searchsorted(experts, limits, right=True, out_int32=True)
        both = grouped_mm(input[slots // top_k_index.shape[1]], gate_up_weight.mT, offs=offs)
        rows = grouped_mm(apply_gate(*both.chunk(2, 1)), down_weight.mT, offs=offs)
        parts = torch.empty_like(rows).index_copy(0, slots, rows).view(*top_k_index.shape, -1)
        return (parts * top_k_weights[..., None]).sum(1)

    return layer
