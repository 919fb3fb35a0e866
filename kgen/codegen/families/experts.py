"""experts: two grouped products, and two more for the backward pass."""

from typing import NamedTuple

from kgen.codegen.families.grouped_mm import along_k, stored_in
from kgen.codegen.fused import FAST
from kgen.codegen.product import Ending, GroupedProduct, Parameter, loop_for, store
from kgen.spec.variant import Spec

_GATHERED = "_rows_of(left, sources, end, m, TILE.m)"


class Experts(NamedTuple):
    gate: GroupedProduct
    down: GroupedProduct
    gate_gradient: GroupedProduct
    weight_gradient: GroupedProduct


def describe(spec: Spec) -> Experts:
    loop = loop_for(spec.dtypes)
    gate = GroupedProduct(
        "gate",
        loop,
        _whole_tile("_put_gated", ["gate", "up"], ["_gate"], fast="FAST"),
        summary="Gathers each expert's tokens, and multiplies them by both halves of its weight.",
        left=_GATHERED,
        right="_gate_and_up(right, group, n, N, WIDTH)",
        reads=("sources",),
    )
    scattered = stored_in("_rows_of(out, slots, end, m, {block}.shape[0])")
    down = GroupedProduct(
        "down",
        loop,
        Ending([Parameter("slots", "given")]) + scattered,
        summary="Multiplies each expert's rows by its weight, and puts them in the tokens' order.",
    )
    matrices = ["slots", "gate", "up", "d_gate", "d_up", "weights", "d_weights"]
    # Backward computes the gate as exactly as its gradients, so that the two share their terms.
    assert spec.epilogue is not None
    fast = "FAST" if spec.epilogue.gradients_approximate else "False"
    gate_gradient = GroupedProduct(
        "gate_gradient",
        loop,
        _whole_tile("_put_gate_gradients", matrices, ["_gate", "_gate_gradients"], fast),
        summary="Takes the result's gradient back through the down projection and the gate.",
        left=_GATHERED,
        reads=("sources",),
    )
    return Experts(gate, down, gate_gradient, along_k("weight_gradient", loop))


def _whole_tile(function: str, matrices: list[str], functions: list[str], fast: str) -> Ending:
    """A step that cuts its own strips, since it needs more than one at a time."""
    parameters = [Parameter(name, "given") for name in matrices]
    step = store(function, "out", *matrices, "end", *functions, "STRIP", fast)
    return Ending([*parameters, FAST], on_block=[step])
