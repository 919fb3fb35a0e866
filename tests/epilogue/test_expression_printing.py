"""The lines that an expression becomes, and what its backward pass keeps."""

import ast
import re
import subprocess
import sys

import black
import pytest
from epilogue_source import source_of

from kgen.epilogue import derive_epilogue

FORMS = {"y": "row", "skip": "full", "gate": "full", "cap": "scalar"}
EVERYTHING = (
    "where(x != x, gelu(x) * y, maximum(gelu_tanh(y), silu(x))) + clamp(exp(x), y, cap) ** y"
    " - minimum(abs(x), tanh(x)) / sqrt(relu(x)) + log(sigmoid(x)) * rsqrt(x) ** -2"
)


def derive(text):
    words = re.findall(r"\w+", text)
    return derive_epilogue(text, tuple(f"{n}:{form}" for n, form in FORMS.items() if n in words))


def render(text, backward=True):
    return source_of(derive(text), backward)


def test_a_soft_cap_reads_as_if_written_by_hand():
    epilogue = derive("cap * tanh(x / cap) + skip")
    assert epilogue.value.lines == (
        "inverse_cap = 1.0 / cap",
        "scaled_x = x * inverse_cap",
        "tanh = _fast_tanh(scaled_x) if FAST else _tanh(scaled_x)",
        "return cap * tanh + skip",
    )
    assert epilogue.gradients.lines == (
        "inverse_cap = 1.0 / cap",
        "tanh = _tanh(x * inverse_cap)",
        "grad_x = grad * (1.0 - tanh * tanh)",
        "return grad_x, grad",
    )


def test_a_shared_gradient_is_named_once():
    assert derive("relu(x * y)").gradients.lines == (
        "grad_product = tl.where(x * y <= 0.0, 0.0, grad)",
        "grad_x = grad_product * y",
        "grad_y = grad_product * x",
        "return grad_x, grad_y",
    )


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("x - (y - x)", "x - (y - x)"),
        ("x / (y * x)", "x / (y * x)"),
        ("-(x + y)", "-(x + y)"),
        ("-x ** 2", "-(x * x)"),
        ("y / x ** -2", "y / (1.0 / (x * x))"),
        ("x / 3", "x * (1.0 / 3.0)"),
        ("x * sqrt(2 + 2)", "x * 2.0"),
        ("where(0 < x, x, -1)", "tl.where(x > 0.0, x, -1.0)"),
    ],
)
def test_arithmetic(text, line):
    assert derive(text).value.lines == (f"return {line}",)


@pytest.mark.parametrize(
    ("text", "saved", "arguments"),
    [
        *((f"{f}(x)", "result", ("result",)) for f in ("relu", "sigmoid", "tanh", "exp", "sqrt")),
        ("relu(x + skip)", "result", ("result",)),
        ("tanh(x / cap)", "result", ("result", "cap")),
        ("x + skip", None, ()),
        ("x * cap + relu(y)", None, ("y", "cap")),
        ("gelu(x)", "x", ("x",)),
        ("relu(x) + skip", "x", ("x",)),
        ("relu(x * y)", "x", ("x", "y")),
    ],
)
def test_what_is_kept_for_backward(text, saved, arguments):
    epilogue = derive(text)
    assert (epilogue.saved, epilogue.gradient_arguments) == (saved, arguments)


def test_each_gradient_says_what_it_reads():
    epilogue = derive("silu(gate) * x + skip - y")
    assert epilogue.reads == {"x": {"gate"}, "gate": {"x", "gate"}, "skip": set(), "y": set()}
    assert epilogue.passes_through == {"skip"}


@pytest.mark.parametrize(
    "text", ["gelu(x)", "gelu_tanh(x) + skip", "silu(gate) * x", "x * tanh(x)", "-tanh(x) / cap"]
)
def test_the_hardware_tanh_is_used_where_it_is_safe(text):
    assert derive(text).approximates
    assert "tanh.approx" in render(text)


@pytest.mark.parametrize(
    "text",
    [
        "log(sigmoid(x))",
        "x / sigmoid(x)",
        "1 - tanh(x)",
        "x - tanh(x)",
        "x / tanh(x)",
        "silu(x) * exp(-x) + 1",
        "exp(cap * tanh(x)) - 1",
        "where(tanh(x) > 0.5, x, 0)",
        "where(x < -4, gelu(x), 0)",
        "tanh(x) * log(tanh(x))",
        "x ** 1.5 - 1",
    ],
)
def test_nothing_is_approximated_where_the_error_could_grow(text):
    assert not derive(text).approximates
    assert "tanh.approx" not in render(text)


def test_temporaries_dodge_the_users_names():
    names = ("scaled_x", "inverse_cap", "grad_x")
    inputs = ("cap:scalar", *(f"{name}:full" for name in names))
    epilogue = derive_epilogue(f"tanh(x / cap) * {' * '.join(names)}", inputs)
    for body in (epilogue.value, epilogue.gradients):
        assigned = [line.split(" = ")[0] for line in body.lines[:-1]]
        assert "inverse_cap_2" in assigned
        assert len({*assigned, *names}) == len(assigned) + len(names)


@pytest.mark.parametrize("backward", [True, False])
@pytest.mark.parametrize("text", ["relu(x)", "gelu(x)", "gelu_tanh(x)", "silu(x)", EVERYTHING])
def test_the_output_is_clean_and_holds_only_what_it_uses(text, backward):
    code = render(text, backward)
    defined = {function.name for function in ast.parse(code).body[2:]}
    called = set(re.findall(r"(?<!def )\b(_\w+)[(,]", code))
    assert defined - called == {"_epilogue", *["_epilogue_gradients"] * backward}
    code = black.format_str(code, mode=black.Mode())
    assert max(map(len, code.splitlines())) <= 88
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "-"]
    ruff = subprocess.run(command, input=code, text=True, capture_output=True)
    assert ruff.returncode == 0, ruff.stdout
