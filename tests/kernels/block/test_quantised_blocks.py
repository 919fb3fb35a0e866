"""mlp and qkv on quantised weights give the results of the weights that those stand for."""

import pytest
import torch
from blocks import (
    BF16,
    assert_right,
    layer_arguments,
    mlp_arguments,
    mlp_by_torch,
    packed_arguments,
    packed_by_torch,
    projection_by_torch,
    qkv_arguments,
    qkv_by_torch,
    tables,
    vectors,
)
from paths import launches
from quantised_weights import FINEST, quantised_weight
from support import DEVICE, load, randn, slow
from torch.utils.flop_counter import FlopCounterMode

MLP_LAYERS, QKV_LAYERS = ("gate_", "up_", "down_"), ("q_", "k_", "v_")
EACH_PATH = pytest.mark.parametrize("rows", [5, 260], ids=["apart", "widened"])


def quantise(kind, given, prefixes):
    """Takes these layers' weights out of `given`. Returns the op's arguments, and torch's."""
    stored, wide = {}, {}
    for prefix in prefixes:
        n, k = given.pop(f"{prefix}weight").shape
        weight, scale, exact = quantised_weight(kind, FINEST[kind], n, k)
        stored |= {f"{prefix}weight": weight, f"{prefix}scale": scale}
        wide[f"{prefix}weight"] = exact
    return stored, wide


def check(function, by_torch, kind, given, prefixes):
    stored, wide = quantise(kind, given, prefixes)

    def with_wide(**given):
        return by_torch(**given, **{name: x.to(given["input"].dtype) for name, x in wide.items()})

    assert_right(lambda **given: function(**given, **stored), with_wide, given)


def llamas_mlp(rows, **options):
    given = mlp_arguments(lead=(rows,), hidden=128, inner=128, **options)
    x = given["input"]
    return given | vectors(128, x.dtype, "norm_weight") | {"residual": x}


@EACH_PATH
@pytest.mark.parametrize("kind", ["nf4", *slow("int4", "int8", "fp8")])
def test_mlp_with_biases_and_adapters(kind, rows):
    function = getattr(load(f"mlp --weights {kind} --lora"), f"mlp_{kind}_lora")
    check(function, mlp_by_torch, kind, llamas_mlp(rows, bias=True, ranks=(8, 0, 4)), MLP_LAYERS)


@EACH_PATH
@pytest.mark.parametrize("layers", ["up_", *slow("gate_ down_", "")])
def test_layers_with_no_scale_are_wide_and_train(layers, rows):
    prefixes = layers.split()
    check(load("mlp --weights nf4").mlp_nf4, mlp_by_torch, "nf4", llamas_mlp(rows), prefixes)


@EACH_PATH
def test_mlp_with_no_gate(rows):
    given = llamas_mlp(rows) | {"up_weight": None}
    check(load("mlp --weights nf4").mlp_nf4, mlp_by_torch, "nf4", given, ("gate_", "down_"))


@pytest.mark.slow
def test_float32():
    given = llamas_mlp(5, dtype=torch.float32)
    check(load("mlp --weights nf4 --dtype any").mlp_nf4, mlp_by_torch, "nf4", given, MLP_LAYERS)


@EACH_PATH
@pytest.mark.parametrize("kind", ["int4", *slow("nf4", "fp8")])
def test_qkv_and_its_projection(kind, rows):
    module = load(f"qkv --weights {kind} --lora")
    given = qkv_arguments(1, rows, 128, heads=(2, 1), bias=True, ranks=(4, 0, 8))
    given |= tables(1, rows, 32) | vectors(128, BF16, "norm_weight")
    check(getattr(module, f"qkv_{kind}_lora"), qkv_by_torch, kind, given, QKV_LAYERS)
    given = {"input": randn(rows, 128), "residual": randn(rows, 72)}
    given |= layer_arguments("", 72, 128, BF16, rank=4)
    check(getattr(module, f"qkv_{kind}_lora_projection"), projection_by_torch, kind, given, [""])


@EACH_PATH
@pytest.mark.parametrize("kind", ["int4", *slow("nf4", "fp8")])
def test_one_weight_for_q_k_and_v(kind, rows):
    module = load(f"qkv --weights {kind} --lora")
    given = packed_arguments((rows,), 128, rank=4) | vectors(128, BF16, "norm_weight")
    check(getattr(module, f"qkv_{kind}_lora_packed"), packed_by_torch, kind, given, ["qkv_"])


def test_a_float32_residual_under_autocast():
    module, given = load("mlp --weights nf4"), llamas_mlp(5, dtype=torch.float32)
    stored, wide = quantise("nf4", given, MLP_LAYERS)
    with torch.autocast(DEVICE, BF16):
        found, wanted = module.mlp_nf4(**given, **stored), module._in_torch(**given, **stored)
    assert found.dtype == wanted.dtype == torch.float32
    assert (found - wanted).norm() <= 2**-7 * wanted.norm()


def test_few_rows_widen_nothing_in_memory():
    module, given = load("mlp --weights nf4"), llamas_mlp(5)
    stored, _ = quantise("nf4", given, MLP_LAYERS)
    with launches(module, run=False) as launched:
        module.mlp_nf4(**given, **stored)
    assert launched and not [each for each in launched if "widen" in each.kernel]


def test_it_compiles_and_counts_the_flops_of_wide_weights():
    function, given = load("mlp --weights nf4").mlp_nf4, llamas_mlp(5)
    stored, _ = quantise("nf4", given, MLP_LAYERS)
    x = given["input"].requires_grad_()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    results = [each(**given, **stored) for each in (function, compiled)]
    assert torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in results))
    with FlopCounterMode(display=False) as counter:
        function(**given, **stored).sum().backward()
    assert counter.get_total_flops() == 2 * 3 * 2 * 5 * 128 * 128


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda stored: {"up_scale": None}, "up_weight is quantised, and needs its scale"),
        (lambda stored: {"up_scale": stored["up_scale"][1:]}, "mlp_nf4: up_scale must be"),
        (lambda stored: {"up_weight": stored["up_weight"].int()}, "up_weight must be torch.uint8"),
        (lambda stored: {"up_scale": stored["up_scale"].requires_grad_()}, "get no gradient"),
    ],
)
def test_refusals(change, message):
    given = llamas_mlp(5)
    stored, _ = quantise("nf4", given, MLP_LAYERS)
    with pytest.raises(RuntimeError, match=message):
        load("mlp --weights nf4").mlp_nf4(**given, **stored | change(stored))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 40, 200, 1100])
@pytest.mark.parametrize("kind", ["nf4", "int4", "fp8"])
def test_a_real_mlp_as_planned_and_replayed(kind, rows):
    function = getattr(load(f"mlp --weights {kind} --lora"), f"mlp_{kind}_lora")
    for _ in range(3):  # The third call of a layout may be a replay.
        given = mlp_arguments(lead=(rows,), hidden=1024, inner=2816, ranks=(16, 16, 16))
        check(function, mlp_by_torch, kind, given | {"residual": given["input"]}, MLP_LAYERS)
