"""A shim plans exactly the kernels that the calls it stands for ask Triton for."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from shim_probes import launched, planned

M, N, K = 200, 320, 256
SHAPE = f"{M},{N},{K}"


def new(*shape, dtype=torch.bfloat16, trained=True):
    return torch.empty(shape, dtype=dtype, requires_grad=trained)


def train(function, *tensors, **keywords):
    """An inference call, and a training call with a dense gradient and with that of a sum."""
    with torch.no_grad():
        function(*tensors, **keywords)
    result = function(*tensors, **keywords)
    leaves = [x for x in (*tensors, *keywords.values()) if getattr(x, "requires_grad", False)]
    for grad in (torch.empty_like(result), result.new_ones(()).expand_as(result)):
        torch.autograd.grad(result, leaves, grad, retain_graph=True)


def every_linear(rows, n, k, module):
    for m in rows:
        train(module.linear, new(m, k), new(n, k), new(n))


def every_fp32_addmm(module):
    fp32 = partial(new, dtype=torch.float32)
    for m in range(1, 301):
        train(module.addmm, fp32(m, 1), fp32(m, 4096), fp32(4096, 75))


def every_odd_bmm(module):
    half = partial(new, dtype=torch.float16)
    for m in range(1, 301):
        train(module.bmm, half(5, m, 77), half(5, 77, 136))


def every_batch(module):
    half = partial(new, dtype=torch.float16)
    for b in range(1, 301):
        train(module.bmm, half(b, 128, 512), half(b, 512, 128))


def every_width(module):
    for n in range(1, 301):
        train(module.mul_relu, new(33, n), new(33))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape", "flags", "program"),
    [
        ("linear_bf16", "1-3000,1024,2048", {}, partial(every_linear, range(1, 3001), 1024, 2048)),
        ("linear_bf16", "61-67,80,72", {}, partial(every_linear, range(61, 68), 80, 72)),
        ("addmm_fp32", "1-300,75,4096", {"bias": "row"}, every_fp32_addmm),
        ("bmm_fp16", "5,1-300,136,77", {}, every_odd_bmm),
        ("bmm_fp16", "1-300,128,128,512", {}, every_batch),
        ("mul_relu_bf16", "33,1-300", {}, every_width),
    ],
    ids=["thousands", "few", "fp32", "odd", "batch", "width"],
)
def test_samples_reach_what_every_size_does(apart, name, shape, flags, program):
    expected = apart(launched, name, program)
    assert apart(planned, name, shape, gpu="h100", backward=True, **flags) == expected


@pytest.mark.parametrize("rows", [range(16, 700, 16), range(3, 2000, 37)], ids=str)
def test_a_range_with_a_step_reaches_only_its_own_sizes(apart, rows):
    expected = apart(launched, "linear_bf16", partial(every_linear, rows, 80, 256))
    assert apart(planned, "linear_bf16", [(rows, 80, 256)], gpu="h100", backward=True) == expected


def test_amd_kernels_change_where_a_tensor_passes_two_gibibytes(apart):
    rows = (2**31 // (2 * 1024) - 16, 2**31 // (2 * 1024))
    below, above = (
        apart(launched, "linear_bf16", partial(every_linear, [m], 16, 1024), "mi300x") for m in rows
    )
    shape = (range(rows[0], rows[1] + 1), 16, 1024)
    assert below != above
    assert below | above <= apart(planned, "linear_bf16", [shape], gpu="mi300x", backward=True)


def without_bias(module):
    train(module.linear, new(M, K), new(N, K))


def with_frozen_weights(module):
    train(module.linear, new(M, K), new(N, K, trained=False), new(N, trained=False))


def as_first_layer(module):
    train(module.linear, new(M, K, trained=False), new(N, K), new(N))


def to_fp32(module):
    train(module.linear, new(M, K), new(N, K), new(N, dtype=torch.float32), out_dtype=torch.float32)


def with_fp32_bias(module):
    train(module.linear, new(M, K), new(N, K), new(N, dtype=torch.float32))


def with_conv1d_weight(module):
    train(module.linear, new(M, K), new(K, N).T, new(N))


def deterministically(module):
    torch.use_deterministic_algorithms(True)
    try:
        train(module.linear, new(M, K), new(N, K), new(N))
    finally:
        torch.use_deterministic_algorithms(False)


def with_transposed_gradient(module):
    tensors = new(M, K), new(N, K), new(N)
    module.linear(*tensors).T.backward(new(N, M))


def with_leading_dimensions_under_autocast(module):
    layer = module.LinearGeluTanh(K, N)
    with torch.autocast("cpu", torch.bfloat16):
        train(layer, new(2, M // 2, K, dtype=torch.float32))


def with_fp32_residual(module):
    skip = new(M, N, dtype=torch.float32)
    train(module.capped, new(M, K), new(N, K), new(N), cap=30, skip=skip)


def pointwise_with_a_vector(module):
    train(module.gate, new(M, N), scale=new(N, dtype=torch.float32), y=new(M, N))


def gated(module):
    train(module.swiglu, new(M, K), new(N, K), new(N, K))


def with_zero_beta(module):
    train(module.addmm, new(M, 1), new(M, K), new(K, N), beta=0, alpha=2)


def with_tf32(module):
    fp32 = partial(new, dtype=torch.float32)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        train(module.addmm, fp32(N), fp32(M, K), fp32(K, N))
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"


def with_every_dtype_and_bias(module):
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for bias in ((3, M, 1), (N,), (3, M, N)):
            shapes = bias, (3, M, K), (3, K, N)
            train(module.baddbmm, *(new(*shape, dtype=dtype) for shape in shapes))


def into_out(module):
    a, b, out = (new(*shape, trained=False) for shape in ((M, K), (K, N), (M, N)))
    module.mm(a, b, out=out)


CALLS = [
    ("linear_bf16", without_bias, {"no_bias": True}),
    ("linear_bf16", with_frozen_weights, {"frozen": ["weight", "bias"]}),
    ("linear_bf16", as_first_layer, {"frozen": "input"}),
    ("linear_bf16", to_fp32, {"out_dtype": "fp32", "fp32": "bias"}),
    ("linear_bf16", with_fp32_bias, {"fp32": "bias"}),
    ("linear_bf16", with_conv1d_weight, {"layout": "NN"}),
    ("linear_bf16", deterministically, {"deterministic": True}),
    ("linear_bf16", with_transposed_gradient, {"grad": "transposed"}),
    ("linear_gelu_tanh_bf16", with_leading_dimensions_under_autocast, {}),
    ("capped", with_fp32_residual, {"fp32": "skip"}),
    ("gate", pointwise_with_a_vector, {"dtype": "bf16", "fp32": "scale"}),
    ("swiglu_bf16", gated, {}),
    ("addmm_row_bf16", with_zero_beta, {"no_bias": True}),
    ("addmm_fp32", with_tf32, {"tf32": True, "bias": "column"}),
    ("baddbmm", with_every_dtype_and_bias, {}),
    ("mm_bf16", into_out, {"backward": False}),
]


@pytest.mark.parametrize(("name", "program", "flags"), CALLS, ids=[c[1].__name__ for c in CALLS])
def test_flags_describe_the_call(apart, form, name, program, flags):
    shape = {"baddbmm": f"3,{SHAPE}", "gate": f"{M},{N}"}.get(name, SHAPE)
    name = form(name)
    found = apart(planned, name, shape, **{"gpu": "h100", "backward": True} | flags)
    assert found == apart(launched, name, program)


def test_an_ordered_sum_of_an_odd_length_has_a_kernel_of_its_own(apart):
    plan = partial(apart, planned, "mul_relu_bf16", "33,256", gpu="h100", backward=True)
    assert plan(deterministic=True) != plan()


def test_repeated_gpus_shapes_and_layouts_add_up(apart):
    gpus, shapes, layouts = ["h100", "l4"], ["1,256,256", "4096,4096,4096"], ["NN", "TT"]
    each = [
        apart(planned, "mm_bf16", shape, gpu=gpu, layout=layout)
        for gpu in gpus
        for shape in shapes
        for layout in layouts
    ]
    assert apart(planned, "mm_bf16", shapes, gpu=gpus, layout=layouts) == set().union(*each)


@contextmanager
def cuda_autocast():
    """torch.autocast would turn itself off, since there is no GPU."""
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)


class RefusesEmpty(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), keywords=None):
        assert function is not torch.empty
        return function(*args, **keywords or {})


MODES = {
    "inference_mode": torch.inference_mode,
    "no_grad": torch.no_grad,
    "autocast": cuda_autocast,
    "detect_anomaly": partial(torch.autograd.set_detect_anomaly, True),
    "save_on_cpu": torch.autograd.graph.save_on_cpu,
    "function_mode": RefusesEmpty,
}


def settings():
    import triton

    return (
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        torch.is_anomaly_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        triton.runtime.driver._active,
    )


def plan_inside(mode):
    with MODES[mode]():
        before = settings()
        found = planned("linear_bf16", SHAPE, gpu="h100", backward=True, deterministic=True)
        assert settings() == before
    return found


@pytest.mark.parametrize("mode", MODES)
def test_the_callers_modes_neither_matter_nor_change(apart, mode):
    assert apart(plan_inside, mode) == apart(launched, "linear_bf16", deterministically)
