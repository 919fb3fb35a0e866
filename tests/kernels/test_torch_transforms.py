"""Second derivatives, forward mode and torch.func: right values or an error, never wrong ones."""

import pytest
import torch
from catalogue import CAPPED, FULL, LINEAR_GELU, MUL_RELU, ROW, SWIGLU
from subject import Subject
from support import assert_within_bound
from torch.autograd import forward_ad

pytestmark = pytest.mark.filterwarnings("ignore:.*batching rule", "ignore:.*torch.jit.script")


def loss(function):
    return lambda x: function(x).square().sum()


def grad(function, x):
    return torch.func.grad(loss(function))(x)


def vmap(function, x):
    return torch.func.vmap(function)(torch.stack([x, -x]))


def vmap_of_grad(function, x):
    return vmap(torch.func.grad(loss(function)), x)


def grad_of_grad(function, x):
    return grad(torch.func.grad(loss(function)), x)


def jvp(function, x):
    return torch.func.jvp(function, (x,), (x.flip(0),))[1]


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.flip(0)))).tangent


def create_graph(function, x):
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(loss(function)(x), x, create_graph=True)
    # Adding x keeps this differentiable even if the graph was silently cut.
    return torch.autograd.grad((first + x).square().sum(), x)[0]


@pytest.mark.parametrize(
    "transform", [grad, vmap, vmap_of_grad, grad_of_grad, jvp, dual, create_graph]
)
@pytest.mark.parametrize("command", [ROW, FULL, LINEAR_GELU, MUL_RELU])
def test_right_or_an_error(command, transform):
    subject = Subject(command)
    inputs, name = subject.inputs(), subject.op.operands[0]

    def through(function, dtype=subject.dtype):
        given = {key: tensor.to(dtype) for key, tensor in inputs.items()}
        return transform(lambda x: function(**given | {name: x}), given[name])

    torchs, exact = through(subject.by_torch), through(subject.by_torch, torch.float64)
    try:
        actual = through(subject)
    except RuntimeError as error:
        assert "derivative" in str(error) or "--no-backward" in str(error)
    else:
        assert_within_bound(actual, torchs, exact)


def hessian(function, x):
    return torch.func.hessian(loss(function))(x)


@pytest.mark.parametrize(
    "transform, lacking",
    [
        (create_graph, "second"),
        (grad_of_grad, "second"),
        (hessian, "forward-mode"),
        (dual, "forward-mode"),
    ],
)
@pytest.mark.parametrize("command", [LINEAR_GELU, CAPPED, SWIGLU, MUL_RELU])
def test_a_lacking_derivative_names_the_function_and_the_cure(command, transform, lacking):
    subject = Subject(command)
    inputs, name = subject.inputs(2, 4, 4), subject.op.operands[0]
    with pytest.raises(NotImplementedError) as refusal:
        transform(lambda x: subject(**inputs | {name: x}), inputs[name])
    message = str(refusal.value)
    assert message.startswith(f"{subject.spec.function} has no {lacking} derivative. ")
    assert "torch's own ops" in message and "report.undo()" in message


@pytest.mark.parametrize("command", [ROW, LINEAR_GELU, CAPPED, SWIGLU, MUL_RELU])
def test_backward_through_vmap(command):
    subject = Subject(command)
    name = subject.op.operands[0]

    def mapped(**inputs):
        return vmap(lambda x: subject(**inputs | {name: x}), inputs[name])[0]

    inputs = subject.inputs()
    inputs[name].requires_grad_()
    subject.check_training(mapped, **inputs)
