"""What a shim is told about mlp or qkv, beyond what kgen/codegen/shim.py says of every op."""

from kgen.spec import interface
from kgen.spec.variant import Spec

# The letters of a shim's shape, by the names of the axes in a docstring.
_AXES = {"...": "1M", "B": "1", "S": "M", "H": "K", "I": "N", "Q": "N", "K": "N", "KV": "V"}
_AXES |= {"r": "R", "R": "P", "head_dim": "D"}
_OF_A_LLAMA = "norm_weight", "residual", "cos", "sin"
_SWITCHES = "centered", "interleaved"


def _functions(spec: Spec) -> list[Spec]:
    return [spec, spec.projection, spec.packed] if spec.op.name == "qkv" else [spec]


def _tensors(spec: Spec) -> dict[str, str]:
    found: dict[str, str] = {}
    for function in _functions(spec.widened):
        for each in interface.parameters(function):
            if each.shape:
                axes = each.shape.strip("(,)").split(", ")
                found.setdefault(each.name, "".join(_AXES[axis] for axis in axes))
    return found


def weights(spec: Spec) -> dict[str, str]:
    names = [name for function in _functions(spec) for name in function.op.operands[1:]]
    return {name: _tensors(spec)[name] for name in names}


def other_tensors(spec: Spec) -> dict[str, str]:
    return {name: axes for name, axes in _tensors(spec).items() if name not in weights(spec)}


def family_facts(spec: Spec) -> dict[str, object]:
    functions = {
        each.function: ([*each.op.operands], [p.name for p in interface.parameters(each)])
        for each in _functions(spec)
    }
    return {
        "functions": functions,
        "usual": [name for name in _tensors(spec) if name in _OF_A_LLAMA or "lora" in name],
        "switches": [name for name in _SWITCHES if interface.takes(spec, name)],
        "packed": spec.packed.function if spec.op.name == "qkv" else "",
        "rope": spec.rope.function if spec.op.name == "qkv" else "",
    }
