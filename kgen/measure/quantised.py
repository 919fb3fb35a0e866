"""A quantised weight for bench, drawn so that torch's wide copy of it is exact."""

import re

import torch
from torch import Tensor

from kgen.runtime.weights.nf4 import _pack_nf4, _unpack_nf4
from kgen.spec.weights import Weights

# Beside these, a job's weight is the wide copy. No argument's name can end so.
PACKED, SCALE = ", quantised", ", its scale"
_SPREADS = {"fp8": 100, "int8": 32, "int4": 2.5, "nf4": 0.4}  # As in a quantised normal weight.


def quantised(
    weights: Weights, name: str, wide: Tensor, generator: torch.Generator
) -> dict[str, Tensor]:
    """Overwrites `wide`. The scales are powers of two, and as many as `quantize` gives."""
    (n, k), spread = wide.shape, _SPREADS[weights.name]
    values = torch.empty(n, k, device=wide.device).normal_(std=spread, generator=generator)
    if weights.name == "fp8":
        packed = values.clamp_(-448, 448).to(torch.float8_e4m3fn)
        values = packed.float()
    elif weights.name == "nf4":
        packed = _pack_nf4(values)
        values = _unpack_nf4(packed)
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
    return {
        name + PACKED: packed,
        name + SCALE: scale if weights.may_nest else scale.to(wide.dtype),
    }


def as_arguments(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """What the module's function takes."""
    found = only_wide(tensors)
    for name in [name for name in found if name + PACKED in tensors]:
        found[name] = tensors[name + PACKED]
        found[name.replace("weight", "scale")] = tensors[name + SCALE]
    return found


def only_wide(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: x for name, x in tensors.items() if not name.endswith((PACKED, SCALE))}


def frozen(tensors: dict[str, Tensor]) -> tuple[str, ...]:
    """Neither a quantised weight nor one under an adapter is trained."""
    if any(name.endswith((PACKED, "lora_a")) for name in tensors):
        return tuple(name for name in tensors if "weight" in re.split("[_,]", name))
    return ()
