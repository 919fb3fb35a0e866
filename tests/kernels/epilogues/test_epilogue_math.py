"""The rendered epilogue functions, alone in a tiny kernel, against torch's autograd."""

import math
import runpy
from pathlib import Path

import jinja2
import pytest
import torch
from epilogue_source import source_of
from random_expressions import evaluate, random_expression
from support import DEVICE

from kgen.epilogue import Epilogue, derive_epilogue

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter.

SIZE = 64
EPS = torch.finfo(torch.float32).eps
HALF_ROUNDING = 2.0**-11
MAGNITUDES = [1e-20, 1e-4, 0.25, 0.5, 0.59, 0.61, 1, 1.5, 2, 3, 5, 9, 20, 80, 200, 1e20, math.inf]
EDGES = [0.0, math.nan, *MAGNITUDES, *(-size for size in MAGNITUDES)]
KERNEL = jinja2.Template("""
{% set names = ["x"] + e.inputs | map(attribute="name") | list %}
{% set offsets = {"row": "_rows", "column": "_columns", "full": "_all", "scalar": "0"} %}
@triton.jit
def kernel(_out, grad, {{ names | join(", ") }}, FAST: tl.constexpr):
    _rows, _columns = tl.arange(0, {{ size }})[:, None], tl.arange(0, {{ size }})[None, :]
    _all = _rows * {{ size }} + _columns
    grad, x = tl.load(grad + _all), tl.load(x + _all)
{% for input in e.inputs %}
    {{ input.name }} = tl.load({{ input.name }} + {{ offsets[input.form] }})
{% endfor %}
    result = _epilogue({{ names | join(", ") }}{{ ", FAST" * e.approximates }})
    _outputs = (result,) + {{ "" if e.tensors else "(" }}_epilogue_gradients(
        grad, {% for name in e.gradient_arguments %}{{ name }}, {% endfor %}
        {{ "FAST" * e.gradients_approximate }}
    ){{ "" if e.tensors else ",)" }}
{% for index in range(2 + e.tensors | length) %}
    tl.static_assert(_outputs[{{ index }}].numel == {{ size * size }})
    tl.static_assert(_outputs[{{ index }}].dtype == tl.float32)
    tl.store(_out + {{ index * size * size }} + _all, _outputs[{{ index }}])
{% endfor %}
""")
# The interpreter has no inline assembly. This has about the error of the instruction.
HARDWARE_TANH = """
@triton.jit
def _fast_tanh(x):
    tanh = (1.0 - 2.0 / (1.0 + tl.exp(2.0 * x.to(tl.float64)))).to(tl.float32)
    return tl.where(tl.abs(x) < 1e-5, x, tl.where(tl.abs(x) < 6.0, tanh * 0.99999, tanh))
"""


def source(epilogue: Epilogue) -> str:
    return (
        "import triton.language as tl\n"
        + source_of(epilogue)
        + KERNEL.render(e=epilogue, size=SIZE)
    )


class Case:
    """An expression with its values. Results are stacked: the value, then each gradient."""

    def __init__(self, text: str, inputs: tuple[str, ...], folder: Path) -> None:
        self.epilogue = derive_epilogue(text, inputs)
        self.text = text
        path = folder / "epilogue.py"
        path.write_text(source(self.epilogue) + (HARDWARE_TANH if DEVICE == "cpu" else ""))
        self.kernel = runpy.run_path(str(path))["kernel"]
        generator = torch.Generator().manual_seed(0)
        shapes = {"row": (SIZE, 1), "column": (1, SIZE), "full": (SIZE, SIZE), "scalar": ()}
        forms = {"x": "full"} | {i.name: i.form for i in self.epilogue.inputs}
        self.values = {n: torch.randn(shapes[f], generator=generator) for n, f in forms.items()}
        self.grad = torch.rand(SIZE, SIZE, generator=generator) + 0.5
        approximates = self.epilogue.approximates or self.epilogue.gradients_approximate
        self.modes = (False, True) if approximates and not torch.version.hip else (False,)

    def ours(self, fast: bool) -> torch.Tensor:
        out = torch.empty(2 + len(self.epilogue.tensors), SIZE, SIZE, device=DEVICE)
        arguments = [value.to(DEVICE).contiguous() for value in (self.grad, *self.values.values())]
        self.kernel[(1,)](out, *arguments, FAST=fast, enable_fp_fusion=True)
        return out.cpu().double()

    def torchs(self, dtype: torch.dtype) -> torch.Tensor:
        scalars = {i.name: self.values[i.name].to(dtype) for i in self.epilogue.scalars}
        tensors = {
            name: value.expand(SIZE, SIZE).to(dtype, copy=True).requires_grad_()
            for name, value in self.values.items()
            if name not in scalars
        }
        result = evaluate(self.text, **tensors, **scalars)
        if result.requires_grad:
            result.backward(self.grad.to(dtype))
        grads = [torch.zeros_like(t) if t.grad is None else t.grad for t in tensors.values()]
        return torch.stack([result.detach(), *grads]).double()

    def assert_close(self, fast: bool, rtol: float, atol: torch.Tensor | float) -> None:
        ours, expected = self.ours(fast), self.torchs(torch.float64).float().double()
        close = (ours - expected).abs() <= atol + rtol * expected.abs()
        same = (ours == expected) | (ours.isnan() & expected.isnan())
        wrong = ~torch.where(expected.isfinite(), close, same)
        report = [
            f"output {k}: {ours[k, i, j]} is not {expected[k, i, j]} at "
            f"{ {n: v.expand(SIZE, SIZE)[i, j].item() for n, v in self.values.items()} }"
            for k, i, j in wrong.nonzero()[:: max(1, int(wrong.sum()) // 6)].tolist()
        ]
        assert not report, "\n".join([f"{self.text}, FAST={fast}", *report])


def padded(values: list[float]) -> torch.Tensor:
    return torch.tensor((values * SIZE)[:SIZE])


def absolute(value: float, gradient: float) -> torch.Tensor:
    return torch.tensor([value, gradient]).view(2, 1, 1)


TINY = 1e-37  # GPUs may flush what is below fp32's normal range.


# Where torch's own formula cancels (1 + erf, 1 - tanh ** 2), the error is absolute.
@pytest.mark.parametrize(
    ("text", "atol"),
    [
        ("relu(x)", 0),
        ("abs(x)", 0),
        ("gelu(x)", absolute(4 * EPS, 4 * EPS)),
        ("gelu_tanh(x)", absolute(EPS, 4 * EPS)),
        ("silu(x)", absolute(EPS, 16 * EPS)),
        ("sigmoid(x)", absolute(EPS / 4, 4 * EPS)),
        ("tanh(x)", absolute(0, 8 * EPS)),
        ("exp(x)", TINY),
        ("log(x)", 0),
        ("sqrt(x)", 0),
        ("rsqrt(x)", TINY),
        ("x ** 0", 0),
        ("x ** 3", TINY),
        ("x ** -2", TINY),
        ("x ** 0.5", 0),
        ("x ** 1.5", TINY),
        ("x ** 11", TINY),
        ("2 ** x", TINY),
        ("0 ** x", 0),
        ("clamp(x, -1, 2)", 0),
        ("where(x != x, 0, x / 3)", 0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_argument(text: str, atol: torch.Tensor | float, tmp_path: Path) -> None:
    case = Case(text, (), tmp_path)
    case.values["x"] = torch.linspace(-12, 12, SIZE * SIZE).view(SIZE, SIZE)
    case.values["x"][0] = padded(EDGES)
    case.assert_close(False, 8 * EPS, atol)
    if True in case.modes:
        if text.startswith(("gelu", "silu")):  # They add 1 to the hardware's tanh.
            atol = HALF_ROUNDING / 4
        elif text == "tanh(x)":  # As in torch, its gradient is 1 - result ** 2.
            atol = absolute(0, HALF_ROUNDING / 4)
        case.assert_close(True, HALF_ROUNDING, atol)


@pytest.mark.parametrize(
    "text",
    [
        "minimum(x, y)",
        "maximum(y, x)",
        "clamp(x, min=y)",
        "clamp(x, None, y)",
        "x / y",
        "x ** y",
        "relu(x * y)",
        "where(x >= y, x, 2 * y)",
    ],
)
def test_every_pair_of_edges(text: str, tmp_path: Path) -> None:
    case = Case(text, ("y:row",), tmp_path)
    # Without the sizes at which a step overflows in fp32, though float64's answer fits.
    edges = [e for e in EDGES if abs(e) not in (1e-20, 1e20, 80, 200, 1e-4, 0.59, 0.61)]
    case.values = {"x": padded(edges).expand(SIZE, SIZE), "y": padded(edges)[:, None]}
    for fast in case.modes:
        case.assert_close(fast, HALF_ROUNDING if fast else 8 * EPS, TINY)


def test_clamp_with_tied_crossed_and_nan_bounds(tmp_path: Path) -> None:
    case = Case("clamp(x, low, high)", ("low:row", "high:column"), tmp_path)
    edges = [-math.inf, -1.0, 0.0, 1.0, math.inf, math.nan]
    generator = torch.Generator().manual_seed(0)
    case.values = {
        "x": torch.tensor(edges)[torch.randint(len(edges), (SIZE, SIZE), generator=generator)],
        "low": padded(edges)[:, None],
        "high": padded(edges)[None, :],
    }
    case.assert_close(False, 0, 0)


@pytest.mark.parametrize("text", ["log(sigmoid(x))", "x - tanh(x / 4) * 4", "silu(x) * exp(-x)"])
def test_an_approximation_is_not_amplified(text: str, tmp_path: Path) -> None:
    case = Case(text, (), tmp_path)
    case.values["x"] = torch.linspace(-12, -0.5, SIZE * SIZE).view(SIZE, SIZE)
    case.assert_close(case.modes[-1], HALF_ROUNDING, 0)


@pytest.mark.parametrize(
    ("text", "inputs"),
    [
        ("cap * tanh(x / cap) + skip", ("cap:scalar", "skip:full")),
        ("silu(gate) * x", ("gate:full",)),
        ("where(mask > 0, x * x, (s * s) ** s)", ("mask:column", "s:scalar")),
        *(random_expression(seed) for seed in range(12)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_whole_expression(text: str, inputs: tuple[str, ...], tmp_path: Path) -> None:
    case = Case(text, inputs, tmp_path)
    exact = case.torchs(torch.float64)
    assert exact.isfinite().all()
    scale = exact.abs().amax((1, 2), keepdim=True)
    torchs_error = (case.torchs(torch.float32) - exact).abs().amax((1, 2), keepdim=True)
    case.assert_close(False, 0, 2 * torchs_error + 8 * EPS * scale)
    if True in case.modes:
        case.assert_close(True, 0, HALF_ROUNDING * scale)
