"""experts gives the values and gradients of the layer that it fuses."""

from functools import partial

import pytest
import torch
from groups import ACTIVATIONS, assert_right, expert_inputs, experts_by_torch, function_of, step
from paths import GROUP_TILES, GROUPED, launches, pinned_groups, pretending
from support import DEVICE, DTYPES, ON_GPU, load, randn, slow
from torch.utils.flop_counter import FlopCounterMode

BF16, FP16, FP32 = DTYPES.values()
PLAIN, ANY_DTYPE = "experts", "experts --dtype any"
FLOATS = ("input", "gate_up_weight", "down_weight", "top_k_weights")
SMALL = {"tokens": 6, "groups": 2, "hidden": 16, "inner": 8}


def check(inputs, **options):
    command = PLAIN if inputs["input"].dtype == BF16 else ANY_DTYPE
    return assert_right(function_of(command), experts_by_torch, inputs, **options)


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("dtype", [BF16, *slow(FP16, FP32)], ids=str)
def test_uneven_routing(dtype):
    check(expert_inputs(90, dtype=dtype))


@pytest.mark.parametrize("name", ["gelu_tanh", *slow("gelu", "relu")])
def test_each_activation(name):
    function = getattr(load(f"experts --activation {name}"), f"experts_{name}")
    assert_right(function, partial(experts_by_torch, activation=ACTIVATIONS[name]), expert_inputs())


@pytest.mark.slow
def test_it_equals_the_layer_of_transformers():
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    config = qwen.Qwen3MoeConfig(num_experts=4, hidden_size=48, moe_intermediate_size=40)
    config._experts_implementation = "eager"
    layer = qwen.Qwen3MoeExperts(config)

    def theirs(input, gate_up_weight, down_weight, top_k_index, top_k_weights):
        weights = {"gate_up_proj": gate_up_weight, "down_proj": down_weight}
        return torch.func.functional_call(layer, weights, (input, top_k_index, top_k_weights))

    assert_right(function_of(PLAIN), theirs, expert_inputs())


def test_float32_routing_weights_and_int32_indices():
    inputs = expert_inputs()
    inputs["top_k_weights"] = torch.rand(20, 2).to(DEVICE)
    found = check(inputs | {"top_k_index": inputs["top_k_index"].int()})
    assert (found["result"].dtype, found["top_k_weights"].dtype) == (BF16, FP32)


def test_a_routing_weight_of_zero_still_gets_its_gradient():
    inputs = expert_inputs()
    inputs["top_k_weights"][::2] = 0
    assert check(inputs)["top_k_weights"].all()


def test_an_index_outside_the_experts_adds_nothing():
    inputs = expert_inputs()
    strays = [-1, 4, 5, -5, 2**16, 2**16 + 1, 2**32, -(2**63), 2**63 - 1]
    inputs["top_k_index"][:9, 0] = torch.tensor(strays)
    inputs["top_k_index"][0] = -1
    found = check(inputs)
    assert not found["result"][0].any() and not found["top_k_weights"][:9, 0].any()


def test_an_expert_with_no_token_gets_zero_gradients_and_is_never_read():
    inputs = expert_inputs()
    inputs["top_k_index"][inputs["top_k_index"] == 1] = 0  # Some tokens now choose it twice.
    inputs["gate_up_weight"][1] = inputs["down_weight"][1] = torch.nan
    found = check(inputs)
    assert not found["gate_up_weight"][1].any() and found["result"].isfinite().all()


def test_with_no_expert_chosen_everything_is_zeros():
    inputs = expert_inputs(**SMALL)
    inputs["top_k_index"][:] = -1
    assert not any(x.any() for x in check(inputs).values())


@pytest.mark.parametrize(
    "tokens, top, hidden, inner",
    [
        (0, 2, 16, 8),
        (9, 1, 13, 67),
        *slow((1, 1, 1, 1), (5, 0, 16, 8), (5, 2, 16, 0), (9, 3, 136, 136)),
    ],
)
def test_odd_and_empty_sizes(tokens, top, hidden, inner):
    check(expert_inputs(tokens, 3, top, hidden, inner))


def test_any_strides_and_an_expanded_gradient():
    inputs = {name: x.mT.contiguous().mT for name, x in expert_inputs().items()}
    check(inputs, grad=randn(48).expand(20, 48))


@pytest.mark.parametrize(
    "frozen, products",
    [(FLOATS, 2), (FLOATS[1:3], 4), (FLOATS[:3], 3), *slow((FLOATS[::2], 4), (FLOATS[3:], 6))],
)
def test_a_frozen_weight_costs_no_product(frozen, products):
    with launches(load(PLAIN)) as launched:
        check(expert_inputs(**SMALL), frozen=frozen)
    assert sum(launch.kernel == GROUPED for launch in launched) == products


@pytest.mark.parametrize("frozen", [(), FLOATS[1:3]])
def test_flops_are_counted_as_torch_counts_them(frozen):
    inputs, counts = expert_inputs(**SMALL), []
    for function in (function_of(PLAIN), experts_by_torch):
        with FlopCounterMode(display=False) as counter:
            step(function, inputs, frozen=frozen)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("input", lambda x: x[None], r"must be \(T, H\), \(G, H, I\) and \(T, top\), got \(1, 6"),
        ("input", lambda x: x.half(), "input must be .*--dtype any"),
        ("gate_up_weight", lambda x: x[:, 1:], r"gate_up_weight must be \(2, 16, 16\)"),
        ("down_weight", lambda x: x.mT, r"down_weight must be \(2, 16, 16\), got \(2, 8, 16\)"),
        ("down_weight", lambda x: x.float(), "down_weight must be torch.bfloat16"),
        ("down_weight", lambda x: x[:1].expand(2**15, -1, -1), "exceed the limit, 32767"),
        ("top_k_index", lambda x: x[1:], r"top_k_index must be \(6, 2\)"),
        ("top_k_index", lambda x: x.float(), "top_k_index must be torch.int64 or torch.int32"),
        ("top_k_weights", lambda x: x[:, :1], r"top_k_weights must be \(6, 2\)"),
        ("top_k_weights", lambda x: None, "top_k_weights must be a dense Tensor"),
    ],
)
def test_a_bad_argument_is_named_before_any_launch(name, change, message):
    inputs = expert_inputs(**SMALL)
    with launches(load(PLAIN)) as launched, pytest.raises((RuntimeError, TypeError), match=message):
        function_of(PLAIN)(**inputs | {name: change(inputs[name])})
    assert not launched


def test_a_second_derivative_is_refused():
    inputs = expert_inputs(**SMALL)
    out = function_of(PLAIN)(**inputs | {"input": inputs["input"].requires_grad_()})
    (grad,) = torch.autograd.grad(out.sum(), inputs["input"], create_graph=True)
    with pytest.raises(NotImplementedError, match="^experts has no second derivative.*undo"):
        grad.sum().backward()


def test_without_backward():
    function, inputs = function_of("experts --no-backward"), expert_inputs(**SMALL)
    assert_right(function, experts_by_torch, inputs, frozen=FLOATS)
    with pytest.raises(RuntimeError, match="--no-backward"):
        step(function, inputs)


def test_cpu_tensors_go_to_torch_where_that_was_asked_for():
    inputs = {name: x.cpu() for name, x in expert_inputs().items()}
    with launches(load("experts --cpu torch")) as launched:
        assert_right(function_of("experts --cpu torch"), experts_by_torch, inputs)
    assert not launched


def test_autocast_casts_float32_parameters():
    inputs = expert_inputs(**SMALL)
    with torch.autocast(DEVICE, BF16):
        found = step(function_of(PLAIN), inputs, frozen=FLOATS[3:], change=torch.Tensor.float)
    assert [x.dtype for x in found.values()] == [BF16, FP32, FP32, FP32]
    assert_same(found, step(function_of(PLAIN), inputs, frozen=FLOATS[3:]))


@pytest.mark.slow
def test_torch_compile_takes_one_graph_for_any_routing():
    torch.compiler.reset()
    backend = "inductor" if ON_GPU else "aot_eager"
    compiled = torch.compile(function_of(PLAIN), fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (7, 21):
            assert_right(compiled, experts_by_torch, expert_inputs(tokens))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_a_gpu_without_tma(dtype):
    module = load(ANY_DTYPE)
    with pretending(module, arch="plain"), launches(module) as launched:
        assert_right(module.experts, experts_by_torch, expert_inputs(dtype=dtype))
    assert not any(launch.by_tma for launch in launched)


@pytest.mark.slow
@pytest.mark.parametrize("tile", GROUP_TILES)
def test_each_tile(tile):
    sizes = (1500, 8, 2, 528, 400) if ON_GPU else (80, 2, 2, 72, 136)
    with pinned_groups(load(PLAIN), tile):
        check(expert_inputs(*sizes))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 32, 4096])
def test_a_real_layer_gives_the_same_bits_on_every_run(tokens):
    inputs = expert_inputs(tokens, 16, 4, 1024, 384)
    assert_same(check(inputs), step(function_of(PLAIN), inputs))


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_routing():
    inputs, graph = expert_inputs(300, 8, 2, 128, 64), torch.cuda.CUDAGraph()
    grad = step(function_of(PLAIN), inputs)["result"]
    with torch.cuda.graph(graph):
        found = step(function_of(PLAIN), inputs, grad)
    for low, high in ((0, 8), (3, 4), (-9, 17)):
        inputs["top_k_index"].random_(low, high)
        graph.replay()
        assert_same(found, check(inputs, grad=grad))


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["sm_90", "plain"])
def test_an_expert_that_lies_past_2_to_the_31_elements(arch):
    inputs = expert_inputs(64, 2, 2, 1024, 512)
    far = inputs | {"top_k_index": inputs["top_k_index"] + 2048}
    for name in FLOATS[1:3]:
        far[name] = inputs[name].new_empty(2050, *inputs[name].shape[1:])
        far[name][2048:] = inputs[name]
    with pretending(load(PLAIN), **{"arch": arch} if arch == "plain" else {}):
        found, wanted = step(function_of(PLAIN), far), check(inputs)
    for name in FLOATS[1:3]:
        found[name] = found[name][2048:]
    torch.testing.assert_close(found, wanted, rtol=2**-6, atol=2**-6)
