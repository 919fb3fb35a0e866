"""linear_cross_entropy: a product that ends in a softmax, and a plain one for the gradients."""

from typing import NamedTuple

from kgen.codegen.fused import FAST, Fused, fused_of
from kgen.codegen.product import Ending, Parameter, Product, Step, change, loop_for, store
from kgen.spec.variant import Spec


class Loss(NamedTuple):
    logits: Product
    product: Product
    scalars: list[Parameter]  # The epilogue's inputs.
    approximates: bool  # Whether its kernels take FAST.
    has_slopes: bool  # Whether it trains through an epilogue.


def describe(spec: Spec) -> Loss:
    fused, loop = fused_of(spec), loop_for(spec.dtypes)
    scalars = list(fused.inputs.values()) if fused else []
    softmax = _softmax(fused) + _terms(spec, fused)
    logits = Product(
        "logits",
        loop,
        softmax,
        summary="Sums a row's terms, exp(logit - shift), in each strip. The target has none.",
        splits=False,
        has_live_count=True,
        may_store_raw_sums=False,
    )
    summary = "Scales a product's rows, and stores them or adds them to `out`."
    product = Product("product", loop, _scaled_rows(), summary, has_live_count=True)
    has_slopes = fused is not None and spec.backward
    return Loss(logits, product, scalars, FAST in softmax.parameters, has_slopes)


def _given(*names: str) -> list[Parameter]:
    return [Parameter(name, "given") for name in names]


def _softmax(fused: Fused | None) -> Ending:
    parameters = _given("bias", "target", "class_weight", "picked", "shifts", "sums", "logit_sums")
    parameters += [Parameter("V", "size"), Parameter("window", "number")]
    steps = [
        change("_plus", "bias", '"column"', when="bias is not None"),
        store("_pick_target", "picked", "column"),
    ]
    logits = "{block}"
    if fused:
        logits = "logits"
        steps.append(Step(logits, fused.value("{block}")))
        parameters += fused.inputs.values()
        if fused.epilogue.approximates:
            parameters.append(FAST)
    steps += [
        Step(
            "",
            f"_sum_logits({logits}, m, {{n}}, logit_sums, class_weight, V)",
            when="logit_sums is not None",
            note="Label smoothing needs the mean logit.",
        ),
        Step("terms", f"_sum_terms({logits}, m, {{n}}, shifts, sums, column, V, window)"),
    ]
    find_target = Step("column", "_load_target(target, m, {block}.shape[0], V)")
    return Ending(parameters, on_block=[find_target], on_strip=steps)


def _terms(spec: Spec, fused: Fused | None) -> Ending:
    """Stores them, in a call that trains."""
    when = "out is not None"
    if not (fused and spec.backward):
        return Ending(on_strip=[Step("", "_put(terms, m, {n}, out)", when)])
    parameters = [Parameter("slopes", "write"), *_given("units", "steepest")]
    if fused.epilogue.gradients_approximate:
        parameters.append(FAST)
    ones = "tl.full({block}.shape, 1, tl.float32)"
    steps = [
        Step("slope", fused.gradients(ones, x="{block}", result="logits"), when),
        Step("", "_put_sloped(terms, m, {n}, out, slope, slopes, units, steepest, V)", when),
    ]
    return Ending(parameters, on_strip=steps)


def _scaled_rows() -> Ending:
    return Ending(
        [Parameter("factors", "given"), Parameter("ADD", "constant")],
        on_block=[change("_times_rows", "factors", when="factors is not None")],
        on_strip=[store("_put_or_add", "out", "ADD")],
    )
