"""Calls of the module's function, on tensors that have no memory"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kgen.runtime.precompile.facts import _ModuleFacts
from kgen.runtime.precompile.flags import _FlagValues
from kgen.runtime.precompile.requests import _Sample

_TORCH_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclasses.dataclass(frozen=True)
class _SampleCall:
    """The arguments of one call, by their names."""

    trainable: dict[str, torch.Tensor]  # Each gets a gradient, unless it is --frozen.
    others: dict[str, Any]
    function: str | None = None  # In a module with several.
    autocast: torch.dtype | None = None  # If the call is made under it.


def _plain_call(facts: _ModuleFacts, sample: _Sample) -> _SampleCall:
    """The call that the facts describe. A family may add to it."""
    flags, tensors = sample.flags, facts.operands | facts.inputs
    others: dict[str, Any] = dict.fromkeys(facts.scalars, 1.0)
    if flags.result_is_fp32:
        others["out_dtype"] = torch.float32

    leaves_out_bias = flags.no_bias and facts.is_like_linear
    if facts.bias and not leaves_out_bias:
        tensors[facts.bias] = _bias_axes(sample.bias_form, facts.axes)
        if flags.no_bias:
            others["beta"] = 0

    trainable = {}
    for name, axes in tensors.items():
        shape = [1 if axis == "1" else sample.sizes[axis] for axis in axes]
        transposed = _is_stored_transposed(axes, sample.layout)
        trainable[name] = _meta_tensor(shape, _argument_dtype(name, sample), transposed)
    return _SampleCall(trainable, others)


def _bias_axes(form: str, axes: str) -> str:
    rows = "BM" if "B" in axes else "M"
    return {"row": f"{rows}1", "column": "N", "full": f"{rows}N"}[form]


def _is_stored_transposed(axes: str, layout: str) -> bool:
    """A layout has a letter for A of (M, K), and one for B of (K, N)."""
    of_a, of_b = layout[0], layout[1]
    if axes.endswith("MK"):
        return of_a == "T"
    if axes.endswith("KN"):
        return of_b == "T"
    if axes.endswith("NK"):  # A weight is the transpose of B.
        return of_b == "N"
    return False


def _argument_dtype(name: str, sample: _Sample) -> torch.dtype:
    return torch.float32 if name in sample.flags.fp32 else _TORCH_DTYPES[sample.dtype]


def _meta_tensor(
    shape: Sequence[int], dtype: torch.dtype, transposed: bool = False
) -> torch.Tensor:
    if transposed:
        return _meta_tensor((*shape[:-2], shape[-1], shape[-2]), dtype).mT
    return torch.empty(shape, dtype=dtype, device="meta")


def _make_call(function: Callable, call: _SampleCall, flags: _FlagValues) -> None:
    """Calls the function as your program will: for inference, and then to train."""
    torch.set_autocast_enabled("cuda", call.autocast is not None)  # For this thread.
    torch.set_autocast_dtype("cuda", call.autocast or torch.float16)
    function(**call.trainable, **call.others)

    trained = [x for name, x in call.trainable.items() if name not in flags.frozen]
    if not (flags.grads and trained):
        return
    for tensor in trained:
        tensor.requires_grad_()
    results = function(**call.trainable, **call.others)
    results = results if isinstance(results, tuple) else (results,)
    results = [result for result in results if result.requires_grad]
    for grad in flags.grads:
        incoming = [_incoming_gradient(result, grad) for result in results]
        torch.autograd.grad(results, trained, incoming, retain_graph=True)


def _incoming_gradient(result: torch.Tensor, grad: str) -> torch.Tensor:
    if grad == "sum":  # That of a sum has strides of 0.
        return _meta_tensor((), result.dtype).expand(result.shape)
    return _meta_tensor(result.shape, result.dtype, transposed=grad == "transposed")
