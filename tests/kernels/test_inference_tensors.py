"""Tensors made under inference mode train, or are refused, exactly where torch's are."""

from contextlib import nullcontext

import pytest
import torch
from catalogue import BADDBMM, CAPPED, GATE, LINEAR, LINEAR_GELU, MM, MUL_RELU, ROW, SWIGLU
from subject import K, M, N, Subject
from support import DEVICE, randn, slow


@pytest.mark.parametrize(
    "command", [LINEAR_GELU, *slow(MM, ROW, BADDBMM, LINEAR, CAPPED, SWIGLU, MUL_RELU, GATE)]
)
def test_enable_grad_inside_inference_mode_records_nothing(command):
    subject = Subject(command)
    inputs, name = subject.inputs(requires_grad=True), subject.op.operands[0]
    with torch.inference_mode():
        made_inside = inputs[name].clone()
        with torch.enable_grad():
            result = subject(**inputs | {name: made_inside})
    assert (result.requires_grad, result.is_inference()) == (False, True)
    subject.check_result(result.clone(), **inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["plain", "autocast"])
@pytest.mark.parametrize("inside", [True, False], ids=["inside", "afterwards"])
@pytest.mark.parametrize("training", ["weight", "bias"])
@pytest.mark.parametrize("leading", [(5, 8), pytest.param((M,), marks=pytest.mark.slow)], ids=str)
def test_layer_does_what_torchs_does(leading, training, inside, dtype):
    torchs = torch.nn.Linear(K, N, device=DEVICE, dtype=dtype)
    for name, parameter in torchs.named_parameters():
        parameter.detach().sign_()  # Whole numbers, so that the results are equal.
        parameter.requires_grad_(name == training)
    with torch.inference_mode():
        input = randn(*leading, K, dtype=dtype).sign()

    def outcome(layer):
        region = torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.float32)
        try:
            with torch.inference_mode() if inside else nullcontext(), torch.enable_grad(), region:
                result = layer(input)
        except RuntimeError as error:
            return str(error).partition(".")[0]
        return result.requires_grad, result.is_inference(), result.tolist()

    assert outcome(Subject(LINEAR).module.Linear.from_linear(torchs)) == outcome(torchs)


def test_out_with_enable_grad_inside_inference_mode():
    subject = Subject(ROW)
    inputs = subject.inputs(requires_grad=True)
    with torch.inference_mode(), torch.enable_grad():
        out = subject(**inputs, out=randn(M, N))
    subject.check_result(out.clone(), **inputs)
