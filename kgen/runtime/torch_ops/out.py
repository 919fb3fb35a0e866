"""The argument `out`"""

from typing import Any

import torch
from torch import Tensor

from kgen.runtime.launch.machine import _machine
from kgen.runtime.torch_ops.checks import _expect
from kgen.runtime.torch_ops.gradients import _needs_gradient
from kgen.runtime.torch_ops.op import _Op


def _prepare_out(
    label: str, out: Tensor, shape: tuple, dtype: torch.dtype, *inputs: Tensor
) -> None:
    if _needs_gradient(out, *inputs):
        raise RuntimeError(f"{label}= does not support gradients")
    advice = "It must have the result's dtype, which out_dtype may set"
    _expect(label, out, (dtype,), inputs[0].device, advice)
    if out.numel() == 0:
        out.resize_(shape)
    if out.shape != shape:
        raise RuntimeError(f"{label} must be {shape}, got {tuple(out.shape)}")
    if any(out.stride(i) == 0 and size > 1 for i, size in enumerate(shape)):
        raise RuntimeError(f"{label} must not be an expanded tensor")


def _run_into(out: Tensor, op: _Op, tensors: tuple, *others: Any) -> Tensor:
    def overlaps(x: Tensor) -> bool:  # By address: two storages may share memory.
        one, other = x.untyped_storage(), out.untyped_storage()
        return -other.nbytes() < other.data_ptr() - one.data_ptr() < one.nbytes()

    # A tile may overwrite only what it alone reads: a bias that is no vector.
    read = [*tensors[:2], *(x for x in tensors[2:] if x is not out or 1 in x.shape)]
    if not _machine.is_direct((out, *tensors), cast=True) or any(map(overlaps, read)):
        result = op(tensors, *others)
        return out.copy_(result[0] if isinstance(result, tuple) else result)
    op.run(*tensors, *others, out)
    torch.autograd.graph.increment_version(out)
    return out
