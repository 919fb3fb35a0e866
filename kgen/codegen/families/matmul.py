"""mm, addmm, bmm and baddbmm."""

from typing import NamedTuple

from kgen.codegen import endings
from kgen.codegen.forward import Forward, Operand
from kgen.codegen.fused import epilogue_ending
from kgen.codegen.gradients import Gradients
from kgen.codegen.product import Ending, Product, loop_for
from kgen.spec.variant import Spec


class Matmul(NamedTuple):
    product: Product
    forward: Forward
    gradients: Gradients


def describe(spec: Spec) -> Matmul:
    op = spec.op
    ending = Ending()
    if op.scaled:
        ending += endings.scaled("alpha") + endings.bias(spec, factor="beta")
    ending += epilogue_ending(spec) + endings.stored()
    product = Product(
        "product",
        loop_for(spec.dtypes),
        ending,
        summary="Turns the sums at (m, n0) into the result, and stores it strip by strip.",
        is_batched=op.batched,
        splits=not spec.batch_invariant,
        is_void_if="alpha == 0" if op.scaled else "",  # As in BLAS.
        may_store_raw_sums=not op.scaled,
    )
    a, b = op.tensors
    operands = [
        Operand("a", a.name, a.axes, saved_for=("b",)),
        Operand("b", b.name, b.axes, saved_for=("a",)),
    ]
    forward = Forward(spec, operands, ending, op.result)
    return Matmul(product, forward, Gradients(forward))
