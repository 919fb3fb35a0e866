"""The site of a norm that a model spells out

torch has one kernel for it, and its call is quicker than a generated module's.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.swap.blocks.trace import _BlockTrace, _NormKind, _parameters_of
from kgen.runtime.swap.calls import _LEFT_TO_COMPILE, _MIXED_DTYPES, _obstacle, _Swap
from kgen.runtime.swap.layers import _is_from, _own_forward, _Unfit
from kgen.runtime.swap.reads import _change, _probing, _Reads
from kgen.runtime.swap.sites.lora import _held
from kgen.runtime.swap.sites.site import _Site


@dataclass(frozen=True)
class _SpelledOutNorm(_Site):
    """Its pairs are for evaluation and training."""

    norms: tuple[_NormKind, ...]
    reads: tuple[_Reads, ...]

    @classmethod
    def is_served(cls, kernels: Any) -> bool:
        return "norm" in kernels

    @classmethod
    def find(cls, module: Any, itemsize: int) -> _Site | None:
        weight, forward = module._parameters.get("weight"), _own_forward(module)
        if weight is None or weight.dim() != 1 or module._modules:
            return None
        if _is_from(forward, "torch") or len(_parameters_of(forward)) != 1:
            return None
        if hasattr(weight, "ds_id") and "Norm" in type(module).__name__:
            raise _Unfit("ZeRO-3 shards its weight")
        traces = [_BlockTrace(module, training) for training in (False, True)]
        norms = []
        with _probing():
            for trace in traces:
                if (norm := trace.norm_if_any(trace.record, len(weight))) is None:
                    return None
                norms.append(norm)
        reads = tuple(trace.record.finished() for trace in traces)
        return cls("norm", forward, tuple(norms), reads)

    def rows_needed(self, module: Any, width: int) -> int:
        return 0

    def vectors(self, module: Any) -> tuple[Tensor, Tensor | None]:
        has_bias = self.norms[int(module.training)].has_bias
        return _held(module, "weight"), _held(module, "bias") if has_bias else None

    def obstacle(self, swap: _Swap, module: Any, *inputs: Any) -> str | None:
        if torch.compiler.is_dynamo_compiling():
            return _LEFT_TO_COMPILE
        x, (weight, bias) = inputs[0], self.vectors(module)
        if isinstance(x, Tensor) and x.dtype != weight.dtype:
            return _MIXED_DTYPES  # Families differ in the dtype that they then give.
        if reason := _obstacle(swap.dtypes, x, weight, bias):
            return reason
        if x.shape[-1:] != weight.shape:
            return "its input has another width"
        return _change(module, self.reads[int(module.training)])

    def fused(self, swap: _Swap, module: Any, *inputs: Any) -> Tensor:
        x, (weight, bias) = inputs[0], self.vectors(module)
        eps, offset, centered, _ = self.norms[int(module.training)]
        functions = swap.kernels["norm"]
        if offset:  # The sum would lose most of the weight's bits in half precision.
            x, weight = x.float(), weight.float() + offset
        if centered:
            y = functions.layer_norm(x, weight.shape, weight, None, eps)
        else:
            y = functions.rms_norm(x, weight.shape, weight, eps)
        return (y if bias is None else y + bias).to(inputs[0].dtype)
