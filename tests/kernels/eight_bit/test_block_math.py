"""mlp and qkv with --math are as near to the wide results as their references are."""

from functools import partial

import pytest
import torch
from blocks import (
    BF16,
    layer_arguments,
    mlp_arguments,
    mlp_by_torch,
    packed_arguments,
    packed_by_torch,
    projection_by_torch,
    qkv_arguments,
    qkv_by_torch,
    step,
    tables,
    vectors,
)
from eight_bits import (
    EACH_MATH,
    EACH_MATH_AND_TILE,
    MOST_ERROR,
    assert_as_good_as_its_reference,
    relative_error,
)
from paths import WIDEN, launches, pinned_bytes, poisoned
from quantised_weights import quantised_weight
from support import DEVICE, load, randn, slow

from kgen.spec.flags import parse_command

BY_TORCH = {"mlp": mlp_by_torch, "qkv": qkv_by_torch}
WEIGHTS = {"mlp": ("gate_", "up_", "down_"), "qkv": ("q_", "k_", "v_")}


def check(command, given, frozen=(), wide=None, **stored):
    """`wide` go to torch alone, such as the weights that the `stored` tensors stand for."""
    spec, module = parse_command(command), load(command)
    by_torch = partial(BY_TORCH[spec.op.name], **wide or {})
    with poisoned(module):
        errors = assert_as_good_as_its_reference(
            module, spec.function, by_torch, given, frozen, **stored
        )
    # A gradient has passed through up to four products.
    assert max(errors.values()) < 2.5 * MOST_ERROR[spec.math.name]


def llamas_mlp(**options):
    given = mlp_arguments(**options)
    x = given["input"]
    return given | vectors(x.shape[-1], x.dtype, "norm_weight") | {"residual": x}


def llamas_qkv(**options):
    given = qkv_arguments(**options)
    x = given["input"]
    return given | vectors(x.shape[-1], x.dtype, "norm_weight") | tables(*x.shape[:2], 32)


@EACH_MATH
def test_mlp(math):
    check(f"mlp --math {math}", llamas_mlp())


@EACH_MATH
def test_qkv(math):
    check(f"qkv --math {math}", llamas_qkv(bias=True) | vectors(32, BF16, "q_norm_weight"))


@pytest.mark.parametrize("rank", [0, 8])
def test_the_projection(rank):
    given = {"input": randn(2, 9, 96), "residual": randn(2, 9, 48)}
    given |= layer_arguments("", 48, 96, BF16, bias=True, rank=rank)
    module = load("qkv --math int8 --lora")
    assert_as_good_as_its_reference(module, "qkv_lora_projection", projection_by_torch, given)


@pytest.mark.parametrize("rank", [0, 8])
def test_one_weight_for_q_k_and_v(rank):
    given = packed_arguments(rank=rank) | vectors(48, BF16, "norm_weight")
    module = load("qkv --math int8 --lora")
    assert_as_good_as_its_reference(module, "qkv_lora_packed", packed_by_torch, given)


@pytest.mark.slow
def test_a_k_that_is_summed_in_parts():
    k = 2**15 + 200
    given = {"input": randn(3, k)} | layer_arguments("", 24, k, BF16, bias=True, rank=8)
    module, frozen = load("qkv --math fp8 --lora"), given.keys()
    assert_as_good_as_its_reference(
        module, "qkv_lora_projection", projection_by_torch, given, frozen
    )


@pytest.mark.slow
@EACH_MATH_AND_TILE
def test_each_tile(math, tile):
    command, ranks = f"mlp --math {math} --lora", (0, 0, 0) if tile.persistent else (8, 16, 4)
    with pinned_bytes(load(command), tile):
        check(command, llamas_mlp(lead=(136,), hidden=272, inner=200, ranks=ranks))


@pytest.mark.parametrize("gated", [True, False])
def test_biases_layer_norms_and_adapters_on_some_layers(gated):
    names = "norm_bias", "post_norm_weight", "post_norm_bias"
    given = llamas_mlp(bias=True, ranks=(8, 0, 4)) | vectors(48, BF16, *names)
    if not gated:
        given["up_weight"] = None
        del given["up_bias"]
    check("mlp --math int8 --lora", given | {"centered": True, "scaling": 2.0})


@pytest.mark.parametrize("op", BY_TORCH)
def test_adapters_with_dropout_on_frozen_weights(op):
    given = (llamas_mlp if op == "mlp" else llamas_qkv)(ranks=(8, 16, 24))
    frozen = [f"{prefix}weight" for prefix in WEIGHTS[op]]
    # On a GPU, the mask that a seed gives depends on the dtype.
    check(f"{op} --math int8 --lora", given | {"dropout": 0.25}, frozen, {"mask_dtype": BF16})


@pytest.mark.parametrize("factor", [64, 1 / 64, 0])
@pytest.mark.parametrize("op", BY_TORCH)
def test_layers_of_very_different_sizes_share_a_scale_in_backward(op, factor):
    """Each layer counts as much as before, since what follows it undoes its factor."""
    if op == "mlp":
        given = mlp_arguments(hidden=128, inner=200)
        given["up_weight"] *= factor
        given["down_weight"] /= factor or 1
    else:
        given = qkv_arguments(hidden=128) | vectors(32, BF16, "k_norm_weight")
        given["k_weight" if factor else "v_weight"] *= factor
    ours, grad = step(getattr(load(f"{op} --math int8"), op), given)
    exact, _ = step(BY_TORCH[op], given, grad, dtype=torch.float64)
    error = (ours["input"] - exact["input"]).norm()
    assert error <= 1.5 * MOST_ERROR["int8"] * exact["input"].norm()


def test_no_norm_and_odd_sizes_and_strides():
    given = mlp_arguments(lead=(3, 1, 23), hidden=77, inner=131)
    given["up_weight"] = given["up_weight"].T.contiguous().T
    check("mlp --math int8", given)


def test_no_rows():
    found, _ = step(load("mlp --math int8").mlp, llamas_mlp(lead=(0,)))
    assert found["result 0"].shape == (0, 48)
    assert not found["gate_weight"].any()


@pytest.mark.parametrize("dtype", [torch.float16, *slow(torch.float32)])
def test_each_dtype(dtype):
    check("mlp --math int8 --lora --dtype any", llamas_mlp(dtype=dtype, ranks=(8, 0, 4)))


def test_the_norm_quantises_its_own_result():
    module = load("mlp --math int8")
    with launches(module) as launched:
        module.mlp(**llamas_mlp())
    rows = "_quantise_rows_kernel"
    kernels = [x.kernel for x in launched if x.kernel.startswith(("_quantise", "_norm"))]
    assert kernels == ["_quantise_normed_kernel", rows, rows, rows]  # Two weights, and `middle`.


def test_a_weight_that_changes_through_data_is_used():
    function, given = load("mlp --math int8").mlp, mlp_arguments()
    for _ in range(3):  # On a GPU, the last call is a replay.
        before = function(**given)
    given["down_weight"].data.neg_()
    assert torch.equal(function(**given), -before)


def test_a_float32_residual_under_autocast():
    function, given = load("mlp --math int8").mlp, llamas_mlp(dtype=torch.float32)
    with torch.autocast(DEVICE, BF16):
        ours, grad = step(function, given)
    exact, _ = step(mlp_by_torch, given, grad, dtype=torch.float64)
    assert {x.dtype for x in ours.values()} == {torch.float32}
    assert max(relative_error(ours[name], x) for name, x in exact.items()) < 0.05


@pytest.mark.parametrize(
    "op, kind, scales",
    [
        ("mlp", "int8", "row"),
        ("qkv", "fp8", "tensor"),
        ("mlp", "fp8", "block"),
        *slow(("qkv", "int8", "row"), ("qkv", "int8", 128), ("mlp", "fp8", "row")),
    ],
)
def test_stored_weights(op, kind, scales):
    make = partial(llamas_mlp, inner=256) if op == "mlp" else llamas_qkv
    given, stored, wide = make(hidden=256, ranks=(8, 0, 4)), {}, {}
    for prefix in WEIGHTS[op]:
        weight, scale, exact = quantised_weight(kind, scales, *given.pop(f"{prefix}weight").shape)
        stored |= {f"{prefix}weight": weight, f"{prefix}scale": scale}
        wide[f"{prefix}weight"] = exact.double()
    command = f"{op} --weights {kind} --math {kind} --lora"
    check(command, given, wide=wide, **stored)
    with launches(module := load(command)) as launched:
        getattr(module, parse_command(command).function)(**given, **stored)
    assert (WIDEN in [x.kernel for x in launched]) == (scales not in ("row", "tensor"))


@pytest.mark.parametrize("order", [1, -1], ids=["gate first", "up first"])
def test_a_stored_pair_in_either_order_in_memory(order):
    given = llamas_mlp(hidden=128, inner=128, bias=True, ranks=(8, 4, 0))
    weight, scale, exact = quantised_weight("int8", "row", 256, 128)
    stored, wide = {}, {}
    for prefix, rows in zip(("gate_", "up_")[::order], (slice(128), slice(128, 256)), strict=True):
        del given[f"{prefix}weight"]
        stored |= {f"{prefix}weight": weight[rows], f"{prefix}scale": scale[rows]}
        wide[f"{prefix}weight"] = exact[rows].double()
    check("mlp --weights int8 --math int8 --lora", given, wide=wide, **stored)


def test_it_compiles():
    function = load("mlp --math int8 --lora").mlp_lora
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    given = llamas_mlp(ranks=(8, 8, 8))
    eager, grad = step(function, given)
    found, _ = step(compiled, given, grad)
    assert all(torch.equal(found[name], x) for name, x in eager.items())
