"""A module's public function, as its code, its docstring and the command line describe it."""

from dataclasses import replace
from typing import Any, NamedTuple

from kgen.spec.variant import BIAS_SHAPES, DTYPES, Spec


class Parameter(NamedTuple):
    name: str
    annotation: str
    default: str | None = None
    shape: str | None = None
    keyword_only: bool = False


def parameters(spec: Spec) -> list[Parameter]:
    op = spec.op
    found = [Parameter(name, "Tensor", shape=_shape(axes)) for name, axes in op.tensors]
    if op.own_kind:
        taken = chosen_names(spec)
        options = [each for each in op.options if not (each.yields and each.name in taken)]
        found += [Parameter(*each[:3], each.axes and _shape(each.axes), True) for each in options]
        if op.name == "mlp":  # Without it, there is no gate.
            found[2] = found[2]._replace(annotation="Tensor | None")
        if spec.weights:  # Of a block's op. Each operand but the input is a weight.
            for i in range(1, len(op.tensors)):
                found[i] = found[i]._replace(shape=spec.weights.packed(_shape(op.tensors[i].axes)))
        found += _scale_parameters(spec)
        return found + _adapter_parameters(spec) + _input_parameters(spec)
    if spec.weights:
        found[1] = found[1]._replace(shape=spec.weights.shape)
        found.append(Parameter("scale", "Tensor", shape=spec.weights.scales))
    if spec.lora:
        found.append(Parameter("lora_a", "Tensor", shape="(r, K)"))
        found.append(Parameter("lora_b", "Tensor", shape="(N, r)"))
    if op.takes_8_bits:
        found.append(Parameter("scale_a", "Tensor", shape="(M, 1) or one value"))
        found.append(Parameter("scale_b", "Tensor", shape="(1, N) or one value"))
    if op.bias and not op.scaled:
        found.append(Parameter(op.bias, "Tensor | None", "None", "(N,)"))
    elif op.bias and spec.bias:
        found.insert(0, Parameter(op.bias, "Tensor", shape=_form_shape(spec, spec.bias)))
    if spec.weights and spec.weights.may_nest:
        found.append(_nested(""))
    if spec.lora:
        found.append(Parameter("scaling", "float", "1.0", keyword_only=True))
        found.append(Parameter("lora_input", "Tensor | None", "None", "(..., K)", True))
    is_torchs = op.family == "matmul"  # It has the arguments of torch's function.
    if op.product and not op.gated:
        found.append(Parameter("out_dtype", "torch.dtype | None", "None", None, not is_torchs))
    found += _input_parameters(spec)
    if op.scaled:
        found += [Parameter(name, "float", "1", keyword_only=True) for name in ("beta", "alpha")]
    if is_torchs:
        found.append(Parameter("out", "Tensor | None", "None", keyword_only=True))
    return found


def chosen_names(spec: Spec) -> set[str]:
    """Those that a user may have given: the function's, and its inputs'."""
    return {spec.function, *(each.name for each in _input_parameters(spec))}


def takes(spec: Spec, option: str) -> bool:
    """Whether the function has this option of its op's, and not an input of that name."""
    names = [each.name for each in parameters(spec) if each.default]
    return option in names


def signature(spec: Spec) -> str:
    return f"{spec.function}({', '.join(declare(parameters(spec), annotated=False))})"


def declare(found: list[Parameter], annotated: bool = True) -> list[str]:
    def one(p: Parameter) -> str:
        name = f"{p.name}: {p.annotation}" if annotated else p.name
        return f"{name}{' = ' if annotated else '='}{p.default}" if p.default else name

    keywords = [one(p) for p in found if p.keyword_only]
    positional = [one(p) for p in found if not p.keyword_only]
    return [*positional, "*", *keywords] if keywords else positional


def passed(found: list[Parameter]) -> list[str]:
    """The arguments of a call that passes each parameter on."""
    return [f"{p.name}={p.name}" if p.keyword_only else p.name for p in found]


def required(spec: Spec) -> list[Parameter]:
    """What a first call passes."""
    found = [p for p in parameters(spec) if p.default is None or (p.shape and not p.keyword_only)]
    return found + [p for p in _scale_parameters(spec) if p.name.endswith("scale")]


def shapes(spec: Spec) -> dict[str, str]:
    """The shape of each tensor argument, and of the result."""
    found = {p.name: p.shape for p in parameters(spec) if p.shape}
    return found | {"the result": _shape(spec.op.result)}


def usage(spec: Spec) -> str:
    shown = shapes(spec)
    if spec.op.layers:  # The docstring has its many optional tensors.
        shown = {name: shown[name] for name in (*spec.op.operands, "the result")}
    described = ", ".join(f"{name} is {shape}" for name, shape in shown.items())
    return f"{spec.function}({', '.join(passed(required(spec)))}), where {described}"


def formula(spec: Spec) -> str:
    op = spec.op
    if op.own_kind and spec.expression:
        return f"{op.equals}, with each logit x replaced by {spec.expression},"
    if op.expression or op.own_kind:
        return op.equals.replace("silu", spec.activation or "silu")
    if not op.product:
        return str(spec.expression)
    x = f"{op.operands[0]} @ {op.operands[1]}"
    if spec.weights:
        x = "input @ (weight * scale).T + bias"
    elif op.weighted:
        x = f"{x}.T + bias"
    elif op.takes_8_bits:
        x = op.equals
    elif op.scaled:
        x = f"beta * input + alpha * ({x})"
    if spec.lora:
        x += " + lora_input @ lora_a.T @ lora_b.T * scaling"
    if spec.activation:
        return f"{spec.activation}({x})"
    return f"{spec.expression}, where x = {x}," if spec.expression else x


def summary(spec: Spec) -> str:
    if spec.epilogue or spec.op.own_kind or spec.weights or spec.lora or spec.math:
        return f"{formula(spec).rstrip(',')}."
    return f"{formula(spec)}, as {spec.op.equals} computes it."


def dtype_names(spec: Spec) -> str:
    *others, last = (DTYPES[dtype] for dtype in spec.dtypes)
    return f"{', '.join(others)} or {last}" if others else last


def name_with(spec: Spec, **changes: Any) -> str:
    """The module's name, were it emitted with other flags."""
    return replace(spec, **changes).name


def exports_backward(spec: Spec) -> bool:
    plain = not (spec.activation or spec.expression or spec.op.weighted or spec.op.own_kind)
    return spec.backward and plain and not spec.op.takes_8_bits


def exports(spec: Spec) -> list[str]:
    names = ["PRODUCT_OPS"] if spec.op.product else []
    if spec.op.family == "log_probs":
        names.append("LogProbs")
    if spec.layer:
        names.append(spec.layer)
    names.append(spec.function)
    if spec.op.name == "qkv":
        names += spec.packed.function, spec.projection.function, spec.rope.function
    if exports_backward(spec):
        names.append(f"{spec.function}_backward")
    if spec.weights:
        names.append("quantize")
    return names


def _shape(axes: str) -> str:
    names = [name.replace("*", "...") for name in _axis_names(axes)]
    return f"({names[0]},)" if len(names) == 1 else f"({', '.join(names)})"


def _axis_names(axes: str) -> list[str]:
    return axes.split() if " " in axes else list(axes)


def _nested(prefix: str) -> Parameter:
    return Parameter(f"{prefix}nested", "Sequence[Tensor] | None", "None", keyword_only=True)


def _scale_parameters(spec: Spec) -> list[Parameter]:
    """Of a block's op."""
    found = []
    for prefix, _ in spec.op.layers if spec.weights else ():
        found.append(Parameter(f"{prefix}scale", "Tensor | None", "None", keyword_only=True))
        found += [_nested(prefix)] if spec.weights and spec.weights.may_nest else []
    return found


def _adapter_parameters(spec: Spec) -> list[Parameter]:
    """Of an op with several layers."""
    if not spec.lora:
        return []
    found = []
    for prefix, axes in spec.op.layers:
        *stacked, outputs, inputs = _axis_names(axes)
        for name, sizes in ("lora_a", ["r", inputs]), ("lora_b", [outputs, "r"]):
            shape = _shape(" ".join([*stacked, *sizes]))
            found.append(Parameter(prefix + name, "Tensor | None", "None", shape, True))
    numbers = "float | Sequence[float]"
    found.append(Parameter("scaling", numbers, "1.0", keyword_only=True))
    if spec.op.is_block:  # peft allows no dropout on stacked weights.
        found.append(Parameter("dropout", numbers, "0.0", keyword_only=True))
    return found


def _input_parameters(spec: Spec) -> list[Parameter]:
    if spec.epilogue is None or spec.op.gated:
        return []
    if spec.op.expression:
        return [Parameter(item.name, "Tensor", shape="(M,)") for item in spec.epilogue.inputs]
    return [
        Parameter(item.name, "float", keyword_only=True)
        if item.form == "scalar"
        else Parameter(item.name, "Tensor", None, _form_shape(spec, item.form), True)
        for item in spec.epilogue.inputs
    ]


def _form_shape(spec: Spec, form: str) -> str:
    if form == "any":
        return " or ".join(_form_shape(spec, each) for each in BIAS_SHAPES)
    rows = _shape(spec.op.result[:-1]).strip("(,)")
    return BIAS_SHAPES[form].replace("M", rows)
