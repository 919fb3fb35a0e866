"""scaled_mm gives float64's values, rounded once."""

import pytest
import torch
import torch.nn.functional as F
from eight_bits import (
    EACH_MATH,
    EACH_MATH_AND_TILE,
    EACH_TILE_FOR_A_LONG_K,
    MATHS,
    bytes_of,
    scales_of,
)
from paths import COPY, launches, pinned_bytes, pretending
from support import DEVICE, assert_within_bound, load, randn, slow
from torch.utils.flop_counter import FlopCounterMode


def operands(math, m, n, k):
    return bytes_of(math, m, k), bytes_of(math, n, k).T, scales_of(m, 1), scales_of(1, n)


def exactly(a, b, scale_a, scale_b, bias=None):
    x = (a.double() * scale_a.double()) @ (b.double() * scale_b.double())
    return x if bias is None else x + bias.double()


def check(math, *arguments, dtype=torch.bfloat16, flags=""):
    found = load(f"scaled_mm --math {math} {flags}").scaled_mm(*arguments)
    exact = exactly(*arguments)
    assert_within_bound(found, exact.to(dtype), exact, exact.abs())


@EACH_MATH_AND_TILE
def test_each_tile(math, tile):
    """Several waves of tiles, cut at every edge, with a K of several steps."""
    with pinned_bytes(load(f"scaled_mm --math {math}"), tile):
        check(math, *operands(math, 300, 392, 528), randn(392))


@pytest.mark.slow
@EACH_MATH
@EACH_TILE_FOR_A_LONG_K
def test_each_tile_on_a_k_that_is_summed_in_parts(math, tile):
    k = 272 + (2**16 if math == "int8" else 2**15)
    with pinned_bytes(load(f"scaled_mm --math {math}"), tile):
        check(math, *operands(math, tile.m - 3, tile.n + 8, k))


@EACH_MATH
@pytest.mark.parametrize("sizes", [(1, 1, 1), (13, 127, 129), (129, 1, 64), (5, 40, 0)])
def test_odd_sizes(math, sizes):
    check(math, *operands(math, *sizes), randn(sizes[1]))


@pytest.mark.parametrize("sizes", [(0, 8, 16), (8, 0, 16)])
def test_an_empty_result_takes_no_launch(sizes):
    module = load("scaled_mm --math int8")
    with launches(module) as launched:
        assert module.scaled_mm(*operands("int8", *sizes)).shape == sizes[:2]
    assert not launched


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
@pytest.mark.parametrize("place", [2, 3])
def test_one_scale_for_an_operand(shape, place):
    arguments = [*operands("fp8", 24, 40, 64)]
    arguments[place] = scales_of(*shape)
    check("fp8", *arguments)


@EACH_MATH
def test_only_an_operand_that_is_not_contiguous_along_k_is_copied(math):
    a, b, *scales = operands(math, 40, 48, 64)
    sliced = bytes_of(math, 40, 129)[:, 1::2]
    for copies, x, y in (0, a, b), (1, a, b.contiguous()), (2, sliced, b.contiguous()):
        with launches(load(f"scaled_mm --math {math}")) as launched:
            check(math, x, y, *scales)
        assert [launch.kernel for launch in launched].count(COPY) == copies


@pytest.mark.parametrize("name, dtype", [("fp16", torch.float16), ("fp32", torch.float32)])
def test_each_dtype(name, dtype):
    bias = randn(40, dtype=dtype).abs()
    a, b, *scales = operands("fp8", 24, 40, 64)
    a, b = (x.float().abs().to(x.dtype) for x in (a, b))
    check("fp8", a, b, *scales, bias, dtype=dtype, flags=f"--dtype {name}")


@pytest.mark.parametrize("k", [4096, 2**16, 2**17, 2**18 + 80])
def test_int8_sums_are_exact(k):
    """The first sum passes 2**31. The second passes 2**24, and then cancels but for 1."""
    a = torch.full((1, k), -128, dtype=torch.int8, device=DEVICE)
    b = torch.full((2, k), -128, dtype=torch.int8, device=DEVICE)
    a[0, 0], a[0, -1] = 1, 0
    b[1, : k // 2], b[1, k // 2 :], b[1, 0] = 127, -127, 1
    one = torch.ones((), device=DEVICE)
    found = load("scaled_mm --math int8").scaled_mm(a, b.T, one, one, out_dtype=torch.float32)
    assert found.tolist() == (a.double() @ b.double().T).float().tolist()
    assert found[0, 1] == 1


def test_a_long_sum_of_fp8_keeps_its_last_terms():
    ones = torch.ones(64, 2**16 + 128, device=DEVICE).to(MATHS["fp8"])
    one = torch.ones((), device=DEVICE)
    found = load("scaled_mm --math fp8").scaled_mm(ones, ones.T, one, one, out_dtype=torch.float32)
    assert (found == 2**16 + 128).all()


def test_a_nan_stays_in_its_row_and_a_row_of_zeros_gives_the_bias():
    a, b, *scales = operands("fp8", 24, 40, 64)
    a, bias = a.float(), randn(40)
    a[3, 5], a[7] = torch.nan, 0
    found = load("scaled_mm --math fp8").scaled_mm(a.to(b.dtype), b, *scales, bias)
    assert found.isnan().any(1).nonzero().tolist() == [[3]]
    assert found[3].isnan().all()
    assert torch.equal(found[7], bias)


def test_an_activation_and_an_epilogues_inputs_with_their_gradients():
    command = 'scaled_mm --math fp8 --name gated --epilogue "silu(x) * gate" --input gate:full'
    tensors, grad = operands("fp8", 24, 40, 64), randn(24, 40)
    bias, gate = randn(40, requires_grad=True), randn(24, 40, requires_grad=True)

    def results(y):
        return y, *torch.autograd.grad(y, (bias, gate), grad.to(y.dtype))

    ours = results(load(command).gated(*tensors, bias, gate=gate))
    torchs = results(F.silu(exactly(*tensors, bias).bfloat16()) * gate)
    exact = results(F.silu(exactly(*tensors, bias)) * gate)
    for found, torchs_, exact_ in zip(ours, torchs, exact, strict=True):
        assert_within_bound(found, torchs_, exact_, exact_.abs().max())


def test_the_bias_gets_its_gradient():
    bias, grad = randn(40, requires_grad=True), randn(24, 40).round()
    load("scaled_mm --math int8").scaled_mm(*operands("int8", 24, 40, 64), bias).backward(grad)
    assert torch.equal(bias.grad, grad.sum(0))


@pytest.mark.parametrize(
    "place, change, message",
    [
        (0, lambda x: x.bfloat16(), "mat_a must be torch.int8, got torch.bfloat16.*--math int8"),
        (1, lambda x: x[:-1], r"must be \(M, K\) and \(K, N\), got \(24, 64\) and \(63, 40\)"),
        (2, lambda x: x[:, 0], r"scale_a must be \(24, 1\) or one value, got \(24,\)"),
        (3, lambda x: x.bfloat16(), "scale_b must be torch.float32"),
        (3, lambda x: x.requires_grad_(), "scales get no gradient. Detach them"),
        (4, lambda x: x[:-1], r"bias must broadcast to \(24, 40\)"),
        (4, lambda x: x.half(), "bias must be torch.bfloat16 or torch.float32"),
    ],
)
def test_a_refusal_comes_before_any_launch(place, change, message):
    module, arguments = load("scaled_mm --math int8"), [*operands("int8", 24, 40, 64), randn(40)]
    arguments[place] = change(arguments[place])
    with launches(module) as launched, pytest.raises(RuntimeError, match=message):
        module.scaled_mm(*arguments)
    assert not launched


def test_a_card_with_no_fp8_is_told_of_int8():
    module = load("scaled_mm --math fp8")
    with pretending(module, arch="sm_80"), pytest.raises(RuntimeError, match="--math int8"):
        module.scaled_mm(*operands("fp8", 24, 40, 64))


@pytest.mark.parametrize("math", ["int8", *slow("fp8")])
def test_it_compiles_and_counts_its_flops(math):
    function = load(f"scaled_mm --math {math}").scaled_mm
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for m in 24, 70:
        arguments = *operands(math, m, 40, 64), randn(40)
        assert torch.equal(compiled(*arguments), function(*arguments))
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    assert counter.get_total_flops() == 2 * 70 * 40 * 64


@EACH_MATH
def test_cpu_torch(math):
    arguments = [x.cpu() for x in (*operands(math, 24, 40, 64), randn(40))]
    found = load(f"scaled_mm --math {math} --cpu torch").scaled_mm(*arguments)
    exact = exactly(*arguments)
    assert_within_bound(found, exact.bfloat16(), exact, exact.abs())
