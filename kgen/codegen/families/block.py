"""mlp and qkv: a plain product, one of stacked weights, and for mlp two with the activation."""

from typing import NamedTuple

from kgen.codegen import endings
from kgen.codegen.fused import FAST
from kgen.codegen.product import (
    Ending,
    Loop,
    Parameter,
    Product,
    change,
    loop_for,
    loop_for_weight,
    store,
)
from kgen.codegen.public import Public
from kgen.spec.variant import Spec

_WEIGHTS = "first_weight", "second_weight", "third_weight", "second_start", "third_start"


class Attention(NamedTuple):
    product: Product
    stack: Product
    wide_loop: Loop  # The product's, for a weight that is not quantised.
    projection: Public  # This and the next two are its further public functions.
    packed: Public
    rope: Public


class Mlp(NamedTuple):
    product: Product
    stack: Product
    wide_loop: Loop  # The product's, for a weight that is not quantised.
    gate: Product
    gate_gradient: Product


def describe_qkv(spec: Spec) -> Attention:
    return Attention(
        *_layers(spec), Public(spec.projection), Public(spec.packed), Public(spec.rope)
    )


def _stack_loop(spec: Spec) -> Loop:
    if spec.math:
        return Loop("_multiply_byte_stack", ("input", *_WEIGHTS), ("STACKED", "SPAN"))
    adapters = ("low", "thin", "rank") if spec.lora else ()
    return Loop("_multiply_stack", ("input", *_WEIGHTS), ("STACKED",), adapters)


def _layers(spec: Spec) -> tuple[Product, Product, Loop]:
    bias = Ending(
        [Parameter("bias", "read", "column")],
        on_block=[change("_plus", "bias", '"column"', if_given="bias")],
    )
    ending = bias + endings.residual() + endings.stored()
    summary = "Adds the bias and the residual, and stores the result strip by strip."
    product = Product("product", loop_for_weight(spec), ending, summary)
    if spec.math:
        stack = _unsplit(spec, "stack", ending, "Scales the sums, and ends as a product does.")
    else:
        stack = Product("stack", _stack_loop(spec), ending, summary, ends_as="product")
    return product, stack, loop_for(spec.dtypes)


def describe_mlp(spec: Spec) -> Mlp:
    assert spec.epilogue is not None
    own = ["gate", "up", "gate_bias", "up_bias", "flipped"]
    activated = Ending(
        [*(Parameter(name, "given") for name in own), Parameter("STACKED", "constant"), FAST],
        on_block=[store("_put_activated", "out", *own, "_gate", "STRIP", "STACKED", "FAST")],
    )
    # Backward computes the gate as exactly as its gradients, so that the two share their terms.
    fast = "FAST" if spec.epilogue.gradients_approximate else "False"
    switches = [FAST] if spec.epilogue.gradients_approximate else []
    written, read = ["d_up", "middle"], ["gate", "up"]
    matrices = [Parameter(name, "write") for name in written]
    matrices += [Parameter(name, "read") for name in read]
    functions = "_gate", "_gate_gradients"
    step = store("_put_activation_gradients", "out", *written, *read, *functions, fast)
    differentiated = endings.residual() + Ending(matrices + switches, on_strip=[step])
    forward = "Applies the activation, and keeps its inputs for backward."
    backward = "Takes a gradient back through the activation."
    return Mlp(
        *_layers(spec),
        _unsplit(spec, "gate", activated, forward),
        _unsplit(spec, "gate_gradient", differentiated, backward),
    )


def _wide_adapters(spec: Spec) -> Ending:
    if not (spec.math and spec.lora):
        return Ending()
    step = change("_plus_adapters", "low", "thin", "up_start", if_given="low")
    return Ending([Parameter("low", "given"), Parameter("thin", "given")], on_block=[step])


def _unsplit(spec: Spec, name: str, ending: Ending, summary: str) -> Product:
    ending = endings.scales(spec) + _wide_adapters(spec) + ending
    return Product(name, _stack_loop(spec), ending, summary, splits=False, may_store_raw_sums=False)
