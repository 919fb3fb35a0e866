"""torch's profiler sees every call by name, and Triton's launch hooks see every launch."""

import pytest
import torch
import triton
from catalogue import EVERY, LINEAR_GELU, MM, MUL_RELU, ROW, TRAINABLE
from paths import launches
from subject import M, N, Subject, gradients
from support import randn


def event_names(subject, call):
    activities = [torch.profiler.ProfilerActivity.CPU]
    # The interpreter would add thousands of events.
    with launches(subject.module, run=False), torch.profiler.profile(activities=activities) as seen:
        call()
    return [event.name for event in seen.events()]


def assert_named(subject, call):
    for _ in range(2):  # The second call finds its plan made.
        names = event_names(subject, call)
        own = [name for name in names if name.startswith("kgen::")]
        assert any(subject.spec.function in name for name in own), names
        assert not [name for name in names if "Eager" in name]


@pytest.mark.parametrize("command", EVERY)
def test_call_without_gradients(command):
    subject = Subject(command)
    inputs = subject.inputs()
    assert_named(subject, lambda: subject(**inputs))


@pytest.mark.parametrize("command", TRAINABLE)
def test_forward_and_backward(command):
    subject = Subject(command)
    inputs = subject.inputs(requires_grad=True)
    assert_named(subject, lambda: subject(**inputs))
    with launches(subject.module, run=False):
        result = subject(**inputs)
    upstream = torch.ones_like(result)
    assert_named(subject, lambda: gradients(result, upstream, inputs, retain_graph=True))


def test_out_and_the_backward_function():
    subject = Subject(ROW)
    inputs, out = subject.inputs(), randn(M, N)
    assert_named(subject, lambda: subject(**inputs, out=out))
    assert_named(subject, lambda: subject.module.addmm_backward(out, **inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("command", [MM, LINEAR_GELU, MUL_RELU])
def test_launch_hooks_see_every_launch(command):
    subject, runtime = Subject(command), triton.knobs.runtime
    inputs = subject.inputs(requires_grad=True)
    subject.check_training(**inputs)  # Proton may start after the kernels have run.
    entered, left = [], []
    hooks = (runtime.launch_enter_hook, entered.append), (runtime.launch_exit_hook, left.append)
    for chain, hook in hooks:
        chain.add(hook)
    try:
        with launches(subject.module) as launched:
            for _ in range(3):
                subject.check_training(**inputs)
    finally:
        for chain, hook in hooks:
            chain.remove(hook)
    subject.check_training(**inputs)  # The hooks are gone, and see no more.
    assert len(entered) == len(left) == len(launched) >= 6
    assert all(metadata.get()["name"] for metadata in entered)  # Proton reads it.
