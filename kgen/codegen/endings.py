"""The parts that families put their endings together from.

Each describes calls of the Triton functions in kgen/runtime/kernels/endings.py.
"""

from kgen.codegen.product import Ending, Parameter, Step, change, store
from kgen.spec.variant import Spec


def stored() -> Ending:
    return Ending(on_strip=[store("_put", "out")])


def scaled(name: str) -> Ending:
    return Ending([Parameter(name, "number", label=name)], on_block=[change("_times", name)])


def scales(spec: Spec) -> Ending:
    """Those of 8-bit operands. A layer's kernels also serve its wide products, with none."""
    if not spec.math:
        return Ending()
    names = ["a_scale", "b_scale", "up_start"] if spec.op.is_block else ["a_scale", "b_scale"]
    if_given = "a_scale" if spec.op.name == "linear" else ""
    step = change("_times_scales", *names, if_given=if_given)
    return Ending([Parameter(name, "given") for name in names], on_block=[step])


def vector_forms(spec: Spec) -> list[str]:
    """The forms of vector that a module is fast for, as a bias."""
    return [form for form in ("column", "row") if spec.bias in (form, "any")]


def bias(spec: Spec, factor: str = "") -> Ending:
    """Any bias can be read as a full one. A plan says in BIAS how it is read, if at all."""
    if not spec.bias:
        return Ending()
    parameters = [
        Parameter("bias", "read", "any", label=spec.op.bias or ""),
        Parameter("BIAS", "constant"),
    ]
    options = []
    if factor:
        parameters.append(Parameter(factor, "number", label=factor))
        options.append(factor)

    def adding(form: str, note: str = "") -> Step:
        return change("_plus", "bias", "BIAS", *options, when=f'BIAS == "{form}"', note=note)

    note = "Loaded earlier than this, it would spill registers."
    on_block = [adding(form, "" if i else note) for i, form in enumerate(vector_forms(spec))]
    return Ending(parameters, on_block, on_strip=[adding("full")])


def residual() -> Ending:
    step = change("_plus", "residual", '"full"', if_given="residual")
    return Ending([Parameter("residual", "read")], on_strip=[step])


def adapter() -> Ending:
    """A product with no adapter is scaled in its place. It is then one of the adapter's own."""
    parameters = [
        Parameter("scaling", "number", label="scaling"),
        Parameter("low", "given"),
        Parameter("up", "given"),
    ]
    scale = change("_times", "scaling", when="scaling is not None", note="Only with no adapter.")
    return Ending(parameters, on_block=[scale])


def adapter_term() -> Ending:
    note = "The adapter's term, if the K loop could not add it."
    return Ending(
        on_block=[change("_plus_product", "low", "up", when="low is not None", note=note)]
    )


def kept() -> Ending:
    """Stores the sums as they are so far, as `pre`."""
    step = store("_put", "pre", if_given="pre", note="The backward pass needs the epilogue's x.")
    return Ending([Parameter("pre", "write")], on_strip=[step])
