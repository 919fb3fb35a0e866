"""A tensor whose memory does not hold its values never reaches a kernel."""

import pytest
import torch
from catalogue import BADDBMM, CAPPED, GATE, LINEAR, LINEAR_GELU, MM, MUL_RELU, ROW, SWIGLU
from subject import Subject, gradients
from support import assert_within_bound, randn, run_script, slow

pytestmark = pytest.mark.filterwarnings("ignore:.*batching rule")


@pytest.mark.parametrize(
    "checks",
    [
        "gradient_penalty",
        *slow("arguments upstream_gradients backward_functions out", "freed_storage"),
    ],
)
def test_null_pointers(checks):
    # In a process of its own, since a null pointer ends the process or spoils its CUDA context.
    assert run_script("script_null_pointers.py", *checks.split()).split() == checks.split()


def negative_view_of(tensor):
    return torch._neg_view(-tensor.detach()).requires_grad_(tensor.requires_grad)


@pytest.mark.parametrize("command", [MUL_RELU, *slow(BADDBMM, CAPPED, SWIGLU)])
def test_negative_views(command):
    subject = Subject(command)
    inputs = subject.inputs(requires_grad=True)
    name = subject.op.operands[0]
    views = {key: negative_view_of(t) for key, t in inputs.items() if torch.is_tensor(t)}
    # Two operands that both lost their sign would give the right product.
    for given in inputs | {name: views[name]}, inputs | views | {name: inputs[name]}:
        result = subject(**given)
        subject.check_result(result, **inputs)
        upstream = randn(*result.shape).to(result.dtype)
        found = gradients(result, negative_view_of(upstream), given)
        subject.check_gradients(found, upstream, **inputs)


def test_negative_view_as_out():
    subject = Subject(ROW)
    inputs = subject.inputs()
    out = negative_view_of(torch.zeros_like(subject.by_torch(**inputs)))
    subject(**inputs, out=out)
    subject.check_result(out.resolve_neg(), **inputs)


@pytest.mark.parametrize("command", [ROW, *slow(MM, BADDBMM, LINEAR_GELU, SWIGLU, MUL_RELU, GATE)])
def test_batched_upstream_gradients(command):
    subject = Subject(command)
    inputs = subject.inputs(requires_grad=True)
    result = subject(**inputs)
    upstreams = randn(2, *result.shape).to(result.dtype)
    found = gradients(result, upstreams, inputs, is_grads_batched=True)
    for i, upstream in enumerate(upstreams):
        subject.check_gradients({name: t[i] for name, t in found.items()}, upstream, **inputs)


def vectorized_jacobian(function, x):
    return torch.autograd.functional.jacobian(function, x, vectorize=True)


def vectorized_hessian(function, x):
    return torch.autograd.functional.hessian(
        lambda x: function(x).square().sum(), x, vectorize=True
    )


def jacrev(function, x):
    return torch.func.jacrev(function)(x)


@pytest.mark.parametrize(
    "command, transform",
    [
        (LINEAR, vectorized_jacobian),
        *slow((LINEAR_GELU, vectorized_jacobian), (MM, vectorized_hessian), (LINEAR_GELU, jacrev)),
    ],
)
def test_jacobians(command, transform):
    subject = Subject(command)
    inputs, name = subject.inputs(2, 2, 2), subject.op.operands[0]

    def through(function, dtype=subject.dtype):
        given = {key: tensor.to(dtype) for key, tensor in inputs.items()}
        return transform(lambda x: function(**given | {name: x}), given[name])

    torchs, exact = through(subject.by_torch), through(subject.by_torch, torch.float64)
    assert_within_bound(through(subject), torchs, exact)


@pytest.mark.parametrize(
    "command", [LINEAR, MUL_RELU, *slow(MM, ROW, BADDBMM, CAPPED, SWIGLU, GATE)]
)
def test_functionalize(command):
    subject = Subject(command)
    inputs, name = subject.inputs(), subject.op.operands[0]

    def function(x):
        x = x.clone()
        x[0].neg_()  # Functionalization holds this write back until x is next read.
        return subject(**inputs | {name: x})

    result = torch.func.functionalize(function)(inputs[name])
    inputs[name][0].neg_()
    subject.check_result(result, **inputs)


def test_functionalize_with_out():
    subject = Subject(ROW)
    inputs = subject.inputs()

    def function(out):
        subject(**inputs, out=out)
        return out.clone()

    out = torch.zeros_like(subject.by_torch(**inputs))
    subject.check_result(torch.func.functionalize(function)(out), **inputs)
    subject.check_result(out, **inputs)


@pytest.mark.parametrize("command", [MM, LINEAR_GELU, MUL_RELU])
def test_wrapper_that_outlived_its_transform(command):
    subject = Subject(command)
    inputs, name, kept = subject.inputs(), subject.op.operands[0], []
    torch.func.grad(lambda x: kept.append(x.clone()) or x.sum())(inputs[name])
    with torch.no_grad():
        subject.check_result(subject(**inputs | {name: kept[0]}), **inputs)
