"""A user's expression, from the command to the gradients."""

import pytest
import torch
from catalogue import CAPPED, MUL_RELU, ROW
from layouts import relaid
from random_expressions import random_expression
from subject import M, N, Subject
from support import ON_GPU, randn

from kgen.errors import UsageError

EVERY_FORM = "r:row", "c:column", "f:full", "s:scalar"
MIXED = "silu(x * r + c) * f - s * x"


def fused(op, expression, inputs=()):
    flags = "".join(f" --input {item}" for item in inputs)
    return Subject(f'{op} --name fused --epilogue "{expression}"{flags}')


@pytest.mark.parametrize("op", ["addmm --bias row", "bmm --dtype fp16", "pointwise"])
def test_every_input_form(op):
    subject = fused(op, MIXED, EVERY_FORM)
    scales = {"alpha": -1.5, "beta": 0.75} if subject.op.scaled else {}
    subject.check_training(**subject.inputs(requires_grad=True), **scales)


def test_strided_inputs():
    subject = fused("pointwise", MIXED, EVERY_FORM)
    inputs = subject.inputs(131, 263, requires_grad=True)
    strided = {name: relaid(inputs[name], transposed=True, step=2) for name in "xrcf"}
    subject.check_training(**inputs | strided)


@pytest.mark.parametrize("name", ["r", "c", "f"])
def test_fp32_input_widens_the_result(name):
    subject = fused("pointwise", MIXED, EVERY_FORM)
    inputs = subject.inputs()
    wide = randn(*inputs[name].shape, dtype=torch.float32)
    assert subject.check(**inputs | {name: wide}).dtype == torch.float32


def test_fp32_residual_is_never_narrowed():
    subject = Subject(CAPPED)
    inputs = subject.inputs(requires_grad=True)
    inputs["skip"] = randn(M, N, dtype=torch.float32, requires_grad=True)
    subject.check_training(**inputs)

    result = subject(**inputs | {"input": torch.zeros_like(inputs["input"]), "bias": None})
    upstream = torch.randn_like(result)
    assert torch.equal(result, inputs["skip"])
    assert torch.equal(torch.autograd.grad(result, inputs["skip"], upstream)[0], upstream)


def test_out_dtype_that_an_fp32_input_would_override_is_refused():
    subject = Subject(CAPPED)
    inputs = subject.inputs() | {"skip": randn(M, N, dtype=torch.float32)}
    with pytest.raises(RuntimeError, match="float32 input rules out out_dtype"):
        subject(**inputs, out_dtype=torch.bfloat16)


@pytest.mark.parametrize("op", ["linear", "pointwise --dtype fp32"])
def test_an_expression_too_long_to_inline(op):
    text = f"{'tanh(silu(' * 5}x * s + r{'))' * 5} + exp(-abs(c)) ** s * gelu(f)"
    inputs = "--input s:scalar --input r:row --input c:column --input f:full"
    subject = Subject(f"{op} --name long_one --epilogue '{text}' {inputs}")
    assert subject.spec.epilogue.value.is_long and subject.spec.epilogue.gradients.is_long
    subject.check_training(**subject.inputs(requires_grad=True))


def test_x_is_not_written_for_a_gradient_that_does_not_read_it(monkeypatch):
    subject = Subject(CAPPED)
    forward, outputs = subject.module._forward.apply, []

    def record(*args):
        outputs.append(forward(*args))
        return outputs[-1]

    monkeypatch.setattr(subject.module._forward, "apply", record)
    inputs = subject.inputs()
    inputs["skip"].requires_grad_()
    subject.check_training(**inputs)
    assert [pre for _, pre in outputs] == [None]


@pytest.mark.parametrize("command, name", [(CAPPED, "cap"), (ROW, "alpha"), (ROW, "beta")])
def test_number_that_needs_a_gradient_is_refused(command, name):
    subject = Subject(command)
    inputs, number = subject.inputs(), torch.nn.Parameter(torch.tensor(1.5))
    with pytest.raises(TypeError, match=f"{name} .*requires a gradient"):
        subject(**inputs | {name: number})
    subject.check_result(subject(**inputs | {name: number.detach()}), **inputs | {name: 1.5})


@pytest.mark.parametrize("cap", [1, 30, -0.25])
def test_scalar_is_any_python_number(cap):
    subject = Subject(CAPPED)
    subject.check_training(**subject.inputs(requires_grad=True) | {"cap": cap})


@pytest.mark.parametrize(
    "expression, inputs", [("relu(x) ** 2", ()), ("x + skip", ("skip:full",))], ids=str
)
def test_squared_relu_and_residual(expression, inputs):
    subject = fused("linear", expression, inputs)
    subject.check_training(**subject.inputs(requires_grad=True))


def test_lanes_past_the_edge_stay_out_of_the_sums():
    subject = fused("pointwise --dtype fp32", "log(x) * r / c", ("r:row", "c:column"))
    inputs = {name: (t.abs() + 0.5).requires_grad_() for name, t in subject.inputs(13, 27).items()}
    subject.check_training(**inputs)


def test_mul_relu_is_a_case_of_pointwise():
    gate, mul_relu = fused("pointwise", "relu(x * y)", ("y:row",)), Subject(MUL_RELU)
    x, y = mul_relu.inputs().values()
    assert torch.equal(gate.check(x=x, y=y[:, None]), mul_relu(x, y))


@pytest.mark.parametrize(
    "op, names",
    [
        ("linear", "a b m n k acc rows tile"),
        ("baddbmm", "bias ctx needs mask columns batch z BM"),
        ("pointwise", "out a m metadata dx saved inputs to_save"),
    ],
)
def test_input_names_capture_nothing(op, names):
    forms = ["row", "column", "full", "scalar"] * 2
    inputs = [f"{name}:{form}" for name, form in zip(names.split(), forms, strict=True)]
    subject = fused(
        op, "tanh(x * {} + {}) * {} + {} * x + {} * {} - {} * {}".format(*names.split()), inputs
    )
    subject.check_training(**subject.inputs(requires_grad=True))


def test_name_that_the_kernels_need_is_refused():
    with pytest.raises(UsageError, match="another name"):
        fused("linear", "x * grad", ["grad:full"])


@pytest.mark.parametrize("seed", range(4 if ON_GPU else 6))
def test_random_expressions(seed):
    subject = fused(f"{['pointwise', 'linear'][seed % 2]} --dtype fp32", *random_expression(seed))
    subject.check_training(**subject.inputs(requires_grad=True))
