"""A layer with an adapter gives torch's values and gradients, on every path."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from adapters import LORA, SCALING, assert_right, by_torch, function_of, lora_inputs
from paths import (
    QUANTISED_TILES,
    TILES,
    forced_gradients,
    in_memory,
    in_registers,
    pinned,
    pretending,
)
from quantised_weights import FINEST, quantised_weight
from support import DTYPES, ON_GPU, assert_within_bound, load, slow, tf32_allowed

BF16, FP16, FP32 = DTYPES.values()
ANY_DTYPE = f"{LORA} --dtype any"
DROPOUT = pytest.mark.parametrize("dropout", [False, True], ids=["one input", "two inputs"])


def assert_result_right(function, inputs, exact_weight=None):
    assert_right(function, inputs, frozen=list(inputs), exact_weight=exact_weight)


def on_quantised(function, kind, inputs):
    """The function on a quantised weight in place of the inputs' own, and its float64 form."""
    weight, scale, exact = quantised_weight(kind, FINEST[kind], *inputs["weight"].shape)
    inputs["weight"] = exact.to(inputs["input"].dtype)
    return lambda **given: function(**given | {"weight": weight, "scale": scale}), exact


@DROPOUT
@pytest.mark.parametrize(
    "path", ["pointer", "tma", *slow("pointer split", "tma split", "tma tail")]
)
def test_the_term_is_added_once_on_each_path(path, dropout):
    inputs = lora_inputs(136, 80, 80, dropout=dropout)
    with forced_gradients(load(LORA), path):
        assert_right(function_of(), inputs)


@pytest.mark.parametrize("path", ["tma", *slow("pointer")])
@pytest.mark.parametrize("rank", [1, 12, *slow(8, 40, 256)])
def test_any_rank_with_sizes_that_tma_cannot_read(rank, path):
    with forced_gradients(load(LORA), path):
        assert_right(function_of(), lora_inputs(70, 77, 75, rank), frozen=["weight"])


@pytest.mark.parametrize(
    "tile", [TILES[0], *(pytest.param(x, marks=pytest.mark.slow) for x in TILES[1:])]
)
def test_every_tile(tile):
    module = load(LORA)
    inputs = lora_inputs(*((700, 712, 1024, 72) if ON_GPU else (70, 72, 64, 24)))
    with pinned(module, tile):
        assert_result_right(function_of(), inputs)


@pytest.mark.parametrize("name", ["weight", *slow("input", "lora_a", "lora_b")])
def test_a_transposed_tensor(name):
    inputs = lora_inputs(72)
    inputs[name] = inputs[name].T.contiguous().T
    with forced_gradients(load(LORA), "tma"):
        assert_right(function_of(), inputs)


@pytest.mark.slow
@DROPOUT
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_the_other_dtypes(dtype, dropout):
    inputs = lora_inputs((4, 300) if ON_GPU else (2, 20), rank=12, dtype=dtype, dropout=dropout)
    assert_right(function_of(ANY_DTYPE), inputs)


@DROPOUT
@pytest.mark.parametrize(
    "a, b, scaling",
    [(1600, 1e-3, 16), (1e-3, 6400, 16), *slow((100, 1e-3, -1000), (1e-3, 1e-3, 1e5))],
    ids=str,
)
def test_float16_is_finite_where_the_scaling_would_overflow_either_matrix(a, b, scaling, dropout):
    inputs = lora_inputs(dtype=FP16, dropout=dropout)
    inputs["lora_a"] *= a
    inputs["lora_b"] *= b
    found, wanted = (f(**inputs, scaling=scaling) for f in (function_of(ANY_DTYPE), by_torch))
    exact = by_torch(**{name: x.double() for name, x in inputs.items()}, scaling=scaling)
    assert wanted.isfinite().all()
    assert_within_bound(found, wanted, exact)


@DROPOUT
def test_float16_gradients_where_the_scaled_thin_product_would_overflow(dropout):
    def small_gradient(function):
        return lambda **given: function(**given) / 1024

    inputs = lora_inputs(dtype=FP16, dropout=dropout)
    inputs["lora_a"] *= 1600
    inputs["lora_b"] /= 100
    ours = small_gradient(function_of(ANY_DTYPE))
    found = assert_right(ours, inputs, then=lambda y: y / 1024, scaling=16)
    assert all(x.isfinite().all() for x in found.values())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_in_float16_a_value_of_lora_b_that_is_not_finite_spoils_only_its_column(value):
    inputs = lora_inputs(dtype=FP16)
    inputs["lora_b"][3, 5] = value
    assert_result_right(function_of(ANY_DTYPE), inputs)


@pytest.mark.slow
@pytest.mark.parametrize("path", [in_registers, in_memory])
def test_float16_on_a_quantised_weight_is_scaled_once(path):
    command = "linear --weights int8 --lora --dtype any"
    inputs = lora_inputs(12, 72, 128, dtype=FP16)
    function, exact = on_quantised(function_of(command), "int8", inputs)
    with path(load(command), first=False):
        assert_result_right(function, inputs, exact)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["planes", "planes split"])
def test_float32_as_planes(path):
    with forced_gradients(load(command := f"{LORA} --dtype fp32"), path):
        assert_right(function_of(command), lora_inputs(136, 128, 128, dtype=FP32), ["weight"])


@pytest.mark.gpu
def test_tf32_at_a_size_that_would_take_the_largest_tile():
    inputs = lora_inputs(4096, 4096, 512, dtype=FP32)
    with tf32_allowed():
        assert_result_right(function_of(ANY_DTYPE), inputs)


@pytest.mark.parametrize("scaling", [0, -0.3])
@DROPOUT
def test_one_plan_serves_every_scaling(scaling, dropout):
    inputs = lora_inputs(dropout=dropout)
    assert_right(function_of(), inputs)
    assert_right(function_of(), inputs, scaling=scaling)


@pytest.mark.parametrize("dtype", [BF16, *slow(FP32)])
@DROPOUT
def test_a_layer_so_narrow_that_its_gradients_are_thin_products_too(dropout, dtype):
    assert_right(function_of(ANY_DTYPE), lora_inputs(72, 24, 40, 8, dtype, dropout))


def test_without_an_adapter_the_op_scales_its_product_and_adds_its_bias():
    inputs = lora_inputs(72, 24, 40, dtype=FP32)
    x, weight, bias = inputs["input"], inputs["weight"], inputs["bias"]
    (op,) = load(ANY_DTYPE).PRODUCT_OPS
    found = op(x, weight, None, None, None, bias, SCALING, None)
    torch.testing.assert_close(found, x @ weight.T * SCALING + bias)


def test_at_the_start_of_training_only_lora_b_has_a_gradient():
    inputs = lora_inputs()
    inputs["lora_b"].zero_()
    found = assert_right(function_of(), inputs, frozen=["weight", "bias"])
    assert found["lora_b"].any() and not found["lora_a"].any()


def test_a_long_k_on_few_rows():
    with pretending(load(LORA), sms=132):
        assert_right(function_of(), lora_inputs(2, 40, 4096, 8), frozen=["weight"])


@pytest.mark.parametrize("m, n, k", [(0, 8, 8), (3, 0, 8), (3, 8, 0)])
def test_empty_sizes(m, n, k):
    assert_right(function_of(), lora_inputs(m, n, k))


def test_a_nan_in_the_adapter_reaches_only_its_column():
    inputs = lora_inputs(72, rank=8)
    inputs["lora_b"][5, 2] = torch.nan
    with forced_gradients(load(LORA), "tma"):
        assert_result_right(function_of(), inputs)


@DROPOUT
def test_an_activation_applies_to_the_whole_sum(dropout):
    function = function_of(f"{LORA} --activation gelu")
    assert_right(function, lora_inputs(dropout=dropout), then=F.gelu)
    only_adapter = ["input", "weight", "bias", "lora_b", "lora_input"]
    assert_right(function, lora_inputs(dropout=dropout), only_adapter, then=F.gelu)


@pytest.mark.slow
def test_an_epilogues_inputs_may_have_the_adapters_own_names():
    names = "low", "up", "down", "rank", "adapter"
    flags = " ".join(f"--input {name}:scalar" for name in names)
    function = function_of(f"{LORA} --name f --epilogue x*{'*'.join(names)} {flags}")
    numbers = dict(zip(names, (2, 4, 0.5, 8, 0.25), strict=True))
    assert_right(partial(function, **numbers), lora_inputs(), then=lambda x: x * 8)


@pytest.mark.parametrize(
    "path",
    [in_registers, in_memory, *slow(partial(in_registers, slices=2))],
    ids=["registers", "memory", "split"],
)
@pytest.mark.parametrize("kind", ["int4", *slow("int8", "fp8")])
def test_a_quantised_weights_scale_never_touches_the_adapter(kind, path):
    command, inputs = f"{LORA} --weights {kind}", lora_inputs(5, 72, 256, 12)
    function, exact = on_quantised(function_of(command), kind, inputs)
    with path(load(command), first=False):
        assert_right(function, inputs, ["weight"], exact_weight=exact)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(QUANTISED_TILES))
@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_every_tile_of_a_quantised_weight(kind, number):
    command = f"{LORA} --weights {kind}"
    inputs = lora_inputs(*((150, 400, 1024) if ON_GPU else (20, 72, 128)), rank=24)
    function, exact = on_quantised(function_of(command), kind, inputs)
    with in_registers(load(command), number, first=False):
        assert_result_right(function, inputs, exact)


@pytest.mark.slow
@DROPOUT
def test_a_quantised_weight_that_is_widened_in_parts_under_an_activation(dropout):
    command = f"{LORA} --weights int4 --activation silu"
    inputs = lora_inputs(6, 520, 128, 520, dropout=dropout)  # A rank that equals N.
    function, exact = on_quantised(function_of(command), "int4", inputs)
    with in_memory(load(command), 256 * 128 * 2, first=False):
        assert_right(function, inputs, ["weight"], F.silu, exact)


@pytest.mark.slow
@DROPOUT
def test_second_derivatives(dropout):
    inputs = lora_inputs(5, 8, 12, 3, FP32, dropout)

    def penalty(function, change=torch.Tensor.detach):
        leaves = {name: change(x).requires_grad_() for name, x in inputs.items()}
        total = function(**leaves, scaling=SCALING).square().sum()
        grads = torch.autograd.grad(total, [*leaves.values()], create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in grads[:4]), [*leaves.values()])

    del inputs["bias"]
    exact = penalty(by_torch, torch.Tensor.double)
    sizes = penalty(by_torch, lambda x: x.double().abs())
    for found in zip(penalty(function_of(ANY_DTYPE)), penalty(by_torch), exact, sizes, strict=True):
        assert_within_bound(*found[:3], found[3].detach())


@pytest.mark.gpu
@DROPOUT
def test_a_real_layer_as_planned(dropout):
    assert_right(function_of(), lora_inputs((4, 1100), 2048, 1024, dropout=dropout), ["weight"])
