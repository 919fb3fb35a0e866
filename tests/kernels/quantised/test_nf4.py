"""nf4 reads what bitsandbytes stores, and gives its values."""

from functools import partial

import pytest
import torch
from paths import in_memory, in_registers
from quantised_weights import NF4, assert_right, function_of, module_of
from support import DEVICE, load, randn, slow

from kgen.runtime import tools

bnb = pytest.importorskip("bitsandbytes.functional")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
BOTH_PATHS = pytest.mark.parametrize("path", [in_registers, in_memory])


def stored(n, k, nested, offset_dtype=FP32):
    """The weight, its scale, `nested`, and what bitsandbytes widens them to in float32."""
    wide = randn(n, k, dtype=FP32) * randn(n, 1, dtype=FP32) / k**0.5
    packed, state = bnb.quantize_4bit(wide, quant_type="nf4", compress_statistics=nested)
    parts = None
    if nested:
        state.offset = state.offset.to(offset_dtype)
        parts = state.state2.code, state.state2.absmax, state.offset
    return packed.view(n, -1), state.absmax.view(n, -1), parts, bnb.dequantize_4bit(packed, state)


def test_the_table_is_bitsandbytes():
    assert torch.equal(NF4, bnb.get_4bit_type("nf4", "cpu"))


@BOTH_PATHS
@pytest.mark.parametrize("dtype", [BF16, *slow(FP16)], ids=str)
def test_every_value_in_every_place_of_a_word_is_exact(dtype, path):
    indices = (torch.arange(16)[:, None] * 3 + torch.arange(64) * 5) % 16
    weight = (indices[:, ::2] * 16 + indices[:, 1::2]).to(DEVICE, torch.uint8)
    eye, scale = torch.eye(64, dtype=dtype, device=DEVICE), torch.ones(16, 1, device=DEVICE)
    with path(module := module_of("nf4", dtype)):
        assert torch.equal(module.linear_nf4(eye, weight, scale).cpu(), NF4[indices].T.to(dtype))


@BOTH_PATHS
@pytest.mark.parametrize("nested, offset_dtype", [(False, FP32), (True, FP32), (True, BF16)])
def test_plain_and_nested_scales(nested, offset_dtype, path):
    weight, scale, parts, exact = stored(136, 192, nested, offset_dtype)
    with path(module := module_of("nf4")):
        function = partial(module.linear_nf4, nested=parts)
        assert_right(
            function, randn(2, 3, 192), weight, scale, exact.double(), randn(136), train=True
        )


@pytest.mark.parametrize("nested", [False, True])
def test_widening_gives_bitsandbytes_values(nested):
    weight, scale, parts, exact = stored(300, 128, nested)
    module, eye = module_of("nf4", FP32), torch.eye(128, device=DEVICE)
    with tools._replaced(module, most_widened=256 * 128 * 4):  # In two parts.
        found = module.linear_nf4(eye, weight, scale, nested=parts)
    torch.testing.assert_close(found, exact.T, rtol=1e-6, atol=0)
    reference = module._in_torch(eye, weight, scale, nested=parts)
    torch.testing.assert_close(reference, exact.T, rtol=1e-6, atol=0)


def test_quantize_rounds_as_bitsandbytes_does():
    wide = randn(32, 128, dtype=FP32)
    packed, state = bnb.quantize_4bit(wide, quant_type="nf4")
    weight, scale = module_of("nf4").quantize(wide)
    assert torch.equal(weight.flatten(), packed.flatten())
    assert torch.equal(scale.flatten(), state.absmax)


@BOTH_PATHS
def test_with_an_adapter(path):
    weight, scale, parts, exact = stored(72, 128, nested=True)
    x, a, b = (randn(*shape, requires_grad=True) for shape in ((5, 128), (8, 128), (72, 8)))
    with path(module := load("linear --weights nf4 --lora"), first=False):
        found = module.linear_nf4_lora(x, weight, scale, a, b, scaling=0.01, nested=parts)
        grads = torch.autograd.grad(found.sum(), (x, a, b))
    wanted = x.float() @ (exact + 0.01 * b.float() @ a.float()).T
    for ours, theirs in zip(
        (found, *grads), (wanted, *torch.autograd.grad(wanted.sum(), (x, a, b))), strict=True
    ):
        assert (ours - theirs).norm() <= 2**-7 * theirs.norm()


def test_it_compiles_with_nested_scales():
    weight, scale, parts, _ = stored(72, 128, nested=True)
    x, function = randn(5, 128, requires_grad=True), function_of(module_of("nf4"))
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    results = [each(x, weight, scale, nested=parts) for each in (function, compiled)]
    assert torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in results))


@pytest.mark.parametrize(
    "change, error, message",
    [
        (lambda scale, parts: (scale, None), RuntimeError, "scale must be torch.float32"),
        (lambda scale, parts: (scale.float(), parts), RuntimeError, "Or leave out `nested`"),
        (lambda scale, parts: (scale, parts[:2]), TypeError, "must be three tensors"),
        (
            lambda scale, parts: (scale, (parts[1], *parts[1:])),
            RuntimeError,
            r"nested\[0\] must be",
        ),
        (lambda scale, parts: (scale[:, :1], parts), RuntimeError, r"scale must be \(N, K / 64\)"),
    ],
)
def test_scales_that_do_not_fit_are_refused(change, error, message):
    weight, scale, parts, _ = stored(16, 128, nested=True)
    scale, parts = change(scale, parts)
    with pytest.raises(error, match=message):
        module_of("nf4").linear_nf4(randn(2, 128), weight, scale, nested=parts)


def test_quantize_refuses_a_k_that_64_does_not_divide():
    with pytest.raises(ValueError, match="K must be a multiple of 64"):
        module_of("nf4").quantize(randn(4, 96))
