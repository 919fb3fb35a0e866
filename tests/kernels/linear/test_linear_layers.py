"""`linear` over leading dimensions, and the layers built on it."""

import copy
import pickle

import pytest
import torch
from catalogue import CAPPED, LINEAR, LINEAR_GELU, SWIGLU
from subject import K, M, N, Subject
from support import DEVICE, load, randn
from torch import nn

PLACE = {"device": DEVICE, "dtype": torch.bfloat16}
LAYERS = [(LINEAR, "Linear"), (LINEAR_GELU, "LinearGeluTanh")]


@pytest.mark.parametrize(
    "command, leading",
    [(LINEAR, ()), (LINEAR, (5, 8)), (LINEAR, (3, 0)), (LINEAR_GELU, (2, 4, 5)), (SWIGLU, (5, 8))],
    ids=str,
)
def test_leading_dimensions(command, leading):
    subject = Subject(command)
    inputs = subject.inputs(requires_grad=True)
    subject.check_training(**inputs | {"input": randn(*leading, K, requires_grad=True)})


def test_leading_dimensions_that_cannot_be_flattened_as_a_view():
    subject = Subject(LINEAR)
    input = randn(8, 5, K).transpose(0, 1).requires_grad_()
    subject.check_training(**subject.inputs(requires_grad=True) | {"input": input})


@pytest.mark.parametrize("skip", [(5, 8, N), (8, N)], ids=str)
def test_full_input_has_the_leading_dimensions_too(skip):
    subject = Subject(CAPPED)
    inputs = {"input": randn(5, 8, K, requires_grad=True), "skip": randn(*skip, requires_grad=True)}
    subject.check_training(**subject.inputs(requires_grad=True) | inputs)


@pytest.mark.parametrize("command", [LINEAR, LINEAR_GELU])
def test_bias_is_optional(command):
    subject = Subject(command)
    inputs = subject.inputs(requires_grad=True)
    del inputs["bias"]
    subject.check_training(**inputs)


def test_result_with_leading_dimensions_may_be_changed_in_place():
    subject = Subject(LINEAR)
    inputs = subject.inputs(requires_grad=True) | {"input": randn(5, 8, K, requires_grad=True)}
    subject.check_training(lambda **inputs: subject(**inputs).neg_().neg_(), **inputs)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("command, name", LAYERS)
def test_layer_starts_and_loads_as_torchs_does(command, name, bias):
    torch.manual_seed(1)
    torchs = nn.Linear(K, N, bias, **PLACE)
    torch.manual_seed(1)
    layer = getattr(load(command), name)(K, N, bias, **PLACE)
    assert (layer.in_features, layer.out_features) == (K, N)
    assert layer.extra_repr() == torchs.extra_repr()
    torch.testing.assert_close(layer.state_dict(), torchs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("command, name", LAYERS)
def test_from_linear_shares_the_parameters_and_trains_them(command, name, bias):
    subject, torchs = Subject(command), nn.Linear(K, N, bias, **PLACE)
    layer = getattr(subject.module, name).from_linear(torchs)
    assert layer.weight is torchs.weight
    assert layer.bias is torchs.bias
    inputs = {"input": randn(M, K, requires_grad=True), **dict(torchs.named_parameters())}
    subject.check_training(lambda input, **_: layer(input), **inputs)


def test_only_the_plain_layer_passes_for_torchs():
    assert issubclass(load(LINEAR).Linear, nn.Linear)
    assert not issubclass(load(LINEAR_GELU).LinearGeluTanh, nn.Linear)
    assert not issubclass(load(CAPPED).Capped, nn.Linear)


def test_layer_takes_the_inputs_of_its_epilogue():
    subject = Subject(CAPPED)
    layer = subject.module.Capped(K, N, **PLACE)
    inputs = subject.inputs() | dict(layer.named_parameters())
    subject.check_result(layer(inputs["input"], cap=inputs["cap"], skip=inputs["skip"]), **inputs)


@pytest.mark.parametrize("command, name", LAYERS)
def test_layer_can_be_copied_and_pickled(command, name):
    layer, input = getattr(load(command), name)(K, N, **PLACE), randn(M, K)
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert type(twin) is type(layer)
        assert torch.equal(twin(input), layer(input))
