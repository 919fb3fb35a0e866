"""qkv and its projection give torch's values and gradients."""

import pytest
import torch
from blocks import (
    BF16,
    assert_right,
    layer_arguments,
    packed_arguments,
    packed_by_torch,
    projection_by_torch,
    qkv_arguments,
    qkv_by_torch,
    rope_by_torch,
    tables,
    vectors,
)
from paths import pinned_stacks, stack_tiles
from support import load, load_function, randn

QKV, LORA = "qkv", "qkv --lora"
HEAD_NORMS = "q_norm_weight", "k_norm_weight"


def check(command, given, frozen=()):
    assert_right(load_function(command), qkv_by_torch, given, frozen)


def as_in_llama(rotated=None, **options):
    given = qkv_arguments(**options)
    (_, length, hidden), dtype = given["input"].shape, given["input"].dtype
    given |= tables(1, length, rotated or given["head_dim"], dtype)
    return given | vectors(hidden, dtype, "norm_weight")


def test_alone():
    check(QKV, qkv_arguments())


@pytest.mark.parametrize("return_input", [False, True])
def test_with_its_norm_and_rope(return_input):
    check(QKV, as_in_llama() | {"return_input": return_input})


def test_it_returns_its_input_with_no_norm_too():
    check(QKV, qkv_arguments() | {"return_input": True})


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_the_norms_of_q_and_k(offset):
    check(QKV, as_in_llama() | vectors(32, BF16, *HEAD_NORMS) | {"norm_offset": offset})


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("size, rotated", [(80, 20), (24, 24), (7, 2)])
def test_rope_on_part_of_a_head_and_on_neighbours(size, rotated, interleaved):
    given = as_in_llama(rotated, heads=(3, 1), size=size) | vectors(size, BF16, *HEAD_NORMS)
    check(QKV, given | {"interleaved": interleaved})


def test_each_sequence_may_have_its_own_positions():
    check(QKV, as_in_llama() | tables(2, 9, 32, torch.float32))


def test_no_value_past_cos_and_sin_is_read():
    wide = torch.full((2, 1, 11, 40), torch.nan, dtype=BF16, device=randn(1).device)
    given = as_in_llama(20, size=80)
    for table, name in zip(wide, ("cos", "sin"), strict=True):
        given[name] = table[:, 1:10, 8:28].copy_(given[name])
    check(QKV, given)


def test_biases_and_a_layer_norm():
    given = as_in_llama(bias=True, heads=(3, 1)) | vectors(48, BF16, "norm_bias")
    del given["k_bias"]
    check(QKV, given | {"centered": True})


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_each_dtype(dtype):
    check("qkv --lora --dtype any", as_in_llama(dtype=dtype, bias=True, ranks=(8, 0, 4)))


@pytest.mark.parametrize("batch, length, hidden", [(1, 1, 64), (5, 1, 13), (2, 0, 48), (1, 70, 72)])
def test_odd_sizes(batch, length, hidden):
    check(LORA, as_in_llama(batch=batch, length=length, hidden=hidden, ranks=(3, 0, 5)))


@pytest.mark.parametrize("ranks", [(16, 16, 16), (8, 0, 8), (0, 72, 0)])
def test_adapters_on_any_layers_and_of_any_ranks(ranks):
    check(LORA, as_in_llama(ranks=ranks) | {"scaling": (2.0, 0.5, -1.0)})


def test_dropout_has_torchs_masks():
    given = as_in_llama(dtype=torch.float32, ranks=(8, 0, 4)) | {"dropout": 0.5}
    check("qkv --lora --dtype any", given)


@pytest.mark.parametrize("frozen", [("q_weight", "k_weight", "v_weight"), ("input", "norm_weight")])
def test_only_some_tensors_train(frozen):
    check(LORA, as_in_llama(ranks=(8, 8, 8)) | {"return_input": True}, frozen)


def test_only_some_results_get_a_gradient():
    def only_k(function):
        return lambda **given: function(**given)[1]

    assert_right(
        only_k(load_function(QKV)), only_k(qkv_by_torch), as_in_llama(), ("q_weight", "v_weight")
    )


@pytest.mark.slow
@pytest.mark.parametrize("tile", stack_tiles(), ids=lambda tile: "-".join(map(str, tile)))
def test_every_tile(tile):
    sizes = {"batch": 1, "length": tile.m + 8, "hidden": 208, "heads": (2, 1), "size": 256}
    with pinned_stacks(load(LORA), tile):
        check(LORA, as_in_llama(bias=True, ranks=(16, 8, 16), **sizes))


@pytest.mark.parametrize("norm", [(), ("post_norm_weight",)])
@pytest.mark.parametrize("rank", [0, 8])
def test_the_projection_with_its_residual(rank, norm):
    given = {"input": randn(2, 20, 80), "residual": randn(2, 20, 48)} | vectors(48, BF16, *norm)
    given |= layer_arguments("", 48, 80, BF16, bias=True, rank=rank)
    assert_right(load(LORA).qkv_lora_projection, projection_by_torch, given)


@pytest.mark.parametrize("norm", [(), ("norm_weight", "norm_bias")])
@pytest.mark.parametrize("lead, rank", [((2, 20), 0), ((7,), 8), ((), 0), ((2, 0), 0)])
def test_one_weight_for_q_k_and_v(lead, rank, norm):
    given = packed_arguments(lead, rank=rank) | vectors(48, BF16, *norm) | {"centered": True}
    assert_right(load(LORA).qkv_lora_packed, packed_by_torch, given)


@pytest.mark.parametrize("place", [0, 1])
def test_only_one_result_of_a_packed_layer_gets_a_gradient(place):
    def one(function):
        return lambda **given: function(**given)[place]

    given = packed_arguments() | vectors(48, BF16, "norm_weight")
    frozen = given.keys() - {"input"} if place else ()
    assert_right(one(load(QKV).qkv_packed), one(packed_by_torch), given, frozen)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("length, rotated", [(9, 24), (9, 10), (0, 24)])
def test_rope_alone(length, rotated, interleaved):
    given = {"q": randn(2, length, 3, 24).transpose(1, 2), "k": randn(2, 1, length, 48)[..., ::2]}
    given |= tables(1, length, rotated) | {"interleaved": interleaved}
    assert_right(load(QKV).qkv_rope, rope_by_torch, given)


def test_rope_names_a_wrong_argument():
    with pytest.raises(RuntimeError, match=r"qkv_rope: cos must be \(1, 9, 8\)"):
        load(QKV).qkv_rope(randn(2, 3, 9, 8), randn(2, 1, 9, 8), **tables(1, 8, 8))
