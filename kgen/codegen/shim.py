"""What a precompile shim is told about its module, from the Spec alone.

The names here are those of classes and fields in kgen/runtime/precompile/, which needs torch and
so is not imported.
"""

from typing import NamedTuple

from kgen.codegen import block_shim
from kgen.spec import interface
from kgen.spec.ops import INDICES
from kgen.spec.variant import BIAS_SHAPES, Spec


class Family(NamedTuple):
    """A class that knows how to call some ops."""

    file: str  # In kgen/runtime/precompile/families/.
    name: str


PLAIN = Family("plain", "_PlainFamily")
ADAPTER = Family("adapter", "_AdapterFamily")  # With --lora, it wraps the layer's own family.
BLOCK = Family("block", "_BlockFamily")  # It knows its own adapters.
QUANTISED_BLOCK = Family("quantised_block", "_QuantisedBlockFamily")
# By Op.family, for the ops that PLAIN cannot call.
OWN_FAMILIES = {
    "loss": Family("loss", "_LossFamily"),
    "log_probs": Family("loss", "_LossFamily"),
    "grouped_mm": Family("grouped_mm", "_GroupedFamily"),
    "experts": Family("experts", "_ExpertsFamily"),
    "quantised": Family("quantised", "_QuantisedFamily"),
    "scaled_mm": Family("scaled_mm", "_ScaledFamily"),
}
ALL_FAMILIES = PLAIN, *dict.fromkeys(OWN_FAMILIES.values()), BLOCK, QUANTISED_BLOCK, ADAPTER

# The axes of a grouped op's tensors, in the letters of a shim's shape.
_GROUPED_AXES = {
    "TK": "MK",
    "GKN": "BKN",
    "TH": "MK",
    "G 2I H": "BWK",
    "GHI": "BKN",
}
# The other float tensors of experts. R is an adapter's rank.
_OF_EXPERTS = {
    "top_k_weights": "MT",
    "gate_up_bias": "BW",
    "down_bias": "BK",
    "gate_up_lora_a": "BRK",
    "gate_up_lora_b": "BWR",
    "down_lora_a": "BRN",
    "down_lora_b": "BKR",
}
# For each kind of weight, what may share a scale. The first is what `quantize` gives.
_SCALE_CHOICES = {
    "fp8": ["row", "tensor", "block"],
    "int8": ["row", "tensor", "128"],
    "int4": ["128", "64", "32", "row"],
    "nf4": ["64", "nested"],
}
_EXAMPLE_WIDTH = 80  # What its indent leaves of a line.


def family(spec: Spec) -> Family:
    if spec.op.is_block:
        return QUANTISED_BLOCK if spec.weights else BLOCK
    return OWN_FAMILIES.get(spec.op.family, PLAIN)


def family_facts(spec: Spec) -> dict[str, object]:
    """The fields that its family has of its own."""
    if spec.op.is_block:
        return block_shim.family_facts(spec) | _weight_facts(spec)
    if spec.weights:
        return _weight_facts(spec)
    if spec.math and spec.op.takes_8_bits:
        return {"operand_dtype": spec.math.dtype}
    if spec.op.is_head:
        return {
            "is_a_loss": spec.op.family == "loss",
            "takes_class_weights": interface.takes(spec, "weight"),
            "trains_through_epilogue": spec.backward and spec.epilogue is not None,
        }
    return {}


def _weight_facts(spec: Spec) -> dict[str, object]:
    if spec.weights is None:
        return {}
    return {
        "stored_dtype": spec.weights.dtype,
        "per_item": spec.weights.per_item,
        "scale_choices": _SCALE_CHOICES[spec.weights.name],
    }


def module_facts(spec: Spec) -> dict[str, object]:
    """The fields of `_ModuleFacts`, but for those that keep their default."""
    inputs = spec.epilogue.inputs if spec.epilogue else ()
    facts = {
        "module": spec.name,
        "function": spec.function,
        "axes": _axes(spec),
        "dtypes": list(spec.dtypes),
        "operands": _operands(spec),
        "bias": spec.op.bias,
        "bias_forms": [form for form in BIAS_SHAPES if spec.bias in (form, "any")],
        "inputs": _inputs(spec),
        "scalars": [item.name for item in inputs if item.form == "scalar"],
        "op": _other_name(spec),
        "flags": _flags(spec),
        "takes_8_bits": spec.op.takes_8_bits,
        "multiplies_fp8": spec.multiplies_fp8,
    }
    if spec.op.is_head or spec.op.is_block:  # Neither gets a transposed gradient.
        facts["grads"] = ["dense", "sum"]
    return {name: value for name, value in facts.items() if value}


def example_flags(spec: Spec) -> list[str]:
    """In lines that fit the shim's docstring."""
    sizes = {"B": "8", "M": "1-8192", "N": "4096", "K": "4096"}
    words = ["--gpu h100 --shape " + ",".join(sizes[axis] for axis in _axes(spec))]
    if spec.op.family == "experts":
        words.append("--top 2")
    if spec.op.name == "qkv":
        words.append("--head-dim 128 --kv-heads 8")
    if spec.lora:
        words.append("--rank 16")
    if spec.backward:
        words.append("--backward")
    line = " ".join(words)
    return [line] if len(line) <= _EXAMPLE_WIDTH else [words[0], " ".join(words[1:])]


def _axes(spec: Spec) -> str:
    if spec.op.batched or spec.op.grouped:
        return "BMNK"
    return "MNK" if spec.op.product else "MN"


def _shim_axes(spec: Spec, axes: str) -> str:
    """Leading dimensions multiply into M."""
    return _GROUPED_AXES[axes] if spec.op.grouped else axes.replace("*", "M")


def _operands(spec: Spec) -> dict[str, str]:
    if spec.op.is_block:
        return block_shim.weights(spec)
    others = {*INDICES, *_inputs(spec)}
    found = {name: _shim_axes(spec, axes) for name, axes in spec.op.tensors if name not in others}
    if spec.lora and not spec.op.own_kind:
        found |= {"lora_a": "RK", "lora_b": "NR"}
    return found


def _inputs(spec: Spec) -> dict[str, str]:
    """The axes of each tensor, besides the bias, that may be float32 beside half precision."""
    op = spec.op
    if op.is_block:
        return block_shim.other_tensors(spec)
    if op.family == "experts":
        shapes = interface.shapes(spec)
        return {name: axes for name, axes in _OF_EXPERTS.items() if name in shapes}
    if spec.epilogue is None or op.gated:  # The caller passes no gate.
        return {}
    if op.expression:  # An op's own input is a vector, where a user's row is (M, 1).
        return {item.name: "M" for item in spec.epilogue.inputs}
    rows = "BM" if op.batched else "M"
    axes = {"row": f"{rows}1", "column": "N", "full": f"{rows}N"}
    return {item.name: axes[item.form] for item in spec.epilogue.inputs if item.form != "scalar"}


def _other_name(spec: Spec) -> str | None:
    """What a table may call the module, besides its own name and its function's."""
    if spec.expression:
        return None
    name = f"{spec.op.name}_{spec.activation}" if spec.activation else spec.op.name
    return None if name == spec.function else name


def _flags(spec: Spec) -> list[str]:
    """In the order of --help."""
    op = spec.op
    is_half, is_loss = spec.dtype != "fp32", op.is_head
    applies = {
        "layout": op.product and op.family != "experts" and not (spec.weights or op.is_block),
        "dtype": spec.dtype == "any",
        "bias": spec.bias == "any",
        "out_dtype": is_half and op.product and not (op.gated or is_loss or op.is_block),
        "fp32": is_half and bool(op.bias or _inputs(spec)) and not is_loss,
        "no_bias": op.bias is not None,
        "backward": spec.backward,
        "deterministic": spec.backward and _has_a_vector(spec) and not op.own_kind,
        "tf32": spec.multiplies_float32,
    }
    return [flag for flag in applies if applies[flag]]


def _has_a_vector(spec: Spec) -> bool:
    """The gradient of a row or a column is a sum, which torch's setting puts in order."""
    inputs = spec.epilogue.inputs if spec.epilogue else ()
    forms = {spec.bias, *(item.form for item in inputs)}
    return bool(forms & {"row", "column", "any"})
