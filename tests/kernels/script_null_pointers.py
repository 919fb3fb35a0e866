"""Runs the named checks on tensors whose pointer is null, and prints each that passed."""

import faulthandler
import sys

import interpreter_patch
import pytest
import torch
from catalogue import BADDBMM, BMM, CAPPED, GATE, LINEAR, LINEAR_GELU, MM, MUL_RELU, ROW, SWIGLU
from layouts import relaid
from paths import launches
from subject import Subject, gradients
from support import ON_GPU, assert_within_bound


def zero_tensor_like(tensor):
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def gradient_penalty():
    """The derivative of abs is sgn, whose own derivative is a ZeroTensor."""
    for subject in map(Subject, (LINEAR, BMM)):
        inputs = subject.inputs()
        first, second = subject.op.operands
        found = []
        for function, dtype in (
            (subject, subject.dtype),
            (subject.by_torch, subject.dtype),
            (subject.by_torch, torch.float64),
        ):
            # Whole numbers, so that rounding cannot flip a sign.
            given = {name: t.sign().to(dtype).requires_grad_() for name, t in inputs.items()}
            loss = function(**given).abs().sum()
            (slope,) = torch.autograd.grad(loss, given[first], create_graph=True)
            slope.square().sum().backward()
            found.append(given[second].grad)
        assert_within_bound(*found)


def arguments():
    for subject in map(Subject, (MM, ROW, BADDBMM, LINEAR, CAPPED, SWIGLU, MUL_RELU, GATE)):
        inputs = subject.inputs()
        for name in filter(lambda name: torch.is_tensor(inputs[name]), inputs):
            result = subject(**inputs | {name: zero_tensor_like(inputs[name])})
            subject.check_result(result, **inputs | {name: torch.zeros_like(inputs[name])})


def upstream_gradients():
    for subject in map(Subject, (ROW, BMM, LINEAR_GELU, SWIGLU, MUL_RELU, GATE)):
        inputs = subject.inputs(requires_grad=True)
        result = subject(**inputs)
        for name, gradient in gradients(result, zero_tensor_like(result), inputs).items():
            assert torch.equal(gradient, torch.zeros_like(inputs[name])), name


def backward_functions():
    for subject in map(Subject, (ROW, MUL_RELU)):
        inputs = subject.inputs()
        backward = getattr(subject.module, f"{subject.op.name}_backward")
        found = backward(zero_tensor_like(subject.by_torch(**inputs)), **inputs)
        assert [bool(gradient.any()) for gradient in found] == [False] * len(inputs)


def out():
    subject = Subject(ROW)
    inputs = subject.inputs()
    out = subject.by_torch(**inputs)
    for name, tensor in inputs.items():
        subject(**inputs | {name: zero_tensor_like(tensor)}, out=out)
        subject.check_result(out, **inputs | {name: torch.zeros_like(tensor)})
    with pytest.raises(RuntimeError, match=r"ZeroTensor|\bout\b"):
        subject(**inputs, out=zero_tensor_like(out))


def freed_storage():
    """FSDP frees a weight's storage between its uses. torch refuses such a tensor, or crashes."""
    cases = (MM, "mat2", 0), (ROW, "input", 32), (LINEAR, "weight", 32), (GATE, "y", 0)
    for command, name, offset in cases:  # A view of a flat parameter has an offset.
        subject = Subject(command)
        inputs = subject.inputs()
        inputs[name] = relaid(inputs[name], offset=offset)
        subject(**inputs)
        inputs[name].untyped_storage().resize_(0)
        with launches(subject.module, run=False) as launched, pytest.raises(RuntimeError):
            subject(**inputs)
        assert not launched


faulthandler.enable()  # A crash then names its check.
torch.set_num_threads(1)
torch.manual_seed(0)
if not ON_GPU:
    interpreter_patch.apply()
for check in sys.argv[1:]:
    globals()[check]()
    print(check)
