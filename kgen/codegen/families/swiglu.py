"""swiglu: a plain product for the gate, and a second whose ending reads that."""

from typing import NamedTuple

from kgen.codegen import endings
from kgen.codegen.forward import Forward, Operand, axes_of
from kgen.codegen.fused import Fused
from kgen.codegen.gradients import Gradients
from kgen.codegen.product import Product, loop_for
from kgen.spec.variant import Spec


class Swiglu(NamedTuple):
    gate: Product
    up: Product
    forward: Forward  # It runs either product.
    gradients: Gradients
    in_place_axes: str  # Of the op that runs both.


def describe(spec: Spec) -> Swiglu:
    assert spec.epilogue is not None
    loop, splits = loop_for(spec.dtypes), not spec.batch_invariant
    gated = Fused(spec, spec.epilogue).ending(switchable=False) + endings.stored()
    gate_summary = "Stores the gate, or a gradient, strip by strip."
    up_summary = "Multiplies the sums at (m, n0) by their gate, and stores them strip by strip."
    gate = Product("gate", loop, endings.stored(), gate_summary, splits=splits, overlap="first")
    up = Product("up", loop, gated, up_summary, splits=splits, overlap="second")
    operands = [
        Operand("a", "input", "*K", saved_for=("b",)),
        Operand("b", "up_weight", "NK", saved_for=("a",)),
    ]
    forward = Forward(spec, operands, gated, "*N")
    in_place_axes = axes_of(["*_", "N_", "N_"], ["*N"])  # The gate needs the whole sum over K.
    return Swiglu(gate, up, forward, Gradients(forward), in_place_axes)
