"""A layer on a quantised weight gives the widened weight's product, on every path."""

import pytest
import torch
import torch.nn.functional as F
from paths import QUANTISED_TILES, WIDEN, in_memory, in_registers, launches, pretending
from quantised_weights import (
    FINEST,
    FORMATS,
    LAYOUTS,
    assert_right,
    function_of,
    module_of,
    pack,
    quantised_weight,
)
from support import DEVICE, DTYPES, ON_GPU, load, randn, slow

BF16, FP16, FP32 = DTYPES.values()
EACH_FORMAT = pytest.mark.parametrize("kind", [*FORMATS, "nf4"])
BOTH_PATHS = pytest.mark.parametrize("path", [in_registers, in_memory])
GATED = '--name gated --epilogue "silu(x) * y + z" --input y:full --input z:column'


def check(module, kind, layout, m=5, n=136, k=384, dtype=BF16, scales=None, **options):
    x, bias = randn(*(m if isinstance(m, tuple) else [m]), k, dtype=dtype), randn(n, dtype=dtype)
    weight = quantised_weight(kind, layout, n, k, scales or dtype)
    return assert_right(function_of(module), x, *weight, bias, **options)


@BOTH_PATHS
@pytest.mark.parametrize("kind, layout", LAYOUTS)
def test_each_layout_of_scales(kind, layout, path):
    with path(module := module_of(kind)):
        check(module, kind, layout)


@pytest.mark.parametrize("dtype, scales", [(BF16, BF16), (FP16, FP32), (FP16, BF16)])
@pytest.mark.parametrize("kind, layout", [each for each in LAYOUTS if "nf4" not in each])
def test_the_tile_of_256_rows_scales_the_weight_in_each_layout(kind, layout, dtype, scales):
    module = load(f"linear --weights {kind} --dtype any")
    with in_registers(module, slices=2, m=256, k=64, tma=True):
        check(module, kind, layout, 70, 136, 2176 if ON_GPU else 384, dtype, scales)


@BOTH_PATHS
@pytest.mark.parametrize(
    "kind, layout, n, k",
    [
        ("fp8", "block", 131, 201),
        ("int8", "row", 1, 3),
        ("int4", 32, 67, 160),
        *slow(("int4", "row", 3, 8), ("int4", "row", 70, 200), ("int8", "tensor", 77, 333)),
    ],
)
def test_sizes_that_are_no_multiple_of_a_tile(kind, layout, n, k, path):
    with path(module := module_of(kind)):
        check(module, kind, layout, 19, n, k)


@pytest.mark.parametrize("number", [0, *slow(*range(1, QUANTISED_TILES))])
@pytest.mark.parametrize(
    "kind, layout", [*FINEST.items(), ("int4", 32), ("int8", "row"), ("fp8", "row")]
)
def test_every_tile(kind, layout, number):
    """Triton has compiled one such tile wrongly, so on a GPU the loop runs long."""
    with in_registers(module := module_of(kind), number):
        check(module, kind, layout, *((150, 400, 2176) if ON_GPU else (20, 136, 384)))


@EACH_FORMAT
@pytest.mark.parametrize("tma", [False, *slow(True)])
def test_slices_of_k(kind, tma):
    with in_registers(module := module_of(kind), slices=3, tma=tma):
        check(module, kind, FINEST[kind], n=40, k=640)


@BOTH_PATHS
@pytest.mark.parametrize("dtype", [BF16, *slow(FP16)], ids=str)
@pytest.mark.parametrize("kind", FORMATS)
def test_every_value_of_a_format_is_exact(kind, dtype, path):
    if kind == "int4":
        values = (torch.arange(16)[:, None] + torch.arange(32)) % 16 - 8
        weight = pack(values)
    else:  # One in each row, since a NaN spoils its row.
        bits = torch.zeros(256, 32, dtype=torch.uint8)
        bits[torch.arange(256), torch.arange(256) % 32] = torch.arange(256).to(torch.uint8)
        values = weight = bits.view(torch.int8 if kind == "int8" else torch.float8_e4m3fn)
    eye, scale = torch.eye(32, dtype=dtype), torch.ones(len(weight), 1, dtype=dtype)
    with path(module := module_of(kind, dtype)):
        found = function_of(module)(*(x.to(DEVICE) for x in (eye, weight, scale)))
    wanted = (eye.double() @ values.double().T).to(dtype)
    torch.testing.assert_close(found.cpu(), wanted, rtol=0, atol=0, equal_nan=True)


@BOTH_PATHS
def test_int8_that_is_stored_plus_128(path):
    weight, scale, exact = quantised_weight("int8", 128, 72, 256)
    unsigned = (weight.int() + 128).to(torch.uint8)
    with path(module := module_of("int8")):
        assert_right(function_of(module), randn(5, 256), unsigned, scale, exact, train=True)


@pytest.mark.gpu
@BOTH_PATHS
def test_fp8_where_the_gpu_cannot_convert_it(path):
    with pretending(module := module_of("fp8"), arch="sm_80"):
        test_every_value_of_a_format_is_exact("fp8", BF16, path)
        with path(module):
            check(module, "fp8", "block")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("command", ["int4 --dtype any", "fp8 --dtype any", "int8"])
def test_each_dtype_with_float32_scales_and_gradients(command, dtype):
    kind = command.split()[0]
    module = load(f"linear --weights {command}") if " " in command else module_of(kind, dtype)
    check(module, kind, FINEST[kind], n=72, k=256, dtype=dtype, scales=FP32, train=True)


@BOTH_PATHS
@EACH_FORMAT
def test_the_input_and_the_bias_get_gradients(kind, path):
    with path(module := module_of(kind)):
        check(module, kind, FINEST[kind], (2, 3), k=256, train=True)


@pytest.mark.parametrize(
    "kind, layout", [("fp8", "block"), *slow(("int8", "tensor"), ("int4", 64))]
)
def test_a_large_weight_is_widened_in_parts(kind, layout):
    module, n, k = module_of(kind, flags=GATED), 600, 128
    extra = {"y": randn(2, 3, n), "z": randn(n), "then": lambda x, y, z: F.silu(x) * y + z}
    with in_memory(module, most_bytes=256 * k * 2) as launched:
        check(module, kind, layout, (2, 3), n, k, train=True, **extra)
    assert sum(launch.kernel == WIDEN for launch in launched) == 3 + 1  # And one for backward.


@pytest.mark.parametrize("slices", [1, *slow(2)])
def test_an_activation_follows_the_scales_and_the_bias(slices):
    module = module_of("int4", flags="--activation gelu")
    with in_registers(module, slices=slices):
        check(module, "int4", 128, n=40, then=F.gelu)
    check(module, "int4", 128, n=40, then=F.gelu, train=True)


@BOTH_PATHS
@pytest.mark.parametrize("kind", ["int4", "nf4", *slow("fp8", "int8")])
def test_tensors_of_any_strides_and_values_that_are_not_finite(kind, path):
    weight, scale, exact = quantised_weight(kind, FINEST[kind], 72, 256)
    x = randn(256, 7)[:, 1:].T
    x[1, 5], x[3, 200] = torch.inf, torch.nan
    with path(module := module_of(kind)):
        assert_right(function_of(module), x, weight.T.contiguous().T, scale.T.contiguous().T, exact)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("m, n, k", [(0, 16, 128), (3, 0, 128), (3, 16, 0)])
def test_empty_sizes(kind, m, n, k):
    weight, *_ = quantised_weight(kind, "row", 16, 128)
    weight, scale = weight[:n, : None if k else 0], randn(n, 1)
    x, bias = randn(m, k, requires_grad=True), randn(n)
    found = function_of(module_of(kind))(x, weight, scale, bias)
    assert torch.equal(found, bias.expand(m, n))
    assert torch.equal(torch.autograd.grad(found.sum(), x)[0], torch.zeros_like(x))


@EACH_FORMAT
@pytest.mark.parametrize("rows, widens", [(1, False), (16, False), (64, False), (4096, True)])
def test_the_planner_widens_in_memory_only_for_many_rows(kind, rows, widens):
    module = module_of(kind)
    weight, scale = module.quantize(torch.empty(14336, 4096, device="meta"))
    x, weight, scale = (
        torch.empty_like(t, device=DEVICE)
        for t in (torch.empty(rows, 4096, dtype=BF16, device="meta"), weight, scale)
    )
    with pretending(module, sms=132), launches(module, run=False) as launched:
        function_of(module)(x, weight, scale)
    assert (launched[0].kernel == WIDEN) == widens


@pytest.mark.gpu
@EACH_FORMAT
@pytest.mark.parametrize("rows", [1, 24, 64, 100, 700])
def test_a_real_layer_as_planned_and_with_the_same_bits_in_a_cuda_graph(kind, rows):
    function, x = function_of(module_of(kind)), randn(rows, 4096)
    weight, scale, exact = quantised_weight(kind, FINEST[kind], 1024, 4096)
    eager = assert_right(function, x, weight, scale, exact)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = function(x, weight, scale)
    graph.replay()
    assert torch.equal(captured, eager)
