"""What every kind of quantised weight has"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.planner.quantised import _QuantisedProblem
from kgen.runtime.torch_ops.checks import _expect_dense


@dataclasses.dataclass(frozen=True, eq=False)
class _Weights:
    name: str
    dtypes: tuple[torch.dtype, ...]  # What may hold the values,
    per_item: int  # and how many of them each such item holds.
    scale_shapes: str  # In words.
    # From a scale's shape, N and K: the rows and columns that share it, if it fits.
    scale_block: Callable[[Sequence[int], int, int], tuple[int, int] | None]
    groups: tuple[int, ...]  # How many values along K `quantize` may give one scale.
    largest: float  # The value that it gives a group's largest magnitude.
    pack: Callable[[Tensor], Tensor]  # Rounds floats into a weight.
    unpack: Callable[[Tensor], Tensor]
    gain: int  # What its function for the K loop divides a product by.
    widen_kernel: Any
    problem: type[_QuantisedProblem]
    read_as: torch.dtype | None = None  # If kernels take its memory as another dtype.
    may_nest: bool = False  # Whether its scales may be quantised themselves.

    @property
    def scale_tensors(self) -> int:
        return 4 if self.may_nest else 1


def _scale_block(
    weights: _Weights, label: str, shape: Sequence[int], n: int, k: int
) -> tuple[int, int]:
    """The rows and columns that share a scale. A whole row counts as groups of 128."""
    if block := weights.scale_block(shape, n, k):
        return block
    got = f"with {n=} and {k=}; got {tuple(shape)}"
    raise RuntimeError(f"{label}scale must be {weights.scale_shapes}, {got}")


def _dequantized(
    weights: _Weights, function: str, weight: Tensor, scale: Tensor
) -> Tensor:
    weight = weights.unpack(weight)
    n, k = weight.shape
    height, width = _scale_block(weights, f"{function}: ", scale.shape, n, k)
    scale = scale.expand((n + height - 1) // height, (k + width - 1) // width)
    scale = scale.repeat_interleave(height, 0).repeat_interleave(width, 1)[:n, :k]
    return weight.float() * scale.float()


def _quantized(
    weights: _Weights, weight: Tensor, group_size: int | None, scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    _expect_dense("quantize", weight=weight)
    is_matrix = weight.dim() == 2 and weight.is_floating_point()
    if not is_matrix or weight.shape[1] % weights.per_item:
        wanted = "floats of (N, K)"
        if weights.per_item > 1:
            wanted += f", with K a multiple of {weights.per_item}"
        got = f"{weight.dtype} of {tuple(weight.shape)}"
        raise ValueError(f"quantize: weight must be {wanted}; got {got}")
    n, k = weight.shape
    if weights.may_nest and k % weights.groups[0]:  # It has no scale for a whole row.
        raise ValueError(f"quantize: K must be a multiple of {group_size}; got {k}")
    if group_size not in (None, *weights.groups) or k % (group_size or 1):
        sizes = ", ".join(map(str, weights.groups))
        wanted = f"None, or one of {sizes} if it divides {k=}"
        raise ValueError(f"quantize: group_size must be {wanted}; got {group_size!r}")
    values = weight.detach().float().contiguous().unflatten(1, (-1, group_size or k))
    scale = (values.abs().amax(2) / weights.largest).to(scale_dtype)
    values = values / scale.where(scale != 0, 1)[..., None]
    return weights.pack(values.reshape(n, k)), scale
