"""A quantised layer refuses bad calls and is at home in torch, and `quantize` rounds to nearest."""

import pytest
import torch
from paths import launches
from quantised_weights import FINEST, FORMATS, function_of, module_of, quantised_weight
from support import DEVICE, DTYPES, assert_within_bound, randn, slow
from torch.utils.flop_counter import FlopCounterMode

BF16, FP16, FP32 = DTYPES.values()
EACH_FORMAT = pytest.mark.parametrize("kind", FORMATS)
# The root-mean-square error of rounding a normal weight, over the weight's own size.
ERRORS = {"fp8": 0.03, "int8": 0.01, "int4": 0.12}


def arguments(kind="int4", n=40, k=256):
    weight, scale, _ = quantised_weight(kind, FINEST[kind], n, k)
    return {"input": randn(6, k), "weight": weight, "scale": scale, "bias": randn(n)}


def step(function, given):
    leaves = {name: given[name].detach().requires_grad_() for name in ("input", "bias")}
    result = function(**given | leaves)
    return result, *torch.autograd.grad(result, [*leaves.values()], result.detach())


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    "kind, name, change, error, message",
    [
        ("int4", "scale", lambda x: x.T, RuntimeError, r"scale must be .*n=40.*got \(2, 40\)"),
        ("int4", "scale", lambda x: x.new_ones(40, 16), RuntimeError, "32, 64 or 128"),
        ("int4", "scale", lambda x: x.new_ones(40, 3), RuntimeError, "scale must be"),
        ("int4", "scale", lambda x: x.new_ones(1), RuntimeError, "scale must be"),
        ("int8", "scale", lambda x: x.new_ones(40, 4), RuntimeError, "K / 128"),
        ("int8", "scale", lambda x: x.new_ones(40), RuntimeError, r"got \(40,\)"),
        ("fp8", "scale", lambda x: x.new_ones(40, 2), RuntimeError, "ceil"),
        ("fp8", "scale", torch.Tensor.double, RuntimeError, "bfloat16, got torch.float64"),
        ("fp8", "scale", lambda x: None, TypeError, "scale must be a dense Tensor"),
        ("fp8", "scale", lambda x: x.to("meta"), RuntimeError, "scale must be on"),
        ("fp8", "scale", torch.Tensor.requires_grad_, RuntimeError, "get no gradient"),
        ("fp8", "weight", torch.Tensor.requires_grad_, RuntimeError, "get no gradient"),
        ("fp8", "weight", lambda x: x.view(torch.float8_e5m2), RuntimeError, "float8_e4m3fn"),
        ("int8", "weight", torch.Tensor.bfloat16, RuntimeError, "weight must be torch.int8"),
        ("int4", "weight", lambda x: x.view(torch.uint8), RuntimeError, r"\(N, K / 8\)"),
        ("int4", "input", lambda x: x[:, 8:], RuntimeError, r"\(N, K / 8\), got \(6, 248\)"),
        ("int4", "input", torch.Tensor.half, RuntimeError, "--weights int4 --dtype any"),
    ],
)
def test_a_bad_call_is_refused_before_any_launch(kind, name, change, error, message):
    module, given = module_of(kind), arguments(kind)
    with launches(module) as launched, pytest.raises(error, match=message):
        function_of(module)(**given | {name: change(given[name])})
    assert not launched


def test_a_group_that_does_not_divide_k_is_refused():
    weight, *_ = quantised_weight("int4", "row", 8, 192)
    with pytest.raises(RuntimeError, match="scale must be"):
        function_of(module_of("int4"))(randn(1, 192), weight, randn(8, 2))


def test_backward_keeps_the_weight_quantised():
    given, kept = arguments(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        function_of(module_of("int4"))(**given | {"input": given["input"].requires_grad_()})
    assert [x.data_ptr() for x in kept] == [given[name].data_ptr() for name in ("weight", "scale")]


def test_flops_are_those_of_the_wide_layer():
    function = function_of(module_of("int4"))  # A counter knows only the ops made before it.
    with FlopCounterMode(display=False) as counter:
        step(function, arguments())
    assert counter.get_total_flops() == 2 * 2 * 6 * 40 * 256


def test_autocast_casts_the_input_and_the_bias_alone():
    function, given = function_of(module_of("fp8")), arguments("fp8")
    given["scale"] = given["scale"].float() * 1.001
    with torch.autocast(DEVICE, BF16):
        found = function(**given | {name: given[name].float() for name in ("input", "bias")})
    assert_same(found, function(**given))


@pytest.mark.parametrize("kind", ["int4", *slow("fp8")])
def test_it_compiles_whole_with_a_dynamic_number_of_rows(kind):
    function, given = function_of(module_of(kind)), arguments(kind)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(step(compiled, given), step(function, given))


@pytest.mark.slow
def test_the_gradient_has_a_gradient():
    weight, scale, exact = quantised_weight("int8", "row", 24, 32)
    x, grad = randn(3, 32, requires_grad=True), randn(3, 24, requires_grad=True)
    result = function_of(module_of("int8"))(x, weight, scale)
    (d_x,) = torch.autograd.grad(result, x, grad, create_graph=True)
    (found,) = torch.autograd.grad(d_x, grad, x.detach())
    assert_within_bound(found, x @ exact.to(BF16).T, x.double() @ exact.T)


@pytest.mark.slow
def test_without_backward_a_gradient_is_refused():
    function, given = function_of(module_of("int4", flags="--no-backward")), arguments()
    assert_same(function(**given), function_of(module_of("int4"))(**given))
    with pytest.raises(RuntimeError, match="--no-backward"):
        step(function, given)


@pytest.mark.parametrize(
    "kind, layout", [("int4", 64), *slow(("fp8", "block"), ("int8", "tensor"))]
)
def test_cpu_tensors_go_through_torch(kind, layout):
    module = module_of(kind, flags="--cpu torch")
    weight, scale, exact = (x.cpu() for x in quantised_weight(kind, layout, 131, 192))
    x = randn(2, 3, 192).cpu()
    with launches(module) as launched:
        assert_same(function_of(module)(x, weight, scale), x @ exact.to(BF16).T)
    assert not launched


@pytest.mark.slow
def test_an_input_of_the_epilogue_may_have_any_name_on_the_cpu_too():
    inputs = " ".join(f"--input {name}:scalar" for name in ("n", "k", "height", "width"))
    module = module_of("int8", flags=f"--cpu torch --name f --epilogue x*n*k*height*width {inputs}")
    x, weight, scale = torch.ones(1, 8, dtype=BF16), torch.ones(2, 8).char(), torch.ones(1)
    assert module.f(x, weight, scale, n=3, k=5, height=2, width=0.25).tolist() == [[60, 60]]


@EACH_FORMAT
@pytest.mark.parametrize("dtype", [BF16, *slow(FP16)], ids=str)
def test_quantize_is_as_good_for_tiny_weights_and_keeps_a_row_of_zeros(kind, dtype):
    module, errors = module_of(kind, dtype), []
    for size in (1, 1e-4):
        wide = (randn(24, 128, dtype=FP32) * size).to(dtype)
        wide[3] = 0
        weight, scale = module.quantize(wide)
        eye = torch.eye(128, dtype=dtype, device=DEVICE)
        found = function_of(module)(eye, weight, scale, out_dtype=FP32).T
        assert not found[3].any()
        errors.append(((found - wide.float()).norm() / wide.float().norm()).item())
    assert max(errors) < ERRORS[kind] and errors[1] == pytest.approx(errors[0], rel=0.1)


@pytest.mark.parametrize(
    "kind, options, shape",
    [
        ("fp8", {}, (6, 1)),
        ("int8", {}, (6, 1)),
        ("int8", {"group_size": 128}, (6, 2)),
        ("int4", {}, (6, 2)),
        ("int4", {"group_size": 32}, (6, 8)),
        ("int4", {"group_size": None}, (6, 1)),
    ],
)
def test_quantize_takes_a_group_and_gives_plain_contiguous_tensors(kind, options, shape):
    wide = randn(256, 6, requires_grad=True).T
    weight, scale = module_of(kind).quantize(wide, **options)
    assert scale.shape == shape and weight.is_contiguous() and scale.is_contiguous()
    assert not (weight.requires_grad or scale.requires_grad)


@pytest.mark.parametrize(
    "weight, options, message",
    [
        (torch.ones(4, 192), {}, "divides k=192; got 128"),
        (torch.ones(4, 192), {"group_size": 48}, "one of 32, 64, 128"),
        (torch.ones(4, 12), {"group_size": None}, "a multiple of 8"),
        (torch.ones(128), {}, r"floats of \(N, K\)"),
        (torch.ones(4, 128, dtype=torch.int32), {}, "got torch.int32"),
    ],
)
def test_quantize_refuses(weight, options, message):
    with pytest.raises(ValueError, match=message):
        module_of("int4").quantize(weight, **options)
