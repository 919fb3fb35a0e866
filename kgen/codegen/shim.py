"""What a precompile shim tells its engine about one module: the fields of `_Shim`."""

from kgen.codegen.backward import Backward
from kgen.codegen.variables import Variables
from kgen.spec.ops import INDICES

_GROUPED_AXES = {"TK": "MK", "GKN": "BKN", "TH": "MK", "G 2I H": "BNK", "GHI": "BKN"}


def facts(back: Backward) -> dict[str, object]:
    """Leaves out each field that keeps its default. Leading dimensions multiply into M."""
    v, spec = back.v, back.v.spec
    floats = [each for each in spec.op.tensors if each.name not in (*INDICES, *_inputs(v))]
    if spec.op.grouped:  # Its own shim makes the true shapes from these.
        floats = [each._replace(axes=_GROUPED_AXES[each.axes]) for each in floats]
    maths = not spec.expression and "_".join(filter(None, (spec.op.name, spec.activation)))
    found = {
        "operands": {name: axes.replace("*", "M") for name, axes in floats}
        | ({"lora_a": "1K", "lora_b": "N1"} if spec.lora else {}),  # Its own shim sets the rank.
        "inputs": _inputs(v),
        "scalars": [side.label for side in v.scalars],
        "dtypes": spec.dtype != "bf16" and spec.dtypes,
        "op": maths != spec.function and maths,
        "flags": _flags(back),
    }
    return {name: value for name, value in found.items() if value or name == "flags"}


def _inputs(v: Variables) -> dict[str, str]:
    """The form of the bias and of the epilogue's tensors."""
    op = v.spec.op
    if op.family == "experts":
        return {"top_k_weights": "M1"}
    bias = {op.bias: v.spec.bias} if op.bias and v.spec.bias else {}
    # An op's own input is a vector, where a user's row is (M, 1).
    return bias | {side.label: "M" if op.expression else side.form for side in v.given_tensors}


def _flags(back: Backward) -> str:
    spec, op = back.v.spec, back.v.spec.op
    half = spec.dtype != "fp32"
    applies = {
        "layout": op.product and not (op.grouped and op.gated) and not spec.weights,
        "dtype": spec.dtype == "any",
        "bias": spec.bias == "any",
        "out_dtype": half and op.product and not op.gated and op.kind != "loss",
        "fp32": half and _inputs(back.v) and op.kind != "loss",
        "no_bias": op.bias,
        "backward": spec.backward,
        "deterministic": back.sums and not op.own_kind,
        "tf32": op.product and "fp32" in spec.dtypes,
    }
    return " ".join(flag for flag in applies if applies[flag])
