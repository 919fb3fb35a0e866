"""linear_cross_entropy takes the calls of F.linear_cross_entropy, and refuses its bad labels."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from losses import ANY_DTYPE, CAPPED, LOSS, TENSORS, assert_right, loss_inputs, loss_of, step
from support import DEVICE, ON_GPU, load, randn, run_script, slow
from torch.utils.flop_counter import FlopCounterMode

M, N, K = 24, 70, 16
FP32 = torch.float32
# torch's float32 is no exact value, and both sides sum dozens of terms of up to 10.
assert_close = partial(torch.testing.assert_close, rtol=2e-5, atol=5e-5)
on_the_cpu = pytest.mark.skipif(ON_GPU, reason="it would end this process's use of the GPU")


def torchs(input, linear_weight, target, linear_bias=None, ignore_index=None, **options):
    """F.linear_cross_entropy, or what it is said to equal where torch is too old to have it."""
    if function := getattr(F, "linear_cross_entropy", None):
        options |= {"linear_bias": linear_bias, "ignore_index": ignore_index}
        return function(input, linear_weight, target, **options)
    bias = None if linear_bias is None else linear_bias.flatten()
    logits = F.linear(input, linear_weight.flatten(0, -2), bias)
    logits = logits.unflatten(-1, linear_weight.shape[:-1])
    ignore_index = -100 if ignore_index is None else ignore_index
    return F.cross_entropy(logits, target, ignore_index=ignore_index, **options)


def call_of(tokens=(M,), further=(), probabilities=False):
    inputs = {
        "input": randn(*tokens, K, dtype=FP32),
        "linear_weight": randn(N, *further, K, dtype=FP32) / 2,
        "linear_bias": randn(N, *further, dtype=FP32),
    }
    if probabilities:
        return inputs | {"target": randn(*tokens, N, *further, dtype=FP32).softmax(len(tokens))}
    return inputs | {"target": torch.randint(N, (*tokens, *further)).to(DEVICE)}


def assert_as_torchs(function, inputs, **options):
    assert_close(step(function, inputs, **options), step(torchs, inputs, **options))


@pytest.mark.parametrize("reduction", ["mean", "none", *slow("sum")])
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted and smoothed"])
@pytest.mark.parametrize(
    "form",
    [
        {},
        {"tokens": ()},
        {"probabilities": True},
        {"further": (3,)},
        *slow({"tokens": (), "probabilities": True}, {"further": (2, 3), "probabilities": True}),
    ],
    ids=str,
)
def test_each_form_of_call(form, weighted, reduction):
    options = {"weight": None, "ignore_index": None, "reduction": reduction}
    if weighted:
        options |= {"weight": torch.rand(N).to(DEVICE), "label_smoothing": 0.1}
    assert_as_torchs(loss_of(ANY_DTYPE), call_of(**form), **options)


def test_an_ignore_index_of_none_is_minus_100():
    inputs = call_of()
    inputs["target"][::3] = -100
    assert_as_torchs(loss_of(ANY_DTYPE), inputs, ignore_index=None)


def test_targets_of_uint8():
    inputs = call_of()
    wanted = step(loss_of(ANY_DTYPE), inputs)
    found = step(loss_of(ANY_DTYPE), inputs | {"target": inputs["target"].to(torch.uint8)})
    assert_close(found, wanted)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs torch 2.13")
def test_torchs_options_for_chunks():
    options = torch.nn.LinearCrossEntropyOptions()
    assert_as_torchs(partial(loss_of(ANY_DTYPE), options=options), call_of())


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_flat_target_with_an_input_of_three_dimensions(reduction):
    inputs = loss_inputs(M, N, K)
    found = assert_right(loss_of(), inputs, reduction=reduction)["loss"]
    inputs["input"] = inputs["input"].view(2, -1, K)
    assert torch.equal(step(loss_of(), inputs, reduction=reduction)["loss"], found)


@pytest.mark.parametrize("probabilities", [False, True])
def test_a_float32_bias(probabilities):
    inputs = call_of(probabilities=probabilities)
    inputs |= {name: inputs[name].bfloat16() for name in TENSORS[:2]}
    wide = inputs | {name: inputs[name].float() for name in TENSORS[:2]}
    found, wanted = step(loss_of(), inputs), step(torchs, wide)
    assert_close(found["loss"], wanted["loss"])
    assert found["linear_bias"].dtype == FP32
    error = (found["linear_bias"] - wanted["linear_bias"]).norm()
    assert error < 2**-8 * wanted["linear_bias"].norm()


def test_probabilities_get_a_gradient_and_their_products_are_the_modules_own():
    inputs = call_of(probabilities=True)
    leaves = [x.requires_grad_() for x in inputs.values()]
    loss = loss_of(ANY_DTYPE)  # A counter knows only the ops that were imported before it.
    with FlopCounterMode(display=False) as counter:
        found = torch.autograd.grad(loss(**inputs), leaves)
    assert_close(found, torch.autograd.grad(torchs(**inputs), leaves))
    own = load(ANY_DTYPE).PRODUCT_OPS[-1].overloadpacket
    assert counter.get_flop_counts()["Global"] == {own: 6 * M * N * K}


@pytest.mark.slow
def test_probabilities_with_a_soft_cap_and_without_backward():
    inputs = call_of(probabilities=True)
    logits = 3 * torch.tanh(F.linear(*(inputs[name] for name in TENSORS)) / 3)
    found = loss_of(f"{CAPPED} --no-backward")(**inputs, cap=3.0)
    assert_close(found, F.cross_entropy(logits, inputs["target"]))


@pytest.mark.slow
@pytest.mark.parametrize("probabilities", [False, True])
def test_class_weights_and_probabilities_compile_to_one_graph(probabilities):
    torch.compiler.reset()
    compiled = torch.compile(loss_of(ANY_DTYPE), fullgraph=True, backend="aot_eager")
    options = {"weight": torch.rand(N).to(DEVICE), "label_smoothing": 0.1}
    assert_as_torchs(compiled, call_of(probabilities=probabilities), **options)


@on_the_cpu
@pytest.mark.parametrize("bad", [N, -1, -100, 2**32, -(2**40)])
@pytest.mark.parametrize("frozen", [(), TENSORS], ids=["training", "inference"])
def test_a_label_outside_the_vocabulary_is_an_error(bad, frozen):
    inputs = loss_inputs(M, N, K)
    inputs["target"][[3, 17]] = torch.tensor([-5, bad])
    with pytest.raises(IndexError, match=f"^{LOSS}: .* 0 to {N - 1}. Target {bad} is out of"):
        step(loss_of(), inputs, frozen=frozen, ignore_index=-5)


@on_the_cpu
@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--cpu torch", "--no-backward"])
@pytest.mark.parametrize("weight", [None, torch.ones(N)], ids=["plain", "weighted"])
def test_that_holds_for_each_kind_of_module(flags, weight):
    inputs = loss_inputs(M, N, K)
    inputs["target"][17] = N
    with pytest.raises(IndexError, match=f"Target {N} is out of bounds"):
        loss_of(f"{LOSS} {flags}")(**inputs, weight=weight)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "compile", pytest.param("graph", marks=pytest.mark.gpu)])
def test_that_holds_in_a_later_call_and_makes_the_host_wait_for_no_gpu(mode):
    good, bad = run_script("script_bad_label.py", mode).partition("The good labels passed.")[1:]
    assert good
    assert ("device-side assert" if ON_GPU else "is out of bounds") in bad
