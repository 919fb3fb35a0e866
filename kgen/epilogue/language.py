"""What an expression may hold."""

import math
import textwrap
from collections.abc import Callable

MAX_CHARACTERS = 500
MAX_OPERATIONS = 64
MAX_DEPTH = 24
MAX_INPUTS = 8


def _sigmoid(x: float) -> float:
    return math.exp(min(x, 0)) / (1 + math.exp(-abs(x)))


# Each function's value, for the calls whose arguments are all numbers.
UNARY: dict[str, Callable[[float], float]] = {
    "relu": lambda x: max(x, 0),
    "gelu": lambda x: 0.5 * x * math.erfc(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "tanh": math.tanh,
    "exp": math.exp,
    "log": math.log,
    "sqrt": math.sqrt,
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "abs": abs,
}
SIGNATURES = {
    **{name: f"{name}(a)" for name in UNARY},
    "minimum": "minimum(a, b)",
    "maximum": "maximum(a, b)",
    "clamp": "clamp(a, min=None, max=None)",
    "where": "where(a < b, c, d)",
}

_TOPICS = {
    "values": "x (the product after its bias, or pointwise's first argument), numbers, and each "
    "--input NAME:FORM",
    "forms": "row (M, 1), column (N,), full (M, N), scalar (a Python number)",
    "operators": "+ - * / **, and < <= > >= == != in the condition of where",
    "functions": ", ".join(name if name in UNARY else call for name, call in SIGNATURES.items()),
    "torch": "An expression may be pasted as torch code, such as F.relu(x).square()",
    "limits": f"{MAX_CHARACTERS} characters, {MAX_OPERATIONS} operations, "
    f"{MAX_DEPTH} levels, {MAX_INPUTS} inputs",
}
LANGUAGE = "\n".join(
    textwrap.fill(text, 80, initial_indent=f"  {topic:<11}", subsequent_indent=" " * 13)
    for topic, text in _TOPICS.items()
)
