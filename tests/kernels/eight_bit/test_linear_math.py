"""linear with --math rounds as its reference says, and keeps wide what it should."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from blocks import BF16, layer_arguments, projection_by_torch, step
from eight_bits import (
    EACH_MATH,
    EACH_MATH_AND_TILE,
    MOST_ERROR,
    assert_as_good_as_its_reference,
    relative_error,
)
from paths import WIDEN, launches, pinned_bytes, poisoned, pretending
from quantised_weights import quantised_weight
from support import DEVICE, assert_within_bound, load, randn, slow

from kgen.spec.flags import parse_command

QUANTISERS = "_quantise_rows_kernel", "_quantise_columns_kernel"


def layer(lead=(2, 20), n=80, k=144, dtype=BF16, rank=0):
    return {"input": randn(*lead, k, dtype=dtype)} | layer_arguments("", n, k, dtype, True, rank)


def check(flags, given, by_torch=projection_by_torch, **fixed):
    command = f"linear {flags}"
    module, function = load(command), parse_command(command).function
    with poisoned(module):
        return assert_as_good_as_its_reference(module, function, by_torch, given, **fixed)


@EACH_MATH
def test_the_result_and_the_inputs_gradient_are_rounded_as_the_reference_says(math):
    """In float32, nothing but that rounding is left to see. fp8's sums lose a little more."""
    module, given = load(f"linear --math {math} --dtype fp32"), layer(dtype=BF16)
    given, grad = {name: x.float() for name, x in given.items()}, [randn(2, 20, 80).float()]
    ours, _ = step(module.linear, given, grad)
    rounded, _ = step(module._in_torch, given, grad)
    exact, _ = step(projection_by_torch, given, grad, dtype=torch.float64)
    for name in "result 0", "input":
        error = relative_error(ours[name], exact[name])
        assert MOST_ERROR[math] / 4 < error < MOST_ERROR[math]
        assert relative_error(ours[name], rounded[name]) < error / 4
    for name in "weight", "bias":
        assert relative_error(ours[name], exact[name]) < 1e-5


@EACH_MATH_AND_TILE
def test_each_tile(math, tile):
    with pinned_bytes(load(f"linear --math {math}"), tile):
        check(f"--math {math}", layer(lead=(200,), n=264, k=392))


@EACH_MATH
@pytest.mark.parametrize("lead, n, k", [((), 67, 13), ((1,), 130, 64), ((3, 1, 23), 65, 129)])
def test_odd_sizes(math, lead, n, k):
    check(f"--math {math}", layer(lead, n, k))


@pytest.mark.parametrize("lead, n, k", [((0,), 8, 16), ((4,), 0, 16), ((4,), 8, 0)])
def test_sizes_of_0(lead, n, k):
    given = {"input": randn(*lead, k), "weight": randn(n, k), "bias": randn(n)}
    grad = [randn(*lead, n).round()]
    ours, _ = step(load("linear --math int8").linear, given, grad)
    torchs, _ = step(projection_by_torch, given, grad)
    assert all(torch.equal(ours[name], x) for name, x in torchs.items())


@pytest.mark.parametrize("math", ["int8", *slow("fp8")])
def test_rows_that_a_program_cannot_hold(math):
    given = layer(lead=(3,), n=20, k=2**14 + 200)
    given["input"][:, -1] *= 30  # The largest value is in the part that is read twice.
    assert check(f"--math {math}", given, frozen=("input",))["result 0"] < MOST_ERROR[math]


@pytest.mark.parametrize("name", ["input", "weight"])
@pytest.mark.parametrize("layout", ["transposed", "sliced"])
def test_strides(name, layout):
    given = layer(lead=(70,))
    x = given[name]
    given[name] = x.T.contiguous().T if layout == "transposed" else x.repeat(1, 2)[:, 1::2]
    check("--math int8", given)


def test_the_gradient_of_a_sum_has_strides_of_0():
    module, given = load("linear --math int8"), layer()
    x = given.pop("input").requires_grad_()
    module.linear(x, **given).sum().backward()
    exact = given["weight"].double().sum(0).expand_as(x)
    assert relative_error(x.grad, exact) < MOST_ERROR["int8"]


def test_the_rotation_spreads_outliers():
    """Without it, a row's scale would leave the other values two bits."""
    given = layer(k=256)
    given["input"][..., 7], given["weight"][:, 7] = 100, 0
    del given["bias"]
    x, weight = given["input"].double(), given["weight"].double()
    unrotated = relative_error((x * 1.27).round() / 1.27 @ weight.T, x @ weight.T)
    assert check("--math int8", given)["result 0"] < unrotated / 3


@EACH_MATH
@pytest.mark.parametrize("odd", [torch.nan, torch.inf])
def test_a_row_of_zeros_gives_the_bias_and_one_that_is_not_finite_gives_nan(math, odd):
    given, function = layer(lead=(24,)), load(f"linear --math {math}").linear
    clean = function(**given)
    given["input"][3, 5], given["input"][7] = odd, 0
    found = function(**given)
    assert found[3].isnan().all()
    assert torch.equal(found[7], given["bias"])
    assert torch.equal(found[8:], clean[8:])


@EACH_MATH
def test_a_nan_in_a_weight_reaches_its_column_and_the_inputs_gradient(math):
    given = layer(lead=(24,))
    given["weight"][9, 2] = torch.nan
    found, _ = step(load(f"linear --math {math}").linear, given)
    assert found["result 0"].isnan().all(0).nonzero().tolist() == [[9]]
    assert found["input"].isnan().all(0).nonzero().tolist() == [[2]]


@EACH_MATH
@pytest.mark.parametrize("factor", [1e-33, 1e36])
def test_small_and_large_values(math, factor):
    given = layer()
    del given["bias"]
    given["input"] *= factor
    assert check(f"--math {math}", given, frozen=("weight",))["result 0"] < MOST_ERROR[math]


def test_a_weight_that_changes_through_data_is_used():
    function, given = load("linear --math int8").linear, layer()
    del given["bias"]
    before, grad = step(function, given, frozen=("weight",))
    given["weight"].data.mul_(-2)
    after, _ = step(function, given, grad, frozen=("weight",))
    assert all(torch.equal(after[name], -2 * x) for name, x in before.items())


@pytest.mark.parametrize("flags", ["--dtype fp16", *slow("--dtype any")])
def test_float16(flags):
    check(f"--math int8 {flags}", layer(dtype=torch.float16))


def test_an_activation():
    def by_torch(**given):
        return F.gelu(projection_by_torch(**given), approximate="tanh")

    check("--math fp8 --activation gelu_tanh", layer(), by_torch)


def test_autocast_gives_float32_gradients():
    module, given = load("linear --math int8"), layer(dtype=torch.float32)
    with torch.autocast(DEVICE, BF16):
        ours, grad = step(module.linear, given)
    exact, _ = step(projection_by_torch, given, grad, dtype=torch.float64)
    assert [x.dtype for x in ours.values()] == [BF16, *[torch.float32] * 3]
    assert max(relative_error(ours[name], x) for name, x in exact.items()) < MOST_ERROR["int8"]


@EACH_MATH
def test_adapters(math):
    check(f"--math {math} --lora", layer(rank=24) | {"scaling": 0.5}, frozen=("weight",))


@pytest.mark.parametrize("has_own_input", [False, True])
def test_an_adapter_stays_wide(has_own_input):
    """The weight is zero, so any rounding would be the adapter's."""
    given = layer(rank=8)
    given["weight"].zero_()
    function = load("linear --math fp8 --lora").linear_lora

    def ours(input, **others):
        return function(input, **others, lora_input=input * 1 if has_own_input else None)

    found, grad = step(ours, given, frozen=("weight",))
    torchs, _ = step(projection_by_torch, given, grad, ("weight",))
    exact, _ = step(projection_by_torch, given, grad, ("weight",), torch.float64)
    for name, x in exact.items():
        assert_within_bound(found[name], torchs[name], x, x.abs().max())


@pytest.mark.parametrize(
    "kind, scales, flags",
    [
        ("int8", "row", ""),
        ("int8", 128, ""),
        ("fp8", "tensor", "--lora"),
        *slow(("fp8", "block", "--lora"), ("fp8", "row", ""), ("int8", "tensor", "")),
    ],
)
def test_a_stored_weight_is_multiplied_as_it_is_if_its_scales_allow(kind, scales, flags):
    given = layer(n=136, k=256, rank=8 if flags else 0)
    weight, scale, exact = quantised_weight(kind, scales, *given.pop("weight").shape)
    flags = f"--weights {kind} --math {kind} {flags}"
    module, by_torch = load(f"linear {flags}"), partial(projection_by_torch, weight=exact.double())
    check(flags, given, by_torch, weight=weight, scale=scale)
    with launches(module) as launched:
        getattr(module, parse_command(f"linear {flags}").function)(
            **given, weight=weight, scale=scale
        )
    kernels = [launch.kernel for launch in launched]
    is_ready = scales in ("row", "tensor")
    assert (WIDEN in kernels) != is_ready
    assert sum(map(kernels.count, QUANTISERS)) == (1 if is_ready else 2)


def test_a_card_with_no_fp8_is_told_of_int8_before_any_launch():
    module = load("linear --math fp8")
    refused = pytest.raises(RuntimeError, match=r"sm_86, has no fp8.*--math int8")
    with pretending(module, arch="sm_86"), launches(module) as launched, refused:
        module.linear(**layer())
    assert not launched


@pytest.mark.parametrize("flags", ["", "--cpu torch"])
def test_second_derivatives_and_torch_func(flags):
    given = layer(lead=(24,), dtype=torch.float32)
    x, weight = (given[name].cpu() if flags else given[name] for name in ("input", "weight"))

    def second_derivative(linear):
        first = torch.func.grad(lambda x: linear(x, weight).square().sum())
        return torch.func.grad(lambda x: first(x).square().sum())(x)

    found = second_derivative(load(f"linear --math int8 --dtype fp32 {flags}").linear)
    assert relative_error(found, second_derivative(F.linear)) < MOST_ERROR["int8"]


def test_a_subclass_keeps_its_own_product():
    quantization = pytest.importorskip("torchao.quantization")
    x, plain = randn(8, 64), torch.nn.Linear(64, 32, device=DEVICE, dtype=BF16)
    quantization.quantize_(plain, quantization.Int8WeightOnlyConfig())
    assert torch.equal(load("linear --math int8").linear(x, plain.weight, plain.bias), plain(x))


def test_it_compiles_for_any_rows():
    function = load("linear --math int8").linear
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in 24, 70:
        given = layer(lead=(rows,))
        eager, grad = step(function, given)
        found, _ = step(compiled, given, grad)
        assert all(torch.equal(found[name], eager[name]) for name in ("result 0", "input"))


@pytest.mark.slow
def test_rows_that_keep_changing_share_a_plan_and_keep_their_bits():
    module, given = load("linear --math int8"), layer(lead=(96,), n=32, k=64)
    whole, (grad,) = step(module.linear, given)
    for rows in range(70, 90):
        part, _ = step(module.linear, given | {"input": given["input"][:rows]}, [grad[:rows]])
        assert all(torch.equal(part[name], whole[name][:rows]) for name in ("result 0", "input"))
