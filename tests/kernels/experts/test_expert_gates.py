"""experts with limits, alpha, an offset, biases and interleaved rows."""

import pytest
import torch
from groups import (
    OSS_GATE,
    assert_right,
    expert_inputs,
    experts_by_torch,
    function_of,
    step,
    transposed,
    with_biases,
    with_exact_gates,
)
from paths import GROUP_TILES, launches, pinned_groups, poisoned, pretending
from support import DEVICE, ON_GPU, load, slow

SMALL = {"tokens": 6, "groups": 2, "hidden": 16, "inner": 8}
BIASES = "gate_up_bias", "down_bias"


def check(inputs, command="experts", **options):
    return assert_right(function_of(command), experts_by_torch, inputs, **options)


def as_gpt_oss(*sizes, **options):
    return transposed(with_exact_gates(with_biases(expert_inputs(*sizes, **options))))


@pytest.mark.parametrize("by_tma", [True, False])
def test_the_layer_of_gpt_oss(by_tma):
    module, tile = load("experts"), GROUP_TILES[2 if by_tma else 4]
    with pinned_groups(module, tile), poisoned(module), launches(module) as launched:
        check(as_gpt_oss(), **OSS_GATE)
    assert any(launch.by_tma for launch in launched) == by_tma


@pytest.mark.parametrize("name", OSS_GATE)
def test_each_option_alone(name):
    check(with_exact_gates(expert_inputs(**SMALL)), **{name: OSS_GATE[name]})


@pytest.mark.parametrize("name", BIASES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, *slow(torch.float32)], ids=str)
def test_one_bias_with_frozen_weights(name, dtype):
    inputs = expert_inputs()
    inputs[name] = with_biases(inputs)[name].to(dtype)
    check(inputs, frozen=("gate_up_weight", "down_weight"))


def test_an_empty_expert_a_weight_of_zero_and_a_stray_index():
    inputs = as_gpt_oss()
    inputs["top_k_index"][inputs["top_k_index"] == 1] = -1
    inputs["top_k_weights"][::2] = 0
    for name in BIASES:
        inputs[name][1] = torch.nan
    with poisoned(load("experts")):
        found = check(inputs, **OSS_GATE)
    assert not any(found[name][1].any() for name in BIASES)
    assert torch.equal(found["top_k_weights"] != 0, inputs["top_k_index"] >= 0)


def test_a_value_at_a_limit_has_a_gradient_and_one_past_it_has_none():
    values = torch.tensor([2.0, 2.5, -2.5, -2.0], device=DEVICE).bfloat16()
    inputs = expert_inputs(1, 1, 1, 16, 4) | {"gate_up_bias": values.repeat(2)[None]}
    inputs["gate_up_weight"].zero_()
    found = step(function_of("experts"), inputs, gate_limit=2, up_limit=2)["gate_up_bias"]
    assert (found[0] != 0).tolist() == [True, False, True, True, True, False, False, True]


def test_a_limit_stops_inf_and_passes_nan():
    inputs = with_biases(expert_inputs(2, 2, 1, 16, 8))
    inputs["top_k_index"][:, 0] = torch.arange(2)
    inputs["gate_up_bias"][0, :2], inputs["gate_up_bias"][1, 0] = torch.inf, torch.nan
    result = check(inputs, frozen=[*inputs], **OSS_GATE)["result"]
    assert result[0].isfinite().all() and result[1].isnan().all()


def test_transposed_weights_of_odd_sizes():
    check(as_gpt_oss(9, 3, 1, 13, 67), **OSS_GATE)


@pytest.mark.parametrize("tokens, inner", [(0, 8), (5, 0)])
def test_empty_sizes(tokens, inner):
    check(with_biases(expert_inputs(tokens, 3, 2, 16, inner)), **OSS_GATE)


def test_new_numbers_need_no_new_kernel():
    inputs = expert_inputs(**SMALL)
    with launches(load("experts"), run=False) as launched:
        function_of("experts")(**inputs, gate_limit=7.0)
        kernels = set(launched)
        function_of("experts")(**inputs, up_limit=1, alpha=2, up_offset=1)
    assert set(launched) == kernels


@pytest.mark.parametrize(
    "options, message",
    [
        ({"gate_limit": 0}, "gate_limit must be above 0, or None"),
        ({"up_limit": torch.nan}, "up_limit must be above 0, or None"),
        ({"up_limit": "7"}, "up_limit must be a number"),
        ({"alpha": 0}, "alpha must be finite and above 0"),
        ({"down_bias": torch.zeros(16, device=DEVICE)}, r"down_bias must be \(2, 16\)"),
        ({"gate_up_bias": [0.0]}, "gate_up_bias must be a dense Tensor"),
    ],
)
def test_a_bad_option_is_named_before_any_launch(options, message):
    errors = RuntimeError, TypeError, ValueError
    with launches(load("experts")) as launched, pytest.raises(errors, match=message):
        function_of("experts")(**expert_inputs(**SMALL), **options)
    assert not launched


def test_the_reference_has_every_option():
    command = "experts --dtype fp32 --cpu torch"
    inputs = {name: x.cpu() for name, x in as_gpt_oss(dtype=torch.float32).items()}
    found, wanted = (step(x, inputs, **OSS_GATE) for x in (function_of(command), experts_by_torch))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("name", ["alpha", *slow("down_bias", "interleaved")])
def test_a_module_may_still_have_the_name_of_an_option(name):
    inputs = expert_inputs(**SMALL)
    check(inputs, f"experts --name {name} --cpu torch")
    check({key: x.cpu() for key, x in inputs.items()}, f"experts --name {name} --cpu torch")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_gpu_without_tma(dtype):
    with pretending(load("experts --dtype any"), arch="plain"):
        check(as_gpt_oss(dtype=dtype), "experts --dtype any", **OSS_GATE)


@pytest.mark.slow
@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("tile", GROUP_TILES)
def test_each_tile(tile, interleaved):
    sizes = (1500, 8, 2, 528, 400) if ON_GPU else (40, 2, 2, 72, 136)
    inputs = with_exact_gates(with_biases(expert_inputs(*sizes)))
    with pinned_groups(load("experts"), tile):
        options = OSS_GATE | {"interleaved": interleaved}
        check(transposed(inputs) if interleaved else inputs, **options)
