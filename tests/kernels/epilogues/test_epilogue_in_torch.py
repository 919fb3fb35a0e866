"""An expression printed as torch ops, against the same text run by Python."""

import math
import re

import pytest
import torch
from random_expressions import FORMS, evaluate, random_expression
from support import DEVICE

from kgen.epilogue import derive_epilogue

SHAPES = {"x": (6, 5), "r": (6, 1), "c": (5,), "f": (6, 5)}
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SCALARS = [0.7, 0.0, -0.0, -2.0, 1e300, math.inf, math.nan]
AWKWARD = [
    "maximum(x, 0)",
    "x * exp(s)",
    "x * sqrt(2)",
    "where(s > 0, x, 1)",
    "where(x > 0, x, -1e9)",
    "x / s",
    "x * (1 / s)",
    "x * s ** 0.5",
    "x * s ** -1",
    "x * (s * s) ** 400",
    "x * (-2) ** s",
    "x * (-(10 ** 20)) ** s",
    "x * 10 ** 30",
    "clamp(x, 1, -1)",
    "clamp(x, None, 1e10)",
    "clamp(x, min=None, max=s)",
    "clamp(x, -1, f)",
    "clamp(0.5, r, x)",
    "clamp(s, -1, x)",
    "x + clamp(-r, max=c, min=-1)",
]


def in_torch(text, **names):
    words = re.findall(r"\w+", text)
    inputs = tuple(f"{name}:{form}" for name, form in FORMS.items() if name in words)
    return derive_epilogue(text, inputs).in_torch(names)


def function_of(text):
    return eval(f"lambda x, r, c, f, s: {in_torch(text)}", {"torch": torch})


def tensors_of(dtype, device=DEVICE):
    """Halves, so that there are ties and kinks."""
    return {
        name: (torch.randint(-4, 5, shape) / 2).to(device, dtype).requires_grad_()
        for name, shape in SHAPES.items()
    }


def with_gradients(result, tensors):
    if not result.requires_grad:
        return [result]
    leaves = list(tensors.values())
    return [result, *torch.autograd.grad(result.sum(), leaves, materialize_grads=True)]


def assert_matches(text, scalar):
    tensors = tensors_of(torch.float64)
    ours = function_of(text)(**tensors, s=scalar)
    # At full size and with no Python number in clamp, torch has a result for each of these.
    full = {name: tensor.expand(SHAPES["x"]) for name, tensor in tensors.items()}
    text = re.sub(r"clamp\(([\d.]+),", r"clamp(\1 + 0 * x,", text).replace("10 **", "10.0 **")
    expected = evaluate(text, **full, s=torch.full_like(full["x"], scalar))
    torch.testing.assert_close(
        with_gradients(ours, tensors),
        with_gradients(expected, tensors),
        rtol=1e-12,
        atol=1e-12,
        equal_nan=True,
        msg=lambda problem: f"{text} with s={scalar}: {problem}",
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gelu_tanh(x)", 'torch.nn.functional.gelu(x, approximate="tanh")'),
        ("s * tanh(x / s) + f", "s * torch.tanh(x / s) + f"),
        ("clamp(x, -1, max=2.5)", "torch.clamp(x, -1, max=2.5)"),
        ("where(x > 0, x, 0) / (s ** 2 + 1)", "torch.where(x > 0, x, 0) / (s ** 2 + 1)"),
    ],
)
def test_it_reads_as_if_written_by_hand(text, expected):
    assert in_torch(text) == expected


def test_names_are_replaced_all_at_once():
    assert in_torch("relu(x * r) + f", x="r", r="x[:, None]") == "torch.relu(r * x[:, None]) + f"
    assert not re.search(r"\bx\b", in_torch("where(s > 0, clamp(1, r, x), 1 / s)", x="out"))


def test_random_expressions():
    for seed in range(200):
        assert_matches(random_expression(seed)[0], 0.7)


@pytest.mark.parametrize("text", AWKWARD)
def test_numbers_work_wherever_tensors_do(text):
    for scalar in SCALARS:
        assert_matches(text, scalar)


@pytest.mark.parametrize("device", [DEVICE, "meta"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_numbers_change_neither_dtype_nor_device(dtype, device):
    for text in AWKWARD:
        tensors = tensors_of(dtype, device)
        # On CUDA, torch refuses an exponent past float32.
        for scalar in (0.0, 1e5 if device == "cuda" and "**" in text else 1e300):
            result, *_ = with_gradients(function_of(text)(**tensors, s=scalar), tensors)
            assert (result.dtype, result.device) == (dtype, tensors["x"].device), text


@pytest.mark.slow
def test_a_scalar_may_change_under_torch_compile():
    function = function_of("where(s > 0, x, 1) * exp(s) + x * (1 / s) + abs(x) ** (s ** 0.5)")
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for scalar in (2.0, 3.0, 0.0, -1.0):
        tensors = tensors_of(torch.float32)
        expected = function(**tensors, s=scalar)
        torch.testing.assert_close(compiled(**tensors, s=scalar), expected, equal_nan=True)
