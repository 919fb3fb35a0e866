"""mlp and qkv under torch's compilers, autocast and FLOP counter, and what they refuse."""

import pytest
import torch
from blocks import (
    BF16,
    mlp_arguments,
    mlp_by_torch,
    packed_arguments,
    packed_by_torch,
    qkv_arguments,
    qkv_by_torch,
    step,
    tables,
    vectors,
)
from support import DEVICE, load, load_function, randn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from kgen.runtime import tools


def of_mlp(dtype=BF16):
    given = mlp_arguments(dtype=dtype, ranks=(4, 0, 8)) | vectors(48, dtype, "norm_weight")
    return given | {"residual": given["input"]}


def of_qkv(dtype=BF16):
    given = qkv_arguments(dtype=dtype, ranks=(4, 0, 8)) | vectors(48, dtype, "norm_weight")
    return given | tables(1, 9, 32, dtype) | vectors(32, dtype, "q_norm_weight")


OPS = {"mlp --lora": (of_mlp, mlp_by_torch), "qkv --lora": (of_qkv, qkv_by_torch)}
each_op = pytest.mark.parametrize("command", OPS)


def assert_same_step(one, other, given):
    wanted, upstream = step(one, given)
    torch.testing.assert_close(step(other, given, upstream)[0], wanted, rtol=0, atol=0)


@pytest.mark.slow
@each_op
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_call_is_one_graph_with_the_same_bits(command, dynamic):
    torch.compiler.reset()
    function = load_function(command)
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_same_step(function, compiled, OPS[command][0]())


@each_op
def test_a_checkpointed_call_has_the_same_bits(command):
    function = load_function(command)

    def again(input, **others):  # It keeps the random state of its positional tensors' device.
        return checkpoint(function, input, use_reentrant=False, **others)

    assert_same_step(function, again, OPS[command][0]() | {"dropout": 0.25})


@pytest.mark.parametrize("ranks", [(0, 0, 0), (0, 4, 0), (4, 0, 4)])
@pytest.mark.parametrize("after, products", [(torch.clone, 0), (torch.sin, 1)])
def test_a_second_run_leaves_out_the_last_product_if_nothing_reads_it(ranks, after, products):
    given, module, widths = mlp_arguments(ranks=ranks), load("mlp --lora"), []

    def function(input, **others):
        return after(module.mlp_lora(input, **others))

    def again(input, **others):
        return checkpoint(function, input, use_reentrant=False, **others)

    def note(launch, args):
        named = dict(zip(launch.kernel.arg_names, args, strict=True))
        if (named.get("N"), named.get("K")) == (48, 80) and "STRIP" in named:
            widths.append(named["N"])

    assert_same_step(function, again, given)
    with tools._recording(module, note, run=True):
        step(again, given)
    assert len(widths) == 1 + products


@each_op
def test_autocast_gives_torchs_dtypes(command):
    (arguments, by_torch), function = OPS[command], load_function(command)
    given = arguments(torch.float32)
    with torch.autocast(given["input"].device.type, BF16):
        wanted, upstream = step(by_torch, given)
        found, _ = step(function, given, upstream)
    for name, x in wanted.items():
        assert found[name].dtype == x.dtype
        assert (found[name] - x).float().norm() < x.float().norm() / 50


def tall_calls():
    """Each has more rows than columns, and so casts its own weights."""
    fp32, norm = {"dtype": torch.float32}, vectors(48, torch.float32, "norm_weight")
    return {
        "mlp": (load("mlp").mlp, mlp_arguments((50,), bias=True, **fp32) | norm),
        "qkv": (load("qkv").qkv, qkv_arguments(length=25, bias=True, **fp32) | norm),
        "packed": (load("qkv").qkv_packed, packed_arguments((50,), **fp32) | norm),
    }


@pytest.mark.parametrize("name", ["mlp", "qkv", "packed"])
def test_a_tall_call_under_autocast_is_as_with_weights_that_were_cast(name):
    function, given = tall_calls()[name]
    weights = [key for key in given if key.endswith("weight") and key != "norm_weight"]

    def with_casts(**given):
        return function(**given | {key: given[key].to(BF16) for key in weights})

    def then_changed(**given):
        """As in torch, backward reads the cast, whatever has become of the weight."""
        copies = {key: given[key].clone() for key in weights}
        results = function(**given | copies)
        for copy in copies.values():
            copy.detach().zero_()
        return results

    with torch.autocast(DEVICE, BF16):
        wanted, upstream = step(with_casts, given)
        found, _ = step(function, given, upstream)
        assert_same_step(function, then_changed, given)
    for key in weights:  # Only their gradients are not rounded.
        assert not torch.equal(found[key], wanted[key])
        torch.testing.assert_close(found.pop(key).to(BF16), wanted.pop(key).to(BF16))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("command", ["mlp --lora", "mlp --lora --math int8"])
@pytest.mark.parametrize("hidden, up", [(48, True), (13, True), (48, False)])
def test_a_call_casts_weights_of_any_layout_also_in_a_checkpoint(command, hidden, up):
    given = mlp_arguments((50,), hidden, 21, torch.float32, ranks=(4, 0, 8))
    given["gate_weight"] = given["gate_weight"].T.contiguous().T
    given |= {} if up else {"up_weight": None}

    def again(input, **others):
        return checkpoint(load_function(command), input, use_reentrant=False, **others)

    with torch.autocast(DEVICE, BF16):
        wanted, upstream = step(mlp_by_torch, given)
        found, _ = step(again, given, upstream)
    for name, x in wanted.items():
        assert (found[name] - x).float().norm() < x.float().norm() / 20, name


def test_a_call_that_would_cast_its_weights_names_a_wrong_one():
    given = mlp_arguments((50,), dtype=torch.float32)
    given["up_weight"] = given["up_weight"][:, :40]
    with torch.autocast(DEVICE, BF16), pytest.raises(RuntimeError, match="up_weight must be"):
        step(load_function("mlp"), given)


@pytest.mark.parametrize("rows, shared", [(47, 3), (48, 0)])
def test_only_a_short_call_shares_autocasts_casts(monkeypatch, rows, shared):
    cached, einsum = [], torch.einsum
    monkeypatch.setattr(torch, "einsum", lambda *args: cached.append(args) or einsum(*args))
    with torch.autocast(DEVICE, BF16):
        given = mlp_arguments((rows,), dtype=torch.float32)
        step(load_function("mlp"), given | vectors(48, torch.float32, "norm_weight"))
    assert len(cached) == shared


@pytest.mark.slow
def test_a_packed_layer_compiles_and_counts_torchs_flops():
    torch.compiler.reset()
    function, given = load("qkv").qkv_packed, packed_arguments() | vectors(48, BF16, "norm_weight")

    def first(**given):
        return function(**given)[0]

    assert_same_step(first, torch.compile(first, fullgraph=True, backend="aot_eager"), given)
    counts = []
    for each in function, packed_by_torch:
        with FlopCounterMode(display=False) as counter:
            step(each, given)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@each_op
@pytest.mark.parametrize("frozen", [(), ("input", "norm_weight", "gate_weight", "k_weight")])
def test_flops_are_torchs(command, frozen):
    counts = []
    for function in load_function(command), OPS[command][1]:
        with FlopCounterMode(display=False) as counter:
            step(function, OPS[command][0](), frozen=frozen)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    "command, changes, message",
    [
        ("mlp --lora", {"up_weight": (80, 40)}, r"up_weight must be \(80, 48\), got \(80, 40\)"),
        ("mlp --lora", {"residual": (2, 48)}, r"residual must be \(2, 20, 48\)"),
        ("mlp --lora", {"post_norm_bias": (48,)}, "post_norm_bias needs a post_norm_weight"),
        ("mlp --lora", {"gate_lora_b": None}, "gate_lora_a and gate_lora_b must both be given"),
        ("qkv --lora", {"input": (18, 48)}, r"input must be \(B, S, H\)"),
        ("qkv --lora", {"head_dim": 48}, "head_dim must be an int"),
        ("qkv --lora", {"sin": None}, "cos and sin must both be given"),
        ("qkv --lora", {"cos": (1, 9, 34)}, "cos must have an even width"),
    ],
)
def test_a_wrong_argument_is_named(command, changes, message):
    given = OPS[command][0]()
    for name, value in changes.items():
        given[name] = randn(*value, dtype=BF16) if isinstance(value, tuple) else value
    with pytest.raises(RuntimeError, match=message):
        load_function(command)(**given)
