"""What a module equals, in eager torch and in whatever dtype its inputs have."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.cases.jobs import Job
from kgen.measure.expression import to_torch
from kgen.measure.inputs import Tensors, scalars

Function = Callable[[Tensors], Tensor]


def reference(job: Job) -> Function:
    if job.spec.epilogue is None:
        return lambda tensors: _product(job, tensors)
    epilogue, values = to_torch(job.spec.epilogue.text), epilogue_values(job)
    return lambda tensors: epilogue(values(tensors))


def epilogue_values(job: Job) -> Callable[[Tensors], dict[str, Any]]:
    """Gives `x` and the other names that the epilogue reads."""
    op, numbers = job.spec.op, scalars(job)

    def values(tensors: Tensors) -> dict[str, Any]:
        if op.gated:
            input, gate_weight, up_weight = (tensors[name] for name in op.operands)
            return {"gate": F.linear(input, gate_weight), "x": F.linear(input, up_weight)}
        if op.expression:
            return {"x": tensors["x"], "y": tensors["y"][:, None]}
        return {**tensors, **numbers, "x": _product(job, tensors) if op.product else tensors["x"]}

    return values


def _product(job: Job, tensors: Tensors) -> Tensor:
    op = job.spec.op
    a, b = (tensors[name] for name in op.operands)
    bias = tensors.get(op.bias) if op.bias else None
    if op.weighted:
        return F.linear(a, b, bias)
    if bias is None:
        return torch.bmm(a, b) if op.batched else torch.mm(a, b)
    return torch.baddbmm(bias, a, b) if op.batched else torch.addmm(bias, a, b)
