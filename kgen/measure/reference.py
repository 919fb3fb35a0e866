"""What a module equals, in eager torch and in whatever dtype its inputs have."""

import typing
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kgen.cases.jobs import Job
from kgen.codegen.render import render_meaning
from kgen.measure import groups
from kgen.measure.inputs import Tensors, scalars
from kgen.measure.quantised import only_wide
from kgen.spec.variant import Spec

Function = Callable[[Tensors], Tensor]


def reference(job: Job) -> Function:
    function, numbers = meaning(job.spec.widened), scalars(job)
    return lambda tensors: function(**only_wide(tensors), **numbers)


def baseline(job: Job) -> Function:
    """What is timed as torch. A grouped op's meaning is a loop that nobody would run."""
    if not job.spec.op.grouped:
        return reference(job)
    function = groups.by_torch(job.spec)
    return lambda tensors: function(**tensors)


@cache
def meaning(spec: Spec) -> Callable[..., Tensor]:
    """From the template, not from the module's file, which may be what is wrong."""
    scope: dict[str, Any] = {"torch": torch, "typing": typing}
    exec(render_meaning(spec), scope)
    function: Callable[..., Tensor] = scope["_in_torch"]
    return function
