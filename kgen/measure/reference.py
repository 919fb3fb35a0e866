"""What a module equals, in eager torch and in whatever dtype its inputs have."""

import typing
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kgen.cases.jobs import WIDENED, Job
from kgen.codegen.render import render_meaning
from kgen.measure import groups, scaled
from kgen.measure.inputs import Tensors, dtype_of, scalars
from kgen.measure.quantised import as_arguments, dequantize, only_wide
from kgen.spec.variant import Spec

Function = Callable[[Tensors], Tensor]


def reference(job: Job) -> Function:
    """With wide products, whatever --math says. That of scaled_mm is always in float64."""
    numbers = scalars(job)
    if job.spec.op.takes_8_bits:
        function = scaled.widened(job.spec, torch.float64)
    else:
        function = meaning(job.spec.widened)
    return lambda tensors: function(**only_wide(tensors), **numbers)


def yardstick(job: Job) -> Function:
    """Its error sets the bound for the module's. With --math, it rounds as the kernels do."""
    if not job.spec.math:
        return reference(job)
    function, numbers = meaning(job.spec), scalars(job)
    return lambda tensors: function(**as_arguments(tensors), **numbers)


def baseline(job: Job, name: str = "torch") -> Function:
    """What is timed as torch. A grouped op's meaning is a loop that nobody would run."""
    if job.spec.op.takes_8_bits:
        return _scaled_baseline(job, name)
    if not job.spec.op.grouped:
        return reference(job)
    function = groups.by_torch(job.spec)
    return lambda tensors: function(**tensors)


def _scaled_baseline(job: Job, name: str) -> Function:
    function = scaled.widened(job.spec, dtype_of(job)) if name == WIDENED else scaled.in_8_bits(job)
    numbers = scalars(job)
    return lambda tensors: function(**tensors, **numbers)


@cache
def meaning(spec: Spec) -> Callable[..., Tensor]:
    """From the template, not from the module's file, which may be what is wrong."""
    scope: dict[str, Any] = {"torch": torch, "typing": typing, "_dequantize": dequantize}
    exec(render_meaning(spec), scope)
    function: Callable[..., Tensor] = scope["_in_torch"]
    return function
