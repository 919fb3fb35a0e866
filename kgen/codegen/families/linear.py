"""linear: by itself, on a quantised weight, and with an adapter on either."""

import functools
from typing import NamedTuple

from kgen.codegen import endings
from kgen.codegen.forward import Forward, Operand
from kgen.codegen.fused import epilogue_ending
from kgen.codegen.gradients import Gradients
from kgen.codegen.product import Ending, Loop, Product, loop_for, loop_for_weight
from kgen.spec.variant import Spec

_SCALE = Operand("scale", "scale", "__", saved_for=("a",), is_trained=False, is_optional=True)
_NESTED = "nested_map", "nested_absmax", "nested_offset"


class Linear(NamedTuple):
    product: Product
    forward: Forward
    gradients: Gradients
    wide_loop: Loop  # For a weight in the input's dtype,
    weight_loop: Loop  # and for the module's own weight, without an adapter.


def describe(spec: Spec) -> Linear:
    operands = [
        Operand("a", "input", "*K", saved_for=("b",)),
        Operand("b", "weight", "NK", saved_for=("a",)),
    ]
    ending = endings.bias(spec)
    return _linear(spec, operands, loop_for_weight(spec), ending, result_axes="*N")


def describe_quantised(spec: Spec) -> Linear:
    # A shard of N or of K could cut a block of scales in two.
    operands = [
        Operand("a", "input", "*_"),
        Operand("b", "weight", "__", saved_for=("a",), is_trained=False),
        *_scales(spec),
    ]
    return _linear(spec, operands, loop_for_weight(spec), endings.bias(spec), result_axes="*_")


def describe_lora(spec: Spec) -> Linear:
    """The op adds low @ up.T. With `down`, low is a @ down.T, and gets no gradient of its own."""
    operands = [
        Operand("a", "input", "_", saved_for=("b", "down")),
        Operand("b", "weight", "_", saved_for=("a",)),
    ]
    if spec.weights:
        operands += [each._replace(axes="_") for each in _scales(spec)]
    thin = functools.partial(Operand, axes="_", is_optional=True, is_checked=False)
    operands += [
        thin("low", "_low", saved_for=("up",)),
        thin("up", "lora_b", saved_for=()),
        thin("down", "_down", saved_for=(), is_planned=False),
    ]
    loop = loop_for_weight(spec)
    if spec.dtype != "fp32":  # Only in half precision does the K loop add the adapter's term.
        adapter = "lora_left", "lora_right", "lora_narrow", "rank"
        loop = Loop("_multiply_with_adapter", loop.operands + adapter, loop.constants)
    ending = endings.adapter() + endings.bias(spec) + endings.adapter_term()
    return _linear(spec, operands, loop, ending, result_axes="_")


def _scales(spec: Spec) -> list[Operand]:
    nested = _NESTED if spec.weights and spec.weights.may_nest else ()
    return [_SCALE, *(_SCALE._replace(name=x, public=f"_{x}", axes="_") for x in nested)]


def _linear(
    spec: Spec, operands: list[Operand], loop: Loop, ending: Ending, result_axes: str
) -> Linear:
    """`ending` is what comes before the epilogue."""
    ending = endings.scales(spec) + ending + epilogue_ending(spec) + endings.stored()
    summary = "Turns the sums at (m, n0) into the result, and stores it strip by strip."
    product = Product("product", loop, ending, summary, splits=not spec.batch_invariant)
    forward = Forward(spec, operands, ending, result_axes)
    return Linear(
        product, forward, Gradients(forward), loop_for(spec.dtypes), loop_for_weight(spec)
    )
