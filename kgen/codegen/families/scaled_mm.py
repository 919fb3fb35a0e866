"""scaled_mm, whose operands come in 8 bits."""

from typing import NamedTuple

from kgen.codegen import endings
from kgen.codegen.forward import Forward, Operand
from kgen.codegen.fused import epilogue_ending
from kgen.codegen.gradients import Gradients
from kgen.codegen.product import Loop, Product
from kgen.spec.variant import Spec


class ScaledMm(NamedTuple):
    product: Product
    forward: Forward
    gradients: Gradients


def describe(spec: Spec) -> ScaledMm:
    ending = endings.scales(spec) + endings.bias(spec) + epilogue_ending(spec) + endings.stored()
    product = Product(
        "product",
        Loop("_multiply_bytes", ("left", "right"), ("SPAN",)),
        ending,
        summary="Turns the sums at (m, n0) into the result, and stores it strip by strip.",
        splits=False,
        may_store_raw_sums=False,
    )
    # A shard of K would round its sums apart.
    operands = [
        Operand("a", "mat_a", "M_", is_trained=False),
        Operand("b", "mat_b", "_N", is_trained=False),
        Operand("a_scale", "scale_a", "M_", is_trained=False),
        Operand("b_scale", "scale_b", "_N", is_trained=False),
    ]
    forward = Forward(spec, operands, ending, spec.op.result)
    return ScaledMm(product, forward, Gradients(forward))
