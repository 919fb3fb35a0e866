"""experts: two grouped products, and two more for the backward pass."""

from typing import NamedTuple

from kgen.codegen.families.grouped_mm import along_k, stored_in
from kgen.codegen.fused import FAST
from kgen.codegen.product import Ending, GroupedProduct, Parameter, change, loop_for, store
from kgen.spec import interface
from kgen.spec.variant import Spec

_GATHERED = "_rows_of(left, sources, end, m, TILE.m)"
_BOTH_HALVES = "_gate_and_up({}, group, n, WIDTH, INTERLEAVED)"
_INTERLEAVED = Parameter("INTERLEAVED", "constant")


class Experts(NamedTuple):
    gate: GroupedProduct
    down: GroupedProduct
    gate_gradient: GroupedProduct
    weight_gradient: GroupedProduct
    # Each option's name. One that has yielded to the function's name has its default instead.
    options: dict[str, str]


def describe(spec: Spec) -> Experts:
    loop = loop_for(spec.dtypes)

    def adapter(lora: str = "_pick(lora, group)") -> tuple[str, str] | None:
        return ("_ending_at(low, end)", lora) if spec.lora else None

    gate = GroupedProduct(
        "gate",
        loop,
        _biased("_plus_gate_bias", _INTERLEAVED.name)
        + _whole_tile("_put_gated", ["gate", "up", "form"], ["_gate"], fast="FAST"),
        summary="Gathers each expert's tokens, and multiplies them by both halves of its weight.",
        left=_GATHERED,
        right=_BOTH_HALVES.format("right"),
        reads=("sources",),
        ends_by_group=True,
        adapter=adapter(_BOTH_HALVES.format("lora")),
    )
    scattered = stored_in("_rows_of(out, slots, end, m, {block}.shape[0])")
    down = GroupedProduct(
        "down",
        loop,
        _biased("_plus_row") + Ending([Parameter("slots", "given")]) + scattered,
        summary="Multiplies each expert's rows by its weight, and puts them in the tokens' order.",
        ends_by_group=True,
        adapter=adapter(),
    )
    given = ["slots", "gate", "up", "d_gate", "d_up", "weights", "d_weights", "form"]
    # Backward computes the gate as exactly as its gradients, so that the two share their terms.
    assert spec.epilogue is not None
    fast = "FAST" if spec.epilogue.gradients_approximate else "False"
    gate_gradient = GroupedProduct(
        "gate_gradient",
        loop,
        _whole_tile("_put_gate_gradients", given, ["_gate", "_gate_gradients"], fast),
        summary="Takes the result's gradient back through the down projection and the gate.",
        left=_GATHERED,
        reads=("sources",),
        adapter=adapter(),
    )
    options = {
        each.name: each.name if interface.takes(spec, each.name) else str(each.default)
        for each in spec.op.options
    }
    return Experts(gate, down, gate_gradient, along_k("weight_gradient", loop), options)


def _biased(function: str, *constants: str) -> Ending:
    step = change(function, "bias", "group", *constants, if_given="bias")
    return Ending([Parameter("bias", "given")], on_block=[step])


def _whole_tile(function: str, given: list[str], functions: list[str], fast: str) -> Ending:
    """A step that cuts its own strips, since it needs more than one at a time.

    `fast` is "FAST" to leave approximation to the plan, or "False" to rule it out.
    """
    parameters = [Parameter(name, "given") for name in given]
    step = store(function, "out", *given, "end", *functions, "STRIP", fast, _INTERLEAVED.name)
    switches = [FAST] if fast == FAST.name else []
    return Ending([*parameters, *switches, _INTERLEAVED], on_block=[step])
