"""A float32 bias beside half-precision operands is added unrounded, and changes no dtype."""

import pytest
import torch
from catalogue import BADDBMM, COLUMN, LINEAR, LINEAR_GELU, ROW
from paths import forced
from subject import Subject, gradients
from support import assert_within_bound, randn, slow


def with_wide_bias(subject, **options):
    inputs, name = subject.inputs(**options), subject.op.bias
    return inputs | {name: inputs[name].detach().float().requires_grad_(inputs[name].requires_grad)}


@pytest.mark.parametrize(
    "command, form",
    [(ROW, "row"), (COLUMN, "column"), (BADDBMM, "full"), (LINEAR_GELU, "column")],
)
def test_values_and_gradients(command, form):
    subject = Subject(command)
    inputs, name = with_wide_bias(subject, bias=form, requires_grad=True), subject.op.bias
    rounded = inputs | {name: inputs[name].detach().to(subject.dtype).requires_grad_()}
    result = subject(**inputs)
    subject.check_result(result, **rounded)
    upstream = randn(*result.shape)
    found = gradients(result, upstream, inputs)
    assert found[name].dtype == torch.float32
    subject.check_gradients(found | {name: found[name].to(subject.dtype)}, upstream, **rounded)


@pytest.mark.parametrize("path", ["pointer", "tma", *slow("tma split")])
def test_a_full_bias_on_each_path(path):
    subject = Subject(BADDBMM)
    inputs = with_wide_bias(subject, m=40, n=80, k=80, batch=3, bias="full")
    with forced(subject.module, path):
        result = subject(**inputs)
    subject.check_result(result, **inputs | {"input": inputs["input"].to(subject.dtype)})


@pytest.mark.parametrize("cpu", ["", "--cpu torch"])
@pytest.mark.parametrize("command", [ROW, LINEAR])
def test_the_bias_is_not_rounded(command, cpu):
    subject = Subject(f"{command} {cpu}")
    inputs = {name: torch.zeros_like(x) for name, x in with_wide_bias(subject).items()}
    inputs = {name: x.cpu() for name, x in inputs.items()} if cpu else inputs
    a, b = (inputs[name] for name in subject.op.operands)
    a[:, 0], (b.T if subject.op.weighted else b)[0] = 1, -256
    inputs[subject.op.bias] += 257  # No bfloat16.
    result = subject(**inputs)
    assert result.dtype == torch.bfloat16 and (result == 1).all()


def test_a_quantised_weight_and_an_adapter_take_it():
    subject = Subject("linear --weights int4 --lora")
    weight, scale = subject.module.quantize(randn(24, 128))
    arguments, bias = (randn(5, 128), weight, scale, randn(8, 128), randn(24, 8)), randn(24)
    found, wanted = (subject(*arguments, each) for each in (bias.float(), bias))
    assert_within_bound(found, wanted, wanted.double())
