"""An expression that is pasted as torch code computes what that code does."""

import math
import re
from pathlib import Path

import pytest

from kgen.epilogue import derive_epilogue
from kgen.epilogue.torch_names import ALIASES, NEAREST, SPELLINGS

torch = pytest.importorskip("torch")
F = torch.nn.functional

DOCS = Path(__file__).parents[2] / "docs/epilogues.md"
DOCUMENTED = re.findall(r"^\| `(.*x.*)` \| `(.*x.*)` \|$", DOCS.read_text("utf-8"), re.MULTILINE)
KINKS = [-7.0, -3.0, -1.0, -0.5, 0.0, 0.25, 1.0, 2.0, 3.0, 6.0, 9.0]
PASTED = [
    *(code for code, _ in DOCUMENTED),
    'nn.functional.gelu(x, approximate="none") + F.silu(x, inplace=False)',
    "x.add(1).mul(x.sub(other=2)).div(3).neg().pow(exponent=3)",
    "x.subtract(1).multiply(x.negative()).divide(2).true_divide(x.absolute().add(1))",
    "torch.pow(2, x).reciprocal() + (-x).square() + x.square().pow(3)",
    "x.clamp_min(0) + 2 * x.clamp_max(max=1) + 4 * x.clip(-1, 2) + torch.special.expit(x)",
    "F.relu6(x) + 2 * F.hardtanh(x) + 4 * F.hardtanh(x, max_val=3)",
    "F.leaky_relu(x) + F.leaky_relu(x - 1, negative_slope=2) + F.softsign(x)",
    "x.where(x.gt(1), x * 3) + x.masked_fill(x.le(0), 5)",
    "torch.where(x.lt(0), torch.zeros_like(x), x) + torch.where(x.ge(2), torch.ones_like(x), x)",
    "torch.where(x.eq(1), x, 2 * x) + torch.where(x.ne(2), x, 3 * x)",
    "torch.maximum(x, torch.tensor(0.25)) + x.minimum(-x)",
    "0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))",
]


def value_and_gradient(code, points):
    x = torch.tensor(points, dtype=torch.float64, requires_grad=True)
    y = eval(code, {"torch": torch, "nn": torch.nn, "F": F, "math": math, "x": x})
    gradient = torch.autograd.grad(y.sum(), x)[0] if y.requires_grad else torch.zeros_like(x)
    return y.double(), gradient


def respelled(text):
    return derive_epilogue(text, ()).in_torch({})


@pytest.mark.parametrize("code", PASTED)
def test_it_has_torchs_values_and_gradients(code):
    points = [*KINKS, math.inf, -math.inf, math.nan]
    value, gradient = value_and_gradient(respelled(code), points)
    expected_value, expected_gradient = value_and_gradient(code, points)
    torch.testing.assert_close(value, expected_value, equal_nan=True)
    torch.testing.assert_close(gradient[: len(KINKS)], expected_gradient[: len(KINKS)])


def test_every_spelling_is_compared_with_torch():
    called = set(re.findall(r"(\w+)\(", " ".join(PASTED)))
    assert {call.partition("(")[0] for call in SPELLINGS} | set(ALIASES) <= called


@pytest.mark.parametrize("code", PASTED)
def test_the_header_can_hold_it_and_reads_it_back(code):
    epilogue = derive_epilogue(code, ())
    assert not re.search(r"""['"]|[a-z]\.""", epilogue.text)
    assert derive_epilogue(epilogue.text, ()) == epilogue


@pytest.mark.parametrize("name", NEAREST)
def test_the_spelling_that_an_error_offers_is_near_torchs(name):
    points = [0.3, 2.5, 7.0] if re.match(r"log\d", name) else [-900.0, -2.5, -0.3, 0.3, 2.5, 700.0]
    offered = respelled(re.sub(r"\ba\b", "x", NEAREST[name]))
    own = f"F.{name}(x)" if hasattr(F, name) else f"torch.{name}(x)"
    torch.testing.assert_close(value_and_gradient(offered, points), value_and_gradient(own, points))


def test_the_docs_show_what_kgen_reads():
    assert len(DOCUMENTED) == 5
    assert [(code, derive_epilogue(code, ()).text) for code, _ in DOCUMENTED] == DOCUMENTED


def test_quotes_that_a_shell_took_away_are_not_missed():
    assert derive_epilogue("F.gelu(x, approximate=tanh)", ()).text == "gelu_tanh(x)"


def test_an_input_may_have_the_name_of_a_module_or_of_a_torch_function():
    epilogue = derive_epilogue("F.relu() * x.pow(square)", ("F:row", "square:scalar"))
    assert epilogue.text == "relu(F) * x ** square"


def test_it_gives_the_module_of_its_own_spelling(kgen):
    emit = "emit linear --name mine --no-backward --stdout --epilogue"
    assert kgen(f"""{emit} 'F.gelu(x, approximate="tanh")'""") == kgen(f"{emit} 'gelu_tanh(x)'")
