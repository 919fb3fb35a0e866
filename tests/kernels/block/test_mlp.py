"""mlp gives torch's values and gradients."""

from functools import partial
from unittest import mock

import pytest
import torch
from blocks import ACTIVATIONS, BF16, assert_right, mlp_arguments, mlp_by_torch, vectors
from paths import pinned_stacks, stack_tiles
from support import ON_GPU, load, load_function, randn, slow

MLP, LORA = "mlp", "mlp --lora"


def check(command, given, frozen=(), activation="silu"):
    assert_right(load_function(command), partial(mlp_by_torch, activation), given, frozen)


def as_in_llama(**options):
    given = mlp_arguments(**options)
    x = given["input"]
    return given | vectors(x.shape[-1], x.dtype, "norm_weight") | {"residual": x}


@pytest.mark.skipif(ON_GPU, reason="only the interpreter can take another card's branch")
def test_a_pair_as_amd_loads_it(monkeypatch):
    asked = mock.Mock(return_value=True)
    monkeypatch.setattr("triton.language.target_info.is_hip", asked)
    check(LORA, mlp_arguments(ranks=(8, 4, 0)))
    assert asked.called


def test_alone():
    check(MLP, mlp_arguments())


def test_with_its_norm_and_its_input_as_the_residual():
    check(MLP, as_in_llama())


def test_the_residuals_gradient_does_not_pass_through_a_norm_after_it():
    check(MLP, as_in_llama() | vectors(48, BF16, "post_norm_weight") | {"norm_offset": 1.0})


@pytest.mark.parametrize("norm", [(), ("norm_weight", "post_norm_weight")])
def test_another_residual(norm):
    check(MLP, mlp_arguments() | vectors(48, BF16, *norm) | {"residual": randn(2, 20, 48)})


def test_the_biases_of_many_rows_are_summed_in_parts():
    check(MLP, mlp_arguments((1100,), hidden=16, inner=72, bias=True))


def test_its_input_as_the_residual_with_no_norm():
    given = mlp_arguments()
    check(MLP, given | {"residual": given["input"]})


@pytest.mark.parametrize("gated", [True, False])
def test_biases_and_layer_norms(gated):
    names = "norm_bias", "post_norm_weight", "post_norm_bias"
    given = as_in_llama(bias=True) | vectors(48, BF16, *names) | {"centered": True, "eps": 1e-3}
    if not gated:
        given["up_weight"] = None
        del given["up_bias"]
    check(MLP, given)


@pytest.mark.parametrize("activation", ["relu_squared", *slow("gelu", "gelu_tanh", "relu")])
@pytest.mark.parametrize("gated", [True, False])
def test_each_activation(activation, gated):
    assert activation in ACTIVATIONS
    given = mlp_arguments() | ({} if gated else {"up_weight": None})
    check(f"mlp --activation {activation}", given, activation=activation)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_each_dtype(dtype):
    check("mlp --lora --dtype any", as_in_llama(dtype=dtype, bias=True, ranks=(8, 0, 4)))


@pytest.mark.parametrize(
    "lead, hidden, inner", [((), 13, 67), ((1,), 64, 1), ((3, 1, 23), 72, 136)]
)
def test_odd_sizes(lead, hidden, inner):
    check(LORA, as_in_llama(lead=lead, hidden=hidden, inner=inner, ranks=(3, 1, 5)))


def test_no_rows_give_zero_gradients():
    check(LORA, as_in_llama(lead=(2, 0), bias=True, ranks=(4, 4, 4)))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["gate first", "up first"])
def test_the_two_weights_lie_anywhere_in_memory(order):
    given = as_in_llama(lead=(70,), ranks=(8, 4, 0), bias=True)
    both = torch.stack([given["gate_weight"], given["up_weight"]])
    check(LORA, given | {"gate_weight": both[order[0]], "up_weight": both[order[1]]})


def test_any_strides():
    given = as_in_llama(ranks=(4, 4, 4))
    strided = {name: x.mT.contiguous().mT for name, x in given.items() if x.dim() > 1}
    strided["up_weight"] = given["up_weight"].repeat(1, 2)[:, :48]
    strided["norm_weight"] = given["norm_weight"].repeat_interleave(2)[::2]
    check(LORA, given | strided | {"residual": strided["input"]})


@pytest.mark.parametrize("ranks", [(16, 16, 16), (0, 8, 0), (0, 0, 12), (72, 4, 0)])
def test_adapters_on_any_layers_and_of_any_ranks(ranks):
    check(LORA, as_in_llama(ranks=ranks) | {"scaling": (2.0, 0.5, -1.0)})


@pytest.mark.parametrize("dropout", [0.5, (0.0, 0.5, 0.0)])
def test_dropout_has_torchs_masks(dropout):
    given = as_in_llama(dtype=torch.float32, ranks=(8, 4, 8)) | {"dropout": dropout}
    check("mlp --lora --dtype any", given)


def test_layers_with_one_lora_a_share_their_mask():
    given = mlp_arguments(dtype=torch.float32, ranks=(8, 8, 0)) | {"dropout": 0.5}
    module = load("mlp --lora --dtype any")
    assert_right(module.mlp_lora, module._in_torch, given | {"up_lora_a": given["gate_lora_a"]})


WEIGHTS = "gate_weight", "up_weight", "down_weight", "norm_weight"


@pytest.mark.parametrize(
    "frozen",
    [WEIGHTS, (*WEIGHTS, "input"), ("input",), ("gate_weight", "up_lora_a", "down_lora_b")],
)
def test_only_some_tensors_train(frozen):
    check(LORA, as_in_llama(ranks=(8, 8, 8)), frozen)


@pytest.mark.slow
@pytest.mark.parametrize("tile", stack_tiles(), ids=lambda tile: "-".join(map(str, tile)))
def test_every_tile(tile):
    given = as_in_llama(lead=(tile.m + 8,), hidden=208, inner=320, bias=True, ranks=(16, 8, 16))
    with pinned_stacks(load(LORA), tile):
        check(LORA, given)
