"""What torch's names for things are in the language, and what to say where it has none."""

import math

MODULES = {"torch", "torch.special", "torch.nn.functional", "nn.functional", "F", "math"}
CONSTANTS = {"pi": math.pi, "e": math.e, "inf": math.inf}

# Each call, with torch's names for its arguments, and a spelling with the same value and gradient.
SPELLINGS = {
    "add(input, other)": "input + other",
    "sub(input, other)": "input - other",
    "mul(input, other)": "input * other",
    "div(input, other)": "input / other",
    "pow(input, exponent)": "input ** exponent",
    "neg(input)": "-input",
    "square(input)": "input ** 2",
    "reciprocal(input)": "1 / input",
    "lt(input, other)": "input < other",
    "le(input, other)": "input <= other",
    "gt(input, other)": "input > other",
    "ge(input, other)": "input >= other",
    "eq(input, other)": "input == other",
    "ne(input, other)": "input != other",
    "clamp_min(input, min)": "clamp(input, min=min)",
    "clamp_max(input, max)": "clamp(input, max=max)",
    "masked_fill(input, mask, value)": "where(mask, value, input)",
    "leaky_relu(input, negative_slope=0.01)": "where(input > 0, input, input * negative_slope)",
    # Not by clamp, whose gradient at a bound is 1.
    "relu6(input)": "where(input <= 0, 0, where(input >= 6, 6, input))",
    "hardtanh(input, min_val=-1, max_val=1)": (
        "where(input <= min_val, min_val, where(input >= max_val, max_val, input))"
    ),
    "softsign(input)": "input / (abs(input) + 1)",
    "zeros_like(input)": "0",
    "ones_like(input)": "1",
    "tensor(data)": "data",
}
ALIASES = {
    "absolute": "abs",
    "clip": "clamp",
    "divide": "div",
    "expit": "sigmoid",
    "multiply": "mul",
    "negative": "neg",
    "subtract": "sub",
    "true_divide": "div",
}

# These part from torch in their rounding or at a kink, so the user makes the choice.
_SOFTPLUS = "maximum(a, 0) + log(1 + exp(-abs(a)))"
NEAREST = {
    "elu": "where(a > 0, a, exp(minimum(a, 1)) - 1)",
    "exp2": "2 ** a",
    "expm1": "exp(a) - 1",
    "hardsigmoid": "clamp(a / 6 + 0.5, 0, 1)",
    "hardswish": "a * clamp(a / 6 + 0.5, 0, 1)",
    "log10": "log(a) / log(10)",
    "log1p": "log(1 + a)",
    "log2": "log(a) / log(2)",
    "logsigmoid": "minimum(a, 0) - log(1 + exp(-abs(a)))",
    "mish": f"a * tanh({_SOFTPLUS})",
    "sign": "where(a > 0, 1, where(a < 0, -1, 0))",
    "softplus": _SOFTPLUS,
}

_CASTS = "float double half bfloat16 to type type_as"
_RESHAPES = "view view_as reshape unsqueeze squeeze expand expand_as contiguous"
_REDUCTIONS = "sum mean var std amax amin norm softmax log_softmax normalize layer_norm rms_norm"
ADVICE = {
    **{
        name: f"The nearest to {name}(a) is {spelling}, which may differ in rounding or at a kink."
        for name, spelling in NEAREST.items()
    },
    **dict.fromkeys(
        _CASTS.split(),
        "Leave the cast out: an epilogue is computed in fp32, and its result is rounded once.",
    ),
    **dict.fromkeys(
        _RESHAPES.split(),
        "Leave it out: an input's form, as in --input NAME:row, says how it broadcasts.",
    ),
    **dict.fromkeys(
        _REDUCTIONS.split(),
        "An epilogue sees each value alone. Call this in torch, on the module's result.",
    ),
    "dropout": "Make the mask in torch, and write x * mask with --input mask:full.",
    "max": "Write maximum(a, b) for the larger of two values.",
    "min": "Write minimum(a, b) for the smaller of two values.",
}
