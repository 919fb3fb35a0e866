"""The loss and its kin: a product that ends in a softmax, and a plain one for the gradients."""

from dataclasses import replace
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
    has_statistics: bool  # Whether it is linear_log_probs.
    entropy: Product  # For that op's entropy: the gradient of the logits.


def describe(spec: Spec) -> Loss:
    fused, loop = fused_of(spec), loop_for(spec.dtypes)
    scalars = list(fused.inputs.values()) if fused else []
    has_statistics = spec.op.family == "log_probs"
    softmax = _softmax(fused, has_statistics) + _terms(spec, fused)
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
    summary = "Stores the gradient that each row's entropy gives its logits."
    entropy = replace(logits, name="entropy", ending=_entropy_terms(fused), summary=summary)
    approximates = FAST in softmax.parameters
    return Loss(logits, product, scalars, approximates, has_slopes, has_statistics, entropy)


def _given(*names: str) -> list[Parameter]:
    return [Parameter(name, "given") for name in names]


def _logits(fused: Fused | None, has_temperature: bool, *steps: Step) -> tuple[Ending, str]:
    """The steps that make a strip's logits, and their name. `steps` see the plain product."""
    parameters, name = [*_given("bias"), Parameter("V", "size")], "{block}"
    on_strip = [change("_plus", "bias", '"column"', when="bias is not None"), *steps]
    if fused:
        name = "logits"
        on_strip.append(Step(name, fused.value("{block}")))
        parameters += fused.inputs.values()
        if fused.epilogue.approximates:
            parameters.append(FAST)
    if has_temperature:
        on_strip.append(Step("tempered", f"{name} * sharpness"))
        name = "tempered"
        parameters.append(Parameter("sharpness", "number"))
    return Ending(parameters, on_strip=on_strip), name


def _softmax(fused: Fused | None, has_statistics: bool) -> Ending:
    first, logits = _logits(fused, has_statistics, store("_pick_target", "picked", "column"))
    parameters = _given("target", "class_weight", "picked", "shifts", "sums", "logit_sums")
    parameters.append(Parameter("window", "number"))
    steps = [
        Step(
            "",
            f"_sum_logits({logits}, m, {{n}}, logit_sums, class_weight, V)",
            when="logit_sums is not None",
            note="" if has_statistics else "Label smoothing needs the mean logit.",
        ),
        Step("terms", f"_sum_terms({logits}, m, {{n}}, shifts, sums, column, V, window)"),
    ]
    if has_statistics:
        parts = "tops", "places", "moments", "squares"
        parameters += _given(*parts)
        arguments = ", ".join([logits, "terms", "m", "{n}", *parts, "column", "V"])
        steps.append(Step("", f"_sum_statistics({arguments})", "tops is not None"))
    find_target = Step("column", "_load_target(target, m, {block}.shape[0], V)")
    return first + Ending(parameters, on_block=[find_target], on_strip=steps)


def _entropy_terms(fused: Fused | None) -> Ending:
    first, logits = _logits(fused, has_temperature=True)
    parameters = _given("statistics", "upstream")
    steps = [Step("terms", f"_entropy_terms({logits}, m, {{n}}, statistics, upstream, V)")]
    if fused:
        steps.append(Step("terms", fused.gradients("terms", x="{block}", result="logits")))
        if fused.epilogue.gradients_approximate:
            parameters.append(FAST)
    return first + Ending(parameters, on_strip=[*steps, Step("", "_put(terms, m, {n}, out)")])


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
