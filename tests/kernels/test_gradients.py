"""Gradients through autograd, and through OP_backward."""

import itertools

import pytest
import torch
from catalogue import (
    ACTIVATED,
    BADDBMM,
    BMM,
    CAPPED,
    COLUMN,
    LINEAR,
    LINEAR_GELU,
    MM,
    MUL_RELU,
    ROW,
    SWIGLU,
    TRAINABLE,
)
from paths import launches, products_among
from subject import M, N, Subject, gradients
from support import ON_GPU, randn


@pytest.mark.parametrize("command", TRAINABLE + ACTIVATED)
def test_gradients_are_torchs(command):
    subject = Subject(command)
    scales = {"alpha": -1.5, "beta": 0.75} if subject.op.scaled else {}
    inputs = subject.inputs(requires_grad=True)
    if ON_GPU and command in ACTIVATED:  # Saves compiling a product that has no activation in it.
        inputs[subject.op.operands[0]].requires_grad_(False)
    subject.check_training(**inputs, **scales)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_module_for_any_dtype(dtype):
    subject = Subject(BADDBMM)
    subject.check_training(**subject.inputs(dtype=dtype, requires_grad=True))


@pytest.mark.parametrize("command", [LINEAR_GELU, MUL_RELU])
def test_gradients_of_odd_sizes_over_several_tiles(command):
    subject = Subject(command)
    subject.check_training(**subject.inputs(131, 263, 13, requires_grad=True))


@pytest.mark.parametrize("shape", [(N,), (M, 1), (M, N)], ids=str)
def test_fp32_bias_gets_an_fp32_gradient(shape):
    subject = Subject(LINEAR_GELU)
    inputs = subject.inputs() | {"bias": randn(*shape, dtype=torch.float32, requires_grad=True)}
    subject.check_training(**inputs, out_dtype=torch.float32)


@pytest.mark.parametrize("command", [ROW, BMM, LINEAR_GELU, MUL_RELU])
def test_gradient_of_a_sum_has_strides_of_zero(command):
    subject = Subject(command)
    inputs = subject.inputs(requires_grad=True)
    result = subject(**inputs)
    result.sum().backward()
    found = {name: tensor.grad for name, tensor in inputs.items()}
    subject.check_gradients(found, torch.ones_like(result), **inputs)


@pytest.mark.parametrize(
    "command, names",
    [(ROW, names) for names in itertools.combinations(["input", "mat1", "mat2"], 2)]
    + [(ROW, (name,)) for name in ("input", "mat1", "mat2")]
    + [(LINEAR_GELU, (name,)) for name in ("input", "weight", "bias")]
    + [(MUL_RELU, ("x",)), (MUL_RELU, ("y",)), (CAPPED, ("skip",))],
    ids=str,
)
def test_only_the_needed_gradients_are_computed(command, names):
    subject = Subject(command)
    inputs = subject.inputs()
    for name in names:
        inputs[name].requires_grad_()
    result, upstream = subject(**inputs), randn(M, N)
    with launches(subject.module) as launched:
        found = gradients(result, upstream, inputs)
    subject.check_gradients(found, upstream, **inputs)
    operands = subject.op.operands if subject.op.product else ()
    assert len(products_among(launched)) == len(set(names) & set(operands))


@pytest.mark.parametrize("name", ["input", "gate_weight", "up_weight"])
def test_swiglu_with_one_input_that_trains(name):
    subject = Subject(SWIGLU)
    inputs = subject.inputs()
    inputs[name].requires_grad_()
    subject.check_training(**inputs)


@pytest.mark.parametrize("command", [ROW, LINEAR_GELU, MUL_RELU, SWIGLU, CAPPED])
def test_backward_twice_spoils_nothing(command):
    subject = Subject(command)
    inputs = subject.inputs(requires_grad=True)
    result, upstream = subject(**inputs), randn(M, N)
    given = upstream.clone()
    both = [gradients(result, given, inputs, retain_graph=True) for _ in range(2)]
    for found in both:
        subject.check_gradients(found, upstream, **inputs)
    subject.check_result(result, **inputs)
    assert torch.equal(given, upstream)


@pytest.mark.parametrize("command", [ROW, LINEAR, LINEAR_GELU])
def test_result_may_be_changed_in_place(command):
    subject = Subject(command)
    inputs, upstream = subject.inputs(requires_grad=True), randn(M, N)
    found = gradients(subject(**inputs).mul_(2), upstream, inputs)
    subject.check_gradients(found, 2 * upstream, **inputs)


def test_operand_changed_before_backward_is_an_error():
    subject = Subject(MM)
    inputs = subject.inputs()
    inputs["mat2"].requires_grad_()
    result = subject(**inputs)
    inputs["input"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_mul_relu_has_no_gradient_at_zero_and_keeps_nan():
    subject = Subject(MUL_RELU)
    inputs = subject.inputs()
    inputs["x"][0], inputs["y"][1], inputs["x"][2, 3] = 0, 0, torch.nan
    subject.check_training(**{name: tensor.requires_grad_() for name, tensor in inputs.items()})


@pytest.mark.parametrize("command", [MM, ROW, BMM, BADDBMM, MUL_RELU])
def test_backward_function(command):
    subject = Subject(command)
    backward = getattr(subject.module, f"{subject.op.name}_backward")
    names = sorted(subject.inputs(), key=lambda name: name != subject.op.bias)  # torch's order.
    inputs = subject.inputs(requires_grad=True)
    scales = {"alpha": -1.5, "beta": 0.75} if subject.op.scaled else {}
    upstream = randn(*subject.by_torch(**inputs).shape, dtype=subject.dtype)
    arguments = [inputs[name].detach() for name in names]

    found = backward(upstream, *arguments, **scales)
    subject.check_gradients(dict(zip(names, found, strict=True)), upstream, **inputs, **scales)

    for wanted in names:
        needs = tuple(name == wanted for name in names)
        found = dict(zip(names, backward(upstream, *arguments, **scales, needs=needs), strict=True))
        assert tuple(gradient is not None for gradient in found.values()) == needs
        one = {name: inputs[name].detach().requires_grad_(name == wanted) for name in names}
        subject.check_gradients({wanted: found[wanted]}, upstream, **one, **scales)


@pytest.mark.parametrize("command", [MM, ROW, MUL_RELU])
def test_backward_function_refuses_a_gradient_of_another_shape(command):
    subject = Subject(command)
    backward = getattr(subject.module, f"{subject.op.name}_backward")
    with launches(subject.module) as launched, pytest.raises(RuntimeError, match="grad"):
        backward(randn(M + 1, N), **subject.inputs())
    assert not launched


@pytest.mark.parametrize(
    ("command", "shape"), [(ROW, (24, 1)), (COLUMN, (40,)), (COLUMN, (1,)), (BADDBMM, (24, 40))]
)
def test_a_backward_function_needs_only_the_shape_of_the_bias(command, shape):
    subject = Subject(command)
    batch = (2,) if subject.op.batched else ()
    # Whole numbers sum alike in any order.
    bias, grad = randn(*shape), randn(*batch, 24, 40).round()
    a, b = randn(*batch, 24, 32), randn(*batch, 32, 40)
    backward = getattr(subject.module, f"{subject.op.name}_backward")
    expected = backward(grad, bias, a, b, beta=0.5)
    assert torch.equal(expected[0], (0.5 * grad.float().sum_to_size(shape)).bfloat16())
    for given in (bias.shape, list(shape)):
        torch.testing.assert_close(backward(grad, given, a, b, beta=0.5), expected, rtol=0, atol=0)
    d_bias, *others = backward(grad, None, a, b)
    assert d_bias is None
    torch.testing.assert_close(others, list(expected[1:]), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r"input must broadcast to .*got \(7,\)"):
        backward(grad, (7,), a, b)
