"""The shim of a layer on a quantised weight plans what its calls ask Triton for."""

from functools import partial

import pytest
import torch
from shim_probes import launched, planned

BF16, N, K = torch.bfloat16, 384, 512
STORED = {"fp8": (K, torch.float8_e4m3fn), "int8": (K, torch.int8), "int4": (K // 8, torch.int32)}


def train(kind, rows, scales, scale_dtype, module):
    width, dtype = STORED[kind]
    weight, scale = torch.empty(N, width, dtype=dtype), torch.empty(scales, dtype=scale_dtype)
    function = getattr(module, f"linear_{kind}")
    for m in rows:
        x, bias = (torch.empty(size, dtype=BF16, requires_grad=True) for size in ((m, K), N))
        result = function(x, weight, scale, bias)
        torch.autograd.grad(result, (x, bias), torch.empty_like(result))


@pytest.mark.parametrize(
    "kind, flags, scales",
    [
        ("int4", {}, (N, 4)),
        pytest.param("int4", {"scales": 32, "fp32_scales": True}, (N, 16), marks=pytest.mark.slow),
        pytest.param("int8", {"scales": "tensor"}, (1,), marks=pytest.mark.slow),
        pytest.param("fp8", {}, (N, 1), marks=pytest.mark.slow),
        pytest.param("fp8", {"scales": "block"}, (3, 4), marks=pytest.mark.slow),
    ],
)
def test_flags_describe_the_call(apart, form, kind, flags, scales):
    name, rows = form(f"linear_{kind}_bf16"), [range(1, 40), range(4096, 4097)]
    dtype = torch.float32 if "fp32_scales" in flags else BF16
    wanted = apart(launched, name, partial(train, kind, [*rows[0], *rows[1]], scales, dtype))
    shapes = [(each, N, K) for each in rows]
    assert apart(planned, name, shapes, gpu="h100", backward=True, grad="dense", **flags) == wanted


def test_scales_may_be_repeated(apart):
    plan = partial(apart, planned, "linear_int4_bf16", ["4,128,256"], gpu="a100")
    assert plan(scales=["32", "128"]) == plan(scales=32) | plan() != plan()


@pytest.mark.slow
def test_all_numbers_of_rows_share_a_few_dozen_kernels(apart):
    assert len(apart(planned, "linear_int4_bf16", ["1-4096,4096,4096"], gpu="h100")) < 60
