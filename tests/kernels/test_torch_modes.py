"""Autocast, meta tensors, inference mode and checkpointing."""

import pytest
import torch
from catalogue import BADDBMM, BMM, CAPPED, EVERY, FP32, FULL, LINEAR, LINEAR_GELU, ROW, SWIGLU
from paths import launches
from subject import Subject, gradients
from support import DEVICE, randn
from torch.utils.checkpoint import checkpoint


def cast(inputs, dtype, names):
    return inputs | {name: inputs[name].detach().to(dtype).requires_grad_() for name in names}


@pytest.mark.parametrize(
    "command, dtype",
    [(command, torch.bfloat16) for command in (ROW, LINEAR_GELU, SWIGLU, CAPPED)]
    + [(BMM, torch.float16), (BADDBMM, torch.float16)],
    ids=str,
)
def test_autocast_with_fp32_parameters(command, dtype):
    subject = Subject(command)
    inputs = subject.inputs(dtype=torch.float32, requires_grad=True)
    names = [name for name in inputs if name not in subject.forms]  # A residual stays wide.
    narrow = cast(inputs, dtype, names)
    with torch.autocast(DEVICE, dtype):
        result = subject(**inputs)
    subject.check_result(result, **narrow)
    upstream = randn(*result.shape).to(result.dtype)
    found = gradients(result, upstream, inputs)
    assert {gradient.dtype for gradient in found.values()} == {torch.float32}
    subject.check_gradients(cast(found, dtype, names), upstream, **narrow)


def test_autocast_casts_the_other_half_dtype_too():
    subject = Subject(LINEAR)
    inputs = subject.inputs(dtype=torch.float16)
    with torch.autocast(DEVICE, torch.bfloat16):
        result = subject(**inputs)
    subject.check_result(result, **cast(inputs, torch.bfloat16, inputs))


def test_autocast_sees_a_weight_that_was_updated():
    subject = Subject(LINEAR)
    inputs = subject.inputs(dtype=torch.float32, requires_grad=True)
    for _ in range(2):
        with torch.autocast(DEVICE, torch.bfloat16):
            result = subject(**inputs)
        subject.check_result(result, **cast(inputs, torch.bfloat16, inputs))
        inputs["weight"].data.neg_()


def test_backward_under_autocast_keeps_the_forwards_dtype():
    subject = Subject(FP32)
    inputs = subject.inputs(requires_grad=True)
    result = subject(**inputs)
    upstream = torch.randn_like(result)
    with torch.autocast(DEVICE, torch.bfloat16):
        found = gradients(result, upstream, inputs)
    subject.check_gradients(found, upstream, **inputs)


@pytest.mark.parametrize(
    "command, dtype, flag", [(ROW, torch.float16, "fp16"), (FP32, torch.bfloat16, "bf16")], ids=str
)
def test_autocast_to_a_missing_dtype_names_the_flag(command, dtype, flag):
    subject = Subject(command)
    inputs = subject.inputs(dtype=torch.float32)
    with torch.autocast(DEVICE, dtype), pytest.raises(RuntimeError, match=f"--dtype ({flag}|any)"):
        subject(**inputs)


@pytest.mark.parametrize("command", EVERY)
def test_meta_tensors(command):
    subject = Subject(command)
    inputs = {
        name: value.to("meta").requires_grad_(command != FULL) if torch.is_tensor(value) else value
        for name, value in subject.inputs().items()
    }
    with launches(subject.module) as launched:
        result, torchs = subject(**inputs), subject.by_torch(**inputs)
        assert (result.shape, result.dtype, result.is_meta) == (torchs.shape, torchs.dtype, True)
        if command != FULL:
            for name, gradient in gradients(result, torchs.detach(), inputs).items():
                assert (gradient.shape, gradient.is_meta) == (inputs[name].shape, True)
    assert not launched


@pytest.mark.parametrize("command", [ROW, FULL, LINEAR_GELU, SWIGLU])
def test_inference_mode(command):
    subject = Subject(command)
    inputs = subject.inputs(requires_grad=True)
    with torch.inference_mode():
        result = subject(**inputs)
    assert not result.requires_grad
    subject.check_result(result.clone(), **inputs)


def test_out_under_inference_mode():
    subject = Subject(ROW)
    inputs = subject.inputs()
    with torch.inference_mode():
        out = subject(**inputs, out=torch.empty_like(subject.by_torch(**inputs)))
    subject.check_result(out.clone(), **inputs)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("command", [LINEAR_GELU, SWIGLU])
def test_checkpointing(command, reentrant):
    subject = Subject(command)
    inputs = subject.inputs(requires_grad=True)
    result = checkpoint(subject.function, *inputs.values(), use_reentrant=reentrant)
    upstream = randn(*result.shape)
    result.backward(upstream)
    subject.check_gradients({name: t.grad for name, t in inputs.items()}, upstream, **inputs)
