"""FlopCounterMode counts what it counts for torch."""

import pytest
import torch
from catalogue import BADDBMM, BMM, CAPPED, EVERY, LINEAR_GELU, MM, MUL_RELU, ROW, SWIGLU
from paths import launches
from subject import K, M, N, Subject, gradients
from support import DEVICE, randn, run_script
from torch.utils.flop_counter import FlopCounterMode


def flops(function, inputs):
    """Those of the forward pass, and those of both passes."""
    with FlopCounterMode(display=False) as counter:
        result = function(**inputs)
        forward = counter.get_total_flops()
        if result.requires_grad:
            gradients(result, torch.ones_like(result), inputs)
    return forward, counter.get_total_flops()


def assert_counts_as_torch(subject, inputs):
    with launches(subject.module, run=False):
        assert flops(subject, inputs) == flops(subject.by_torch, inputs)


@pytest.mark.parametrize("command", EVERY)
def test_without_gradients(command):
    subject = Subject(command)
    assert_counts_as_torch(subject, subject.inputs())


@pytest.mark.parametrize("command", [MM, ROW, BMM, BADDBMM, LINEAR_GELU, CAPPED, SWIGLU, MUL_RELU])
def test_only_the_gradients_that_are_needed(command):
    subject = Subject(command)
    inputs = subject.inputs()
    tensors = {name: value for name, value in inputs.items() if torch.is_tensor(value)}
    for training in [list(tensors), *([name] for name in tensors)]:
        for name, tensor in tensors.items():
            tensor.requires_grad_(name in training)
        assert_counts_as_torch(subject, inputs)


@pytest.mark.parametrize("device", [DEVICE, "meta"])
def test_layer_with_leading_dimensions(device):
    module = Subject(LINEAR_GELU).module
    layer = module.LinearGeluTanh(K, N, device=device, dtype=torch.bfloat16)
    model, input = torch.nn.Sequential(layer), randn(5, 8, K).to(device).requires_grad_()
    with launches(module, run=False), FlopCounterMode(display=False) as counter:
        model(input).sum().backward()
    assert sum(counter.get_flop_counts()["Sequential.0"].values()) == 3 * 2 * 40 * N * K


def test_out_and_the_backward_function():
    subject = Subject(ROW)
    inputs = subject.inputs()
    with FlopCounterMode(display=False) as counter:
        out = subject(**inputs, out=randn(M, N))
        subject.module.addmm_backward(out, **inputs)
    assert counter.get_total_flops() == 3 * 2 * M * N * K
    subject.check_result(out, **inputs)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["module", "counter"])
def test_first_call_of_a_process(first):
    # A counter copies the formulas when it is made, which is before the call.
    assert int(run_script("script_flops.py", first)) == 2 * M * N * K
