"""pointwise and mul_relu: an ending with no product before it."""

from typing import NamedTuple

from kgen.codegen import endings
from kgen.codegen.forward import Forward, Operand
from kgen.codegen.fused import Fused
from kgen.codegen.gradients import Gradients
from kgen.codegen.product import Ending
from kgen.spec.variant import Spec


class Pointwise(NamedTuple):
    ending: Ending
    forward: Forward
    gradients: Gradients


def describe(spec: Spec) -> Pointwise:
    assert spec.epilogue is not None
    ending = Fused(spec, spec.epilogue).ending(switchable=False) + endings.stored()
    forward = Forward(spec, [Operand("x", "x", spec.op.result)], ending, spec.op.result)
    return Pointwise(ending, forward, Gradients(forward))
