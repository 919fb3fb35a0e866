"""A layer with an adapter refuses bad calls, does no needless work, and agrees with peft."""

import copy

import pytest
import torch
from adapters import LORA, by_torch, function_of, lora_inputs
from groups import step
from paths import COPY, forced_gradients, launches
from quantised_weights import quantised_weight
from support import DEVICE, ON_GPU, assert_within_bound, load, randn, slow
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

BF16, M, N, K, R = torch.bfloat16, 40, 72, 80, 16


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name, change, error, message",
    [
        ("lora_a", lambda x: x.T, RuntimeError, r"lora_a must be \(80, 80\), got \(80, 16\)"),
        ("lora_a", lambda x: x[:0], RuntimeError, "r > 0"),
        ("lora_a", lambda x: x[0], RuntimeError, r"lora_a must be \(r, K\)"),
        ("lora_a", torch.Tensor.float, RuntimeError, "lora_a must be torch.bfloat16.*autocast"),
        ("lora_a", lambda x: None, TypeError, "lora_a must be a dense Tensor"),
        ("lora_b", lambda x: x[:, 1:], RuntimeError, r"lora_b must be \(72, 16\), got \(72, 15\)"),
        ("lora_b", torch.Tensor.float, RuntimeError, "lora_b must be torch.bfloat16"),
        ("lora_b", lambda x: x.to("meta"), RuntimeError, "lora_b must be on"),
        ("lora_input", lambda x: x[0], RuntimeError, r"lora_input must be \(2, 20, 80\)"),
        ("weight", lambda x: x[:, 1:], RuntimeError, r"\(\.\.\., K\) and \(N, K\)"),
        ("bias", lambda x: x[1:], RuntimeError, "bias must broadcast"),
        ("scaling", lambda x: "2", TypeError, "scaling must be a number"),
    ],
)
def test_a_bad_call_is_refused_before_any_launch(name, change, error, message):
    given = lora_inputs(dropout=True)
    with launches(load(LORA)) as launched, pytest.raises(error, match=message):
        function_of()(**given | {name: change(given.get(name))})
    assert not launched


@pytest.mark.parametrize(
    "trained, dropout, full, by_n, by_k",
    [
        ("", False, 1, 1, 1),
        ("lora_b", False, 1, 2, 1),
        ("lora_a lora_b", False, 1, 3, 2),
        ("input lora_a lora_b", False, 2, 3, 3),
        ("input weight", False, 3, 2, 2),
        ("input", True, 2, 1, 1),
        ("lora_input", True, 1, 2, 2),
    ],
)
def test_only_the_products_that_are_needed_run(trained, dropout, full, by_n, by_k):
    function, inputs = function_of(), lora_inputs(dropout=dropout)
    with FlopCounterMode(display=False) as counter:
        step(function, inputs, frozen=set(inputs) - set(trained.split()))
    assert counter.get_total_flops() == 2 * M * (full * N * K + by_n * N * R + by_k * K * R)


def test_the_thin_products_are_laid_out_so_that_nothing_is_copied():
    inputs = lora_inputs(136)
    leaves = [inputs[name].requires_grad_() for name in ("input", "lora_a", "lora_b")]
    with forced_gradients(load(LORA), "tma") as launched:
        result = function_of()(**inputs, scaling=2.0)
        grads = torch.autograd.grad(result, leaves, torch.ones_like(result))
    assert len(launched) == 6 and COPY not in {launch.kernel for launch in launched}
    assert [x.stride() for x in grads] == [x.stride() for x in leaves]


def test_backward_keeps_no_result_and_no_wide_weight():
    inputs, kept = lora_inputs(k=128), []
    weight, scale, _ = quantised_weight("int4", 128, N, 128)
    leaves = {name: x.requires_grad_() for name, x in inputs.items()}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        function_of(f"{LORA} --weights int4")(**leaves | {"weight": weight, "scale": scale})
    assert kept and not {M * N, N * 128} & {x.numel() for x in kept}


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [0, 0.25])
def test_under_autocast_it_is_as_accurate_as_peft(dropout):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=12, lora_alpha=20, lora_dropout=dropout, target_modules=["0"], init_lora_weights=False
    )
    base = nn.Sequential(nn.Linear(K, N, device=DEVICE, dtype=BF16))
    layer = peft.get_peft_model(base, config).base_model.model[0]
    x, grad, mask = randn(M, K), randn(M, N), (randn(M, K) > -0.67) * 2.0
    assert layer.lora_A.default.weight.dtype == torch.float32
    if dropout:  # The same mask in any dtype.
        layer.lora_dropout.default.forward = lambda x: x * mask.to(x.dtype)

    def ours(x):
        a, b = layer.lora_A.default.weight, layer.lora_B.default.weight
        dropped, scaling = layer.lora_dropout.default(x), layer.scaling["default"]
        return function_of()(x, layer.weight, a, b, layer.bias, scaling=scaling, lora_input=dropped)

    def run(function, holder, x):
        with torch.autocast(DEVICE, BF16):
            result = function(x := x.detach().requires_grad_())
        trained = [x, *(each for each in holder.parameters() if each.requires_grad)]
        return result, *torch.autograd.grad(result, trained, grad.to(result.dtype))

    exact = copy.deepcopy(layer).double()
    runs = run(ours, layer, x), run(layer, layer, x), run(exact, exact, x.double())
    for found in zip(*runs, strict=True):
        assert_within_bound(*found)


@pytest.mark.slow
def test_autocast_leaves_the_adapter_alone_where_out_dtype_spares_the_input():
    function, inputs = function_of(f"{LORA} --dtype any"), lora_inputs(dtype=torch.float32)
    with torch.autocast(DEVICE, BF16):
        found = function(**inputs, out_dtype=torch.float32)
    assert_same(found, function(**inputs))


@pytest.mark.parametrize("dropout", [False, *slow(True)])
@pytest.mark.parametrize("command", [LORA, *slow(f"{LORA} --activation gelu")])
def test_it_compiles_whole_with_a_dynamic_number_of_rows(command, dropout):
    function, inputs = function_of(command), lora_inputs(dropout=dropout)
    backend = "inductor" if ON_GPU else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    options = {"frozen": ["weight", "bias"], "scaling": 2.0}
    assert_same(step(compiled, inputs, **options), step(function, inputs, **options))


@pytest.mark.slow
def test_checkpointing_and_torch_func_give_the_same_gradients():
    function, inputs = function_of(), lora_inputs()
    del inputs["bias"]
    wanted = step(function, inputs, grad := randn(2, 20, N))
    found = step(lambda **given: checkpoint(function, **given, use_reentrant=False), inputs, grad)
    assert_same(found, wanted)
    result, pull = torch.func.vjp(lambda given: function(**given), inputs)
    assert_same({"result": result, **pull(grad)[0]}, wanted)


@pytest.mark.slow
def test_cpu_tensors_go_through_torch():
    inputs = {name: x.cpu() for name, x in lora_inputs(dropout=True).items()}
    function = function_of(f"{LORA} --cpu torch")
    assert_same(step(function, inputs, scaling=0.3), step(by_torch, inputs, scaling=0.3))


@pytest.mark.slow
def test_without_backward_a_gradient_is_refused():
    function, inputs = function_of(f"{LORA} --no-backward"), lora_inputs()
    assert_same(function(**inputs), function_of()(**inputs))
    with pytest.raises(RuntimeError, match="--no-backward"):
        function(**inputs | {"lora_b": inputs["lora_b"].requires_grad_()})


@pytest.mark.gpu
def test_a_step_runs_in_a_cuda_graph():
    inputs, grad = lora_inputs(512, 512, 512), randn(512, 512)
    wanted = step(function_of(), inputs, grad, ["bias"])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(function_of(), inputs, grad, ["bias"])
    graph.replay()
    assert_same(found, wanted)
