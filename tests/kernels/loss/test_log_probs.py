"""linear_log_probs gives torch's values and gradients."""

import pytest
import torch
import torch.nn.functional as F
from losses import TENSORS, loss_inputs, scratch_for
from support import assert_within_bound, load_function, randn, run_script
from torch.utils.flop_counter import FlopCounterMode

PLAIN = "linear_log_probs --dtype any"
CAPPED = f'{PLAIN} --name capped --epilogue "cap * tanh(x / cap)" --input cap:scalar'
FIELDS = "log_prob", "entropy", "argmax", "mean_logit", "log_sum_squares"


def by_torch(input, linear_weight, target, linear_bias=None, temperature=1, cap=None, **_):
    x = F.linear(input, linear_weight, linear_bias)
    x = x if x.dtype == torch.float64 else x.float()
    x = (x if cap is None else cap * torch.tanh(x / cap)) / temperature
    words = torch.distributions.Categorical(logits=x, validate_args=False)
    found = words.log_prob(target.clamp(min=0)), words.entropy(), x.argmax(-1), x.mean(-1)
    found += (words.probs.square().sum(-1).log(),)
    return [each.masked_fill(target == -100, 0) for each in found]


def step(function, inputs, upstream, frozen=(), dtype=None, **options):
    """`upstream` has the gradients of the first results."""
    own = {name: x.detach().to(dtype) for name, x in inputs.items() if name in TENSORS}
    leaves = {name: x.requires_grad_() for name, x in own.items() if name not in frozen}
    results = function(**inputs | own, **options)
    total = sum((x * grad).sum() for x, grad in zip(results, upstream, strict=False))
    grads = torch.autograd.grad(total, [*leaves.values()]) if upstream else ()
    found = dict(zip(FIELDS, (x.detach() for x in results), strict=True))
    return found | dict(zip(leaves, grads, strict=False))


def check(command, inputs, gradients=1, frozen=(), **options):
    upstream = [randn(*inputs["target"].shape, dtype=torch.float32) for _ in range(gradients)]
    ours = step(load_function(command), inputs, upstream, frozen, **options)
    torchs = step(by_torch, inputs, upstream, frozen, **options)
    exact = step(by_torch, inputs, upstream, frozen, torch.float64, **options)
    assert torch.equal(ours.pop("argmax"), exact["argmax"])
    largest_logit = F.linear(inputs["input"].abs(), inputs["linear_weight"].abs()).amax().double()
    for name, x in ours.items():
        size = exact[name].abs().amax() + largest_logit / options.get("temperature", 1)
        try:
            assert_within_bound(x, torchs[name], exact[name], size)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None
    return ours


def with_ignored(inputs):
    inputs["target"][1::3] = -100
    return inputs


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("gradients", [1, 2], ids=["log_prob", "and entropy"])
def test_values_and_gradients(dtype, gradients):
    check(PLAIN, with_ignored(loss_inputs(40, dtype=dtype)), gradients, temperature=0.7)


@pytest.mark.parametrize("frozen", [(), ("linear_weight", "linear_bias"), ("input",)])
def test_in_chunks(frozen):
    inputs = with_ignored(loss_inputs(40))
    check(PLAIN, inputs, 2, frozen, max_scratch=scratch_for(16, inputs))


def test_a_soft_cap_comes_before_the_temperature():
    check(CAPPED, with_ignored(loss_inputs(24)), 2, cap=3.0, temperature=0.5)


def test_a_peaked_distribution_and_words_of_no_probability():
    inputs = loss_inputs(24, 131, spread=30.0)
    inputs["target"][::2] = F.linear(inputs["input"], inputs["linear_weight"]).argmax(1)[::2]
    check(PLAIN, inputs, 2)
    inputs["linear_bias"][64:] = -torch.inf
    inputs["target"] %= 64
    found = step(load_function(PLAIN), inputs, [torch.ones((), device=inputs["target"].device)] * 2)
    assert all(x.isfinite().all() for name, x in found.items() if name != "mean_logit")
    assert not found["linear_weight"][64:].any()


def test_the_first_of_equal_logits_is_the_argmax():
    inputs = loss_inputs(3, 200, bias=False)
    inputs["linear_weight"].zero_()
    inputs["linear_bias"] = torch.zeros_like(inputs["linear_weight"][:, 0])
    inputs["linear_bias"][[70, 71, 190]] = 1
    inputs["target"] = inputs["target"].new_tensor([70, 190, 3])
    assert load_function(PLAIN)(**inputs).argmax.tolist() == [70, 70, 70]


@pytest.mark.parametrize("shape", [(2, 6), (0, 6)])
def test_the_results_are_shaped_like_the_target(shape):
    inputs = loss_inputs(shape[0] * shape[1])
    inputs |= {"input": inputs["input"].view(*shape, 48), "target": inputs["target"].view(shape)}
    found = step(load_function(PLAIN), inputs, [1.0, 1.0])
    assert {found[name].shape for name in FIELDS} == {shape}


def test_the_entropy_costs_products_only_if_it_is_differentiated():
    function, inputs, products = load_function(PLAIN), loss_inputs(8, bias=False), []
    for upstream in [1.0], [1.0, 1.0]:
        with FlopCounterMode(display=False) as counter:
            step(function, inputs, upstream)
        products.append(counter.get_total_flops() / (2 * 8 * 300 * 48))
    assert products == [3, 6]


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_call_is_one_graph(dynamic):
    torch.compiler.reset()
    function, inputs = load_function(PLAIN), with_ignored(loss_inputs(24, dtype=torch.float32))
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    found = [step(each, inputs, [1.0, 0.5]) for each in (function, compiled)]
    torch.testing.assert_close(*found)


def test_the_modules_own_reference_and_one_that_does_not_train():
    inputs = with_ignored(loss_inputs(8, dtype=torch.float32))
    on_cpu = {name: x.cpu() for name, x in inputs.items()}
    for command, given in ("--no-backward", inputs), ("--cpu torch", on_cpu):
        found = load_function(f"{PLAIN} {command}")(**given, temperature=2)
        torch.testing.assert_close([*found], by_torch(**given, temperature=2))


@pytest.mark.parametrize("temperature", [0, -1, float("nan")])
def test_a_wrong_temperature_is_refused(temperature):
    with pytest.raises(ValueError, match="temperature must be above 0"):
        load_function(PLAIN)(**loss_inputs(8), temperature=temperature)


@pytest.mark.slow
def test_a_head_that_is_sharded_over_the_vocabulary(tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    printed = run_script("loss/script_vocabulary_shards.py", tmp_path / "store", **hidden)
    assert printed.count("agrees") == 5
