"""Jagged nested inputs give what their rows give."""

import pytest
import torch
from catalogue import CAPPED, LINEAR, LINEAR_GELU, SWIGLU
from subject import K, M, N, Subject
from support import DEVICE, randn, slow


def jagged(values, offsets):
    return torch.nested.nested_tensor_from_jagged(values, offsets)


@pytest.fixture
def offsets():
    return torch.tensor([0, 7, 7, 8, M], device=DEVICE)


@pytest.mark.parametrize(
    "command, inner",
    [(LINEAR_GELU, ()), *slow((LINEAR, ()), (LINEAR, (2,)), (CAPPED, ()), (SWIGLU, ()))],
    ids=str,
)
def test_values_and_gradients(command, inner, offsets):
    subject = Subject(command)

    def through_jagged(**inputs):
        nested = {name: jagged(inputs[name], offsets) for name in ("input", "skip") & inputs.keys()}
        result = subject(**inputs | nested)
        # Equal shapes have the same offsets, without which the two could not be added.
        assert result.shape == (*nested["input"].shape[:-1], N)
        return result.values()

    input = randn(M, *inner, K, requires_grad=True)
    subject.check_training(through_jagged, **subject.inputs(requires_grad=True) | {"input": input})


def test_layer_under_autocast(offsets):
    subject = Subject(LINEAR_GELU)
    layer = subject.module.LinearGeluTanh(K, N, device=DEVICE)
    values = randn(M, K, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        result = layer(jagged(values, offsets))
    narrow = {
        name: t.bfloat16() for name, t in dict(layer.named_parameters(), input=values).items()
    }
    subject.check_result(result.values(), **narrow)
