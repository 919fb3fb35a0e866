"""A quantised weight for bench, drawn so that torch's wide copy of it is exact."""

import torch
from torch import Tensor

from kgen.spec.weights import Weights

# Beside these, a job's "weight" is the wide copy. No argument can have such a name.
PACKED, SCALE = "the quantised weight", "its scale"
_SPREADS = {"fp8": 100, "int8": 32, "int4": 2.5}  # As in a quantised normal weight.


def quantised(weights: Weights, wide: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
    """Overwrites `wide`. The scales are powers of two, and as many as `quantize` gives."""
    (n, k), spread = wide.shape, _SPREADS[weights.name]
    values = torch.empty(n, k, device=wide.device).normal_(std=spread, generator=generator)
    if weights.name == "fp8":
        packed = values.clamp_(-448, 448).to(torch.float8_e4m3fn)
        values = packed.float()
    elif weights.name == "int8":
        packed = values.round_().clamp_(-128, 127).to(torch.int8)
    else:
        nibbles = (values.round_().clamp_(-8, 7) + 8).to(torch.uint8)
        packed = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int32)
    group = weights.usual_group if k % (weights.usual_group or k + 1) == 0 else None
    powers = torch.empty(n, k // (group or k), device=wide.device).random_(3, generator=generator)
    scale = 2 ** (powers - 1 - torch.tensor(spread * k**0.5).log2().round())
    wide.copy_(values * scale.repeat_interleave(group or k, 1))
    packed = packed if wide.is_contiguous() else packed.mT.contiguous().mT
    return {PACKED: packed, SCALE: scale.to(wide.dtype)}


def as_arguments(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """What the module's function takes."""
    if PACKED not in tensors:
        return tensors
    return only_wide(tensors) | {"weight": tensors[PACKED], "scale": tensors[SCALE]}


def only_wide(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: x for name, x in tensors.items() if name not in (PACKED, SCALE)}


def frozen(tensors: dict[str, Tensor]) -> tuple[str, ...]:
    """Neither a quantised weight nor one under an adapter is trained."""
    if PACKED in tensors or any(name.endswith("lora_a") for name in tensors):
        weights = [name for name in tensors if "weight" in name.split("_")]
        return (*weights, PACKED, SCALE)
    return ()
