"""experts --lora gives the values and gradients of the layer with its adapters."""

import pytest
import torch
from groups import (
    OSS_GATE,
    assert_right,
    expert_inputs,
    experts_by_torch,
    function_of,
    grouped_by_torch,
    offsets,
    step,
    transposed,
    with_adapters,
    with_biases,
    with_exact_gates,
)
from paths import GROUP_TILES, GROUPED, launches, pinned_groups, poisoned, pretending
from support import DEVICE, DTYPES, ON_GPU, load, randn, slow
from torch.utils.flop_counter import FlopCounterMode

BF16, FP16, FP32 = DTYPES.values()
LORA, ANY_DTYPE = "experts --lora", "experts --lora --dtype any"
WEIGHTS = "gate_up_weight", "down_weight"
ADAPTERS = "gate_up_lora_a", "gate_up_lora_b", "down_lora_a", "down_lora_b"
SMALL = {"tokens": 6, "groups": 2, "hidden": 16, "inner": 8}


def adapted(*sizes, **options):
    return with_adapters(expert_inputs(*sizes, **options), gate_up=32, down=16)


def as_gpt_oss(*sizes):
    return transposed(with_exact_gates(with_biases(adapted(*sizes))))


def check(inputs, frozen=WEIGHTS, **options):
    command = LORA if inputs["input"].dtype == BF16 else ANY_DTYPE
    with poisoned(load(command)):
        return assert_right(function_of(command), experts_by_torch, inputs, None, frozen, **options)


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("by_tma", [True, False])
def test_both_adapters(by_tma):
    module = load(LORA)
    with pinned_groups(module, GROUP_TILES[2 if by_tma else 4]), launches(module) as launched:
        check(adapted(60), scaling=(0.7, -1.5))
    assert any(launch.by_tma for launch in launched) == by_tma


@pytest.mark.parametrize("dtype", slow(FP16, FP32), ids=str)
def test_other_dtypes(dtype):
    check(adapted(dtype=dtype), scaling=1.5)


@pytest.mark.parametrize(
    "ranks", [{"gate_up": 3}, {"down": 72}, *slow({}, {"gate_up": 136})], ids=str
)
def test_an_adapter_of_any_rank_on_one_weight(ranks):
    check(with_adapters(expert_inputs(), **ranks))


def test_adapters_on_the_layer_of_gpt_oss():
    check(as_gpt_oss(), **OSS_GATE)


def test_the_weights_may_train_too():
    check(adapted(**SMALL), frozen=())


def test_a_thin_product_finds_its_rows_among_many_experts():
    """Some groups fill a tile, some several, and some lie past the first 128."""
    module, sizes = load(LORA), [0] * 131
    sizes[1], sizes[127:] = 128, (131, 1, 0, 140)
    a, b, offs = randn(410, 16).round(), randn(131, 16, 16).round(), offsets(sizes)
    out = torch.zeros_like(a)  # The last ten rows have no expert.
    getattr(module, "_rt", module)._thin_rows(module._MODULE, a, b, offs, out, None)
    assert torch.equal(out, grouped_by_torch(a, b, offs))


def test_an_empty_expert_a_weight_of_zero_and_a_stray_index():
    inputs = adapted()
    inputs["top_k_index"][inputs["top_k_index"] == 1] = 4
    inputs["top_k_weights"][::2] = 0
    for name in ADAPTERS:
        inputs[name][1] = torch.nan
    found = check(inputs)
    assert not any(found[name][1].any() for name in ADAPTERS)


@pytest.mark.parametrize(
    "tokens, top, hidden, inner",
    [(0, 2, 16, 8), (9, 1, 13, 67), *slow((40, 2, 1, 1), (5, 2, 16, 0))],
)
def test_odd_and_empty_sizes(tokens, top, hidden, inner):
    check(adapted(tokens, 3, top, hidden, inner))


def test_pefts_layout_in_float32_under_autocast_takes_the_same_kernels():
    inputs, function = adapted(**SMALL), function_of(LORA)
    pefts = {name: inputs[name].float() for name in ADAPTERS}
    for name in ADAPTERS[1::2]:
        pefts[name] = pefts[name].permute(1, 2, 0).contiguous().permute(2, 0, 1)
    with launches(load(LORA)) as usual:
        wanted = step(function, inputs, frozen=WEIGHTS)
    with launches(load(LORA)) as launched, torch.autocast(DEVICE, BF16):
        found = step(function, inputs | pefts, frozen=WEIGHTS)
    assert {found[name].dtype for name in ADAPTERS} == {FP32} and launched == usual
    assert_same(found, wanted)


@pytest.mark.slow
def test_a_large_scaling_does_not_overflow_in_float16():
    inputs = with_adapters(expert_inputs(**SMALL, dtype=FP16), gate_up=16)
    inputs["input"].fill_(1), inputs["gate_up_lora_a"].fill_(400)  # Their product is 6400.
    inputs["gate_up_lora_b"] *= 2**-16
    assert check(inputs, frozen=[*inputs], scaling=16)["result"].isfinite().all()


@pytest.mark.parametrize("trained", ["down_lora_b", "gate_up_lora_a", *slow(*ADAPTERS[1:3])])
def test_one_matrix_alone_may_train(trained):
    inputs = adapted(**SMALL)
    check(inputs, frozen=inputs.keys() - {trained})


def test_frozen_weights_cost_no_product():
    with launches(load(LORA), run=False) as launched:
        step(function_of(LORA), adapted(**SMALL), frozen=WEIGHTS)
    kernels = [launch.kernel for launch in launched]
    assert [kernels.count(x) for x in (GROUPED, "_thin_rows_kernel", "_thin_sums_kernel")] == [
        4
    ] * 3


@pytest.mark.parametrize("frozen", [(), WEIGHTS, ("input", *WEIGHTS), ADAPTERS[::2]])
def test_flops_are_counted_as_torch_counts_them(frozen):
    inputs, counts = with_biases(adapted(**SMALL)), []
    for function in (function_of(LORA), experts_by_torch):
        with launches(load(LORA), run=False), FlopCounterMode(display=False) as counter:
            step(function, inputs, frozen=frozen)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("down_lora_a", lambda x: None, "down_lora_a and down_lora_b must both be given"),
        ("down_lora_a", lambda x: x.flatten(0, 1), r"as \(G, r, K\) and \(G, N, r\)"),
        ("gate_up_lora_a", lambda x: x[:, :0], "with r > 0"),
        ("gate_up_lora_b", lambda x: x.mT, r"gate_up_lora_b must be \(2, 16, 32\)"),
        ("down_lora_b", lambda x: x.double(), "down_lora_b must be torch.float32 or"),
        ("scaling", lambda x: (1, 2, 3), "scaling must be one number or 2"),
    ],
)
def test_a_bad_argument_is_named_before_any_launch(name, change, message):
    inputs, errors = adapted(**SMALL), (RuntimeError, ValueError)
    with launches(load(LORA)) as launched, pytest.raises(errors, match=message):
        function_of(LORA)(**inputs | {name: change(inputs.get(name))})
    assert not launched


def test_cpu_tensors_go_to_torch_where_that_was_asked_for():
    command, inputs = f"{LORA} --cpu torch", {name: x.cpu() for name, x in adapted().items()}
    with launches(load(command)) as launched:
        assert_right(function_of(command), experts_by_torch, inputs, scaling=(0.5, 2))
    assert not launched


@pytest.mark.slow
def test_torch_compile_takes_one_graph_for_any_routing():
    torch.compiler.reset()
    backend = "inductor" if ON_GPU else "aot_eager"
    compiled = torch.compile(function_of(LORA), fullgraph=True, dynamic=True, backend=backend)
    options = OSS_GATE | {"up_limit": None, "scaling": 2.0}
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (7, 21):
            inputs = as_gpt_oss(tokens)
            found = step(compiled, inputs, frozen=WEIGHTS, **options)
            assert_same(found, check(inputs, **options))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_a_gpu_without_tma(dtype):
    with pretending(load(LORA if dtype == BF16 else ANY_DTYPE), arch="plain"):
        check(adapted(dtype=dtype))


@pytest.mark.slow
@pytest.mark.parametrize("tile", GROUP_TILES)
@pytest.mark.parametrize("layer", ["usual", "gpt-oss"])
def test_each_tile(tile, layer):
    sizes = (1500, 8, 2, 528, 400) if ON_GPU else (40, 2, 2, 72, 136)
    with pinned_groups(load(LORA), tile):
        if layer == "usual":
            check(adapted(*sizes), scaling=2.0)
        else:
            check(as_gpt_oss(*sizes), **OSS_GATE)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4096])
def test_a_real_layer_gives_the_same_bits_on_every_run(tokens):
    inputs = adapted(tokens, 16, 4, 2048, 768)
    assert_same(check(inputs), step(function_of(LORA), inputs, frozen=WEIGHTS))


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_routing():
    inputs, graph = as_gpt_oss(300, 8, 2, 128, 64), torch.cuda.CUDAGraph()
    grad = step(function_of(LORA), inputs, frozen=WEIGHTS, **OSS_GATE)["result"]
    with torch.cuda.graph(graph):
        found = step(function_of(LORA), inputs, grad, WEIGHTS, **OSS_GATE)
    for low, high in ((0, 8), (3, 4), (-9, 17)):
        inputs["top_k_index"].random_(low, high)
        graph.replay()
        assert_same(found, step(function_of(LORA), inputs, grad, WEIGHTS, **OSS_GATE))
