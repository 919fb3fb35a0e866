"""What the epilogue language takes, and how it refuses the rest."""

import random
import subprocess
import sys

import pytest

from kgen.epilogue import LANGUAGE, Input, derive_epilogue
from kgen.epilogue.language import MAX_CHARACTERS, MAX_DEPTH, MAX_INPUTS, MAX_OPERATIONS, SIGNATURES
from kgen.errors import UsageError

BAD_NAMES = "x _y 2y é a-b lambda None tanh torch triton tl Tensor float grad result FAST l"
TOKENS = "x x x x 0 1 2.5 + - * / ** ( ) ) , < = None min= . relu( clamp( where( log("
TOKENS += " F. torch. .square() .pow( .where( gelu( approximate= 'tanh' leaky_relu("


def refusal(text, *inputs):
    """The message, and the text above its carets."""
    with pytest.raises(UsageError) as caught:
        derive_epilogue(text, inputs)
    message, shown, carets = str(caught.value).split("\n")
    return message, shown[carets.index("^") : len(carets)]


@pytest.mark.parametrize(
    ("text", "advice", "place"),
    [
        ("x * self.cap", "declare it with --input", "self.cap"),
        ("1 + self.act(x)", "as in F.gelu(x)", "self.act"),
        ("1 + nn.GELU()(x)", "as in F.gelu(x)", "nn.GELU()"),
        ("1 + torch.tahn(x)", "Did you mean tanh?", "torch.tahn"),
        ("1 + F.softplus(x)", "maximum(a, 0) + log(", "F.softplus"),
        ("x.float().tanh()", "Leave the cast out", "x.float"),
        ("x - x.mean(-1)", "each value alone", "x.mean"),
        ("1 + torch.max(x, 1)", "maximum(a, b)", "torch.max"),
        ("x.relu_() * x", "Write `relu`", "x.relu_"),
        ("F.relu(x, inplace=True) * x", "Leave `inplace` out", "inplace=True"),
        ("F.relu(x, True)", "write relu(a)", "F.relu(x, True)"),
        ("F.gelu(x, approximate='fast')", "approximate='tanh'", "approximate='fast'"),
        ("1 + x.div(2, rounding_mode='floor')", "input / other", "x.div(2, rounding_mode='floor')"),
        ("1 + x.div(0)", "divides by zero", "x.div(0)"),
        ("x.pow(y).relu()", "--input y:FORM", "y"),
        ("x.clamp(max=math.inf)", "finite in fp32", "math.inf"),
        ("x.pow('2')", "kgen list", "'2'"),
        ("x + tahn(x)", "Did you mean tanh?", "tahn"),
        ("x + open(x)", "no function `open`", "open"),
        ("x + skip", "--input skip:FORM", "skip"),
        ("x + relu", "write relu(a)", "relu"),
        ("1 + x[0]", "NAME:row", "x[0]"),
        ("x ^ 2", "** for a power", "x ^ 2"),
        ("x * (x > 0)", "where(x > 0, x, 0)", "x > 0"),
        ("x if x > 0 else 0", "Write where", "x if x > 0 else 0"),
        ("where(x, 1, 2)", "one comparison", "x"),
        ("where(0 < x < 1, x, 2)", "one comparison", "0 < x < 1"),
        ("where(1 < 2, x, 2)", "two constants", "1 < 2"),
        ("1 + relu(x, 2)", "write relu(a)", "relu(x, 2)"),
        ("minimum(x, other=1)", "write minimum(a, b)", "minimum(x, other=1)"),
        ("clamp(x, None, None)", "clamp(a, min=b)", "clamp(x, None, None)"),
        ("clamp(x, 0, min=1)", "clamp(a, min=b)", "min=1"),
        ("clamp(x, low=1)", "clamp(a, min=b)", "low=1"),
        ("x + True", "kgen list", "True"),
        ("x + 2j", "kgen list", "2j"),
        ("x + (lambda: 1)", "kgen list", "lambda: 1"),
        ("x + 'a'", "kgen list", "'a'"),
        ("x # + 1", "Remove", "#"),
        ("x \N{MINUS SIGN} 1", "ASCII", "?"),
        ("x + * 2", "Cannot read", "*"),
        ("", "Cannot read", ""),
        ("1 + 2", "must use x", "1 + 2"),
        ("x * 1e39", "finite in fp32", "1e39"),
        ("x * 1e-60", "finite in fp32", "1e-60"),
        ("x + 9 ** 9 ** 9", "finite in fp32", "9 ** 9 ** 9"),
        ("x + log(0)", "finite in fp32", "log(0)"),
        ("x + (-1) ** 0.5", "finite in fp32", "(-1) ** 0.5"),
        ("1 + x / (1 - 1)", "divides by zero", "x / (1 - 1)"),
    ],
)
def test_a_refusal_points_at_the_place_and_names_the_fix(text, advice, place):
    message, marked = refusal(text)
    assert advice in message
    assert marked == place


@pytest.mark.parametrize("name", BAD_NAMES.split())
def test_a_name_that_would_break_the_module_is_refused(name):
    assert refusal("x", f"{name}:row")[1] == name.replace("é", "?")
    assert "does not use" not in refusal("x", f"{name}:row")[0]


def test_declarations():
    assert refusal("x + y", "y:diagonal")[1] == "diagonal"
    assert "NAME:FORM" in refusal("x + y", "y")[0]
    assert "twice" in refusal("x + y", "y:row", "y:full")[0]
    assert "does not use `z`" in refusal("x + y", "y:row", "z:full")[0]
    epilogue = derive_epilogue("x + a + b + c + d", ("d:Mx1", "c:SCALAR", "b:1xn", "a:MxN"))
    assert epilogue.tensors == (Input("d", "row"), Input("b", "column"), Input("a", "full"))
    assert epilogue.scalars == (Input("c", "scalar"),)


def balanced_sum(terms):
    return "x" if terms == 1 else f"({balanced_sum(terms // 2)}+{balanced_sum(terms - terms // 2)})"


def sum_of_inputs(count):
    names = [f"a{n}" for n in range(count)]
    return "+".join(["x", *names]), *(f"{name}:row" for name in names)


@pytest.mark.parametrize(
    ("limit", "make"),
    [
        (MAX_CHARACTERS, lambda n: ("x + 1." + "0" * (n - 6),)),
        (MAX_OPERATIONS, lambda n: (balanced_sum(n + 1),)),
        (MAX_DEPTH, lambda n: ("silu(" * n + "x" + ")" * n,)),
        (MAX_INPUTS, sum_of_inputs),
    ],
)
def test_limits_are_as_stated(limit, make):
    text, *inputs = make(limit)
    derive_epilogue(text, tuple(inputs))
    assert str(limit) in refusal(*make(limit + 1))[0]
    assert str(limit) in LANGUAGE


ABSURD = {
    "brackets": "(" * 240 + "x" + ")" * 240,
    "signs": "-" * 499 + "x",
    "sums": "x+" * 10**6,
    "methods": "x" + ".neg()" * 83,
    "attributes": "x" + ".a" * 248 + "()",
    "calls that repeat their argument": "x" + ".relu6()" * 60,
}


@pytest.mark.parametrize("text", ABSURD.values(), ids=ABSURD)
def test_an_absurd_expression_gets_a_short_message(text):
    assert len("".join(refusal(text))) < 300


def test_the_text_is_normalised_once_and_for_all():
    text = derive_epilogue("  (2.50*x)\n+clamp( x,max = 0x10 )**-1", ()).text
    assert text.startswith("2.5 * x + clamp(x, max=16) ** ")
    assert derive_epilogue(text, ()).text == text


def test_any_text_is_derived_or_refused():
    rng, derived = random.Random(0), 0
    words = TOKENS.split()
    for _ in range(20000):
        try:
            derive_epilogue(" ".join(rng.choices(words, k=rng.randint(1, 7))), ())
            derived += 1
        except UsageError:
            pass
    assert derived > 100


def test_the_help_names_every_function():
    assert all(name in LANGUAGE for name in SIGNATURES)


def test_no_heavy_library_is_imported():
    code = "import sys, kgen.epilogue; assert not {'torch', 'triton', 'sympy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
