"""Where an epilogue jumps, bends or turns to NaN."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kgen.cases.jobs import Job
from kgen.epilogue.torch_text import print_in_torch
from kgen.measure.inputs import Tensors, operands, scalars
from kgen.measure.reference import reference

MARGIN = 1 / 64  # More than bfloat16 rounds an `x` of the size that the inputs give.
# A layer with --math rounds its operands, which moves such an `x` by about a sixth of these.
MARGINS_OF_MATH = {"int8": 1 / 16, "fp8": 1 / 4}


def near_switch(job: Job, tensors: Tensors) -> Tensor:
    """Where rounding `x` may pick the other branch, as at relu's 0. Either is right there."""
    near = next(iter(tensors.values())).new_zeros((), dtype=torch.bool)
    epilogue = job.spec.epilogue
    if epilogue and (differences := list(_differences(epilogue.text))):
        values, forms = _values(job, tensors), {item.name: item.form for item in epilogue.inputs}
        sides = [values | {"x": values["x"] + sign * _margin(job)} for sign in (-1, 1)]
        for difference in differences:
            code = print_in_torch(ast.unparse(difference), forms, {})
            below, above = (eval(code, {"torch": torch}, side) > 0 for side in sides)
            near = near | (below != above)
    return near


def _margin(job: Job) -> float:
    if job.spec.math and not job.spec.op.takes_8_bits:
        return MARGINS_OF_MATH[job.spec.math.name]
    return MARGIN


def _differences(text: str) -> Iterator[ast.expr]:
    """The expression switches where one of these changes its sign."""
    for node in ast.walk(ast.parse(text, mode="eval")):
        match node:
            case ast.Call(ast.Name("relu" | "abs" | "log" | "sqrt" | "rsqrt"), [value]):
                yield value
            case ast.Call(ast.Name("minimum" | "maximum" | "clamp"), [value, *bounds], named):
                for bound in [*bounds, *(keyword.value for keyword in named)]:
                    if ast.unparse(bound) != "None":
                        yield ast.BinOp(value, ast.Sub(), bound)
            case ast.Compare(left, _, [right]):
                yield ast.BinOp(left, ast.Sub(), right)


def _values(job: Job, tensors: Tensors) -> dict[str, Any]:
    """`x` and the other names that the epilogue reads. swiglu's has no switch."""
    op, values = job.spec.op, {**tensors, **scalars(job)}
    if op.product:
        plain = replace(job.spec, activation=None, expression=None, inputs=())
        product = replace(job, target=replace(job.target, spec=plain))
        own = {each.name: tensors[each.name] for each in operands(product)}
        return values | {"x": reference(product)(own)}
    return values | {"y": tensors["y"][:, None]} if op.expression else values
