"""Seeded random epilogues, and what torch makes of an expression."""

import random
import re
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

FORMS = {"r": "row", "c": "column", "f": "full", "s": "scalar"}

# Each keeps its operands inside its domain and its values modest, so that rounding alone
# separates two right answers. Conditions compare leaves, where rounding cannot flip them.
PATTERNS = (
    *(f"{name}(@)" for name in ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "abs")),
    *("(@ + @)", "(@ - @)", "(@ * @)") * 3,
    "(-@)",
    "(# * @)",
    "(@ + #)",
    "(@ / #)",
    "(@ / (abs(@) + 1))",
    "(@ / (s ** 2 + 1))",
    "(@) ** 2",
    "tanh(@) ** 3",
    "(abs(@) + 1) ** -1.5",
    "(abs(@) + 0.5) ** tanh(@)",
    "exp(-abs(@))",
    "log(1 + (@) ** 2)",
    "sqrt(abs(@) + 0.5)",
    "rsqrt((@) ** 2 + 1)",
    "minimum(@, @)",
    "maximum(@, #)",
    "clamp(@, -1, 1.5)",
    "clamp(@, min=@)",
    "clamp(@, @, @)",
    "where($ > #, @, @)",
    "where(x <= f, @, #)",
)


def random_expression(seed: int, depth: int = 3) -> tuple[str, tuple[str, ...]]:
    """An expression and its inputs as NAME:FORM. It is finite on standard normal values."""
    rng = random.Random(seed)

    def fill(levels: int, hole: re.Match[str]) -> str:
        if hole[0] == "#":
            return rng.choice(("0.5", "2", "1.25", "-0.75", "3"))
        if hole[0] == "$" or levels == 0 or rng.random() < 0.15:
            return rng.choice(("x", "x", "x", *FORMS))
        return grow(levels)

    def grow(levels: int) -> str:
        return re.sub("[@#$]", partial(fill, levels - 1), rng.choice(PATTERNS))

    while True:
        text = grow(depth)
        words = re.findall(r"[a-z_]+", text)
        if "x" in words and 4 <= len(words) <= 24:
            return text, tuple(f"{name}:{form}" for name, form in FORMS.items() if name in words)


def evaluate(text: str, x: torch.Tensor, **inputs: torch.Tensor | float) -> torch.Tensor:
    """The expression, computed by torch's own functions."""

    def on_tensors(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def lift(value: object) -> object:
            return x.new_tensor(value) if isinstance(value, bool | int | float) else value

        return lambda *args, **kwargs: function(
            *map(lift, args), **{name: lift(value) for name, value in kwargs.items()}
        )

    plain = ("relu", "sigmoid", "tanh", "exp", "log", "sqrt", "rsqrt", "abs", "minimum", "maximum")
    functions = {name: getattr(torch, name) for name in (*plain, "clamp")} | {
        "gelu": F.gelu,
        "gelu_tanh": partial(F.gelu, approximate="tanh"),
        "silu": F.silu,
        "relu_squared": lambda x: F.relu(x).square(),
        "where": lambda condition, a, b: torch.where(condition.bool(), a, b),
    }
    scope = {name: on_tensors(function) for name, function in functions.items()}
    return eval(text, {**scope, **inputs, "x": x})
