"""A quantised weight for bench, drawn so that torch's wide copy of it is exact."""

import re

import torch
from torch import Tensor

from kgen.runtime.weights.nf4 import _pack_nf4, _unpack_nf4
from kgen.spec.weights import Weights

# Beside these, a job's weight is the wide copy. No argument's name can end so.
PACKED, SCALE = ", quantised", ", its scale"
SPREADS = {"fp8": 100, "int8": 32, "int4": 2.5, "nf4": 0.4}  # As in a quantised normal weight.


def quantised(
    weights: Weights, name: str, wide: Tensor, generator: torch.Generator
) -> dict[str, Tensor]:
    """Overwrites `wide`. The scales are powers of two, and as many as `quantize` gives."""
    (n, k), spread = wide.shape, SPREADS[weights.name]
    if weights.bits == 8:
        packed = draw_bytes(weights, [n, k], generator)
        values = packed.float()
    elif weights.name == "nf4":
        packed = _pack_nf4(_draw_normal(weights, [n, k], generator))
        values = _unpack_nf4(packed)
    else:
        values = _draw_normal(weights, [n, k], generator).round_().clamp_(-8, 7)
        nibbles = (values + 8).to(torch.uint8)
        packed = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int32)
    group = weights.usual_group if k % (weights.usual_group or k + 1) == 0 else None
    powers = torch.empty(n, k // (group or k), device=wide.device).random_(3, generator=generator)
    scale = 2 ** (powers - 1 - torch.tensor(spread * k**0.5).log2().round())
    wide.copy_(values * scale.repeat_interleave(group or k, 1))
    packed = packed if wide.is_contiguous() else packed.mT.contiguous().mT
    return {
        name + PACKED: packed,
        name + SCALE: scale if weights.may_nest else scale.to(wide.dtype),
    }


def draw_bytes(kind: Weights, shape: list[int], generator: torch.Generator) -> Tensor:
    """Of int8 or fp8."""
    values = _draw_normal(kind, shape, generator)
    if kind.name == "fp8":
        return values.clamp_(-448, 448).to(torch.float8_e4m3fn)
    return values.round_().clamp_(-128, 127).to(torch.int8)


def _draw_normal(kind: Weights, shape: list[int], generator: torch.Generator) -> Tensor:
    values = torch.empty(shape, device=generator.device)
    return values.normal_(std=SPREADS[kind.name], generator=generator)


def as_arguments(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """What the module's function takes."""
    found = only_wide(tensors)
    for name in [name for name in found if name + PACKED in tensors]:
        found[name] = tensors[name + PACKED]
        found[name.replace("weight", "scale")] = tensors[name + SCALE]
    return found


def dequantize(weight: Tensor, scale: Tensor) -> Tensor:
    """Stands in for a module's own, on the 8-bit weights drawn here: a scale for each row."""
    return weight.float() * scale


def only_wide(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: x for name, x in tensors.items() if not name.endswith((PACKED, SCALE))}


def frozen(tensors: dict[str, Tensor]) -> tuple[str, ...]:
    """Neither a quantised weight nor one under an adapter is trained."""
    if any(name.endswith((PACKED, "lora_a")) for name in tensors):
        return tuple(name for name in tensors if "weight" in re.split("[_,]", name))
    return ()
