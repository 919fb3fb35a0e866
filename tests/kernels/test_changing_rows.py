"""Batches without padding have another M in each call. One plan then serves a range of them."""

import gc
import math
from random import Random

import pytest
import torch
from catalogue import BADDBMM, BMM, CAPPED, FP32, GATE, LINEAR_GELU, MM, MUL_RELU, ROW, SWIGLU
from paths import forced, launches, pinned, plans_kept, pretending
from subject import Subject
from support import DEVICE, load

from kgen.runtime import tools
from kgen.runtime.planner.tiles import _Tile

H100 = "sm_90", 132, 232448
N, K = 384, 256


def new(*shape, dtype=torch.bfloat16):
    tensor = torch.empty(shape, dtype=dtype, device="meta")
    return tensor.requires_grad_(dtype.is_floating_point)


def frozen(*shape, dtype=torch.bfloat16):
    return new(*shape, dtype=dtype).detach()


def quantised(module, m):
    return module.linear_int4(new(m, K), new(N, K // 8, dtype=torch.int32), frozen(N, K // 128))


def experts(module, m):
    weights, index = (new(8, 2 * N, K), new(8, K, N)), new(m, 2, dtype=torch.int64)
    return module.experts(new(m, K), *weights, index, new(m, 2))


def experts_lora(module, m):
    weights, index = (frozen(8, 2 * N, K), frozen(8, K, N)), new(m, 2, dtype=torch.int64)
    given = {"gate_up_lora_a": new(8, 16, K), "gate_up_lora_b": new(8, 2 * N, 16)}
    given |= {"down_lora_a": new(8, 16, N), "down_lora_b": new(8, K, 16), "down_bias": new(8, K)}
    return module.experts_lora(new(m, K), *weights, index, new(m, 2), **given)


def loss(module, m):
    return module.linear_cross_entropy(new(m, K), new(N, K), new(m, dtype=torch.int64))


def lora(module, m):
    return module.linear_lora(new(m, K), frozen(N, K), new(16, K), new(N, 16), new(N))


def in_float32(module, m):
    return module.addmm(*(new(*shape, dtype=torch.float32) for shape in ((N,), (m, K), (K, N))))


def mlp(module, m):
    x, adapter = new(m, K), {"up_lora_a": new(8, K), "up_lora_b": new(N, 8)}
    weights = new(N, K), new(N, K), new(K, N)
    return module.mlp_lora(x, *weights, norm_weight=new(K), residual=x, **adapter)


def qkv(module, m):
    options = {"head_dim": 32, "cos": frozen(1, m, 32), "sin": frozen(1, m, 32)}
    return module.qkv(new(2, m, K), new(128, K), new(64, K), new(64, K), **options)[0]


PROGRAMS = {
    "row bias": (ROW, lambda module, m: module.addmm(new(m, 1), new(m, K), new(K, N))),
    "rows along K": (MM, lambda module, m: module.mm(new(m, N).T, new(m, K))),
    "batch": (BADDBMM, lambda module, m: module.baddbmm(new(N), new(3, m, K), new(3, K, N))),
    "sequences": (LINEAR_GELU, lambda x, m: x.linear_gelu_tanh(new(3, m, K), new(N, K), new(N))),
    "sequences first": (SWIGLU, lambda x, m: x.swiglu(new(m, 2, K), new(N, K), new(N, K))),
    "epilogue": (CAPPED, lambda x, m: x.capped(new(m, K), new(N, K), cap=3.0, skip=new(m, N))),
    "pointwise": (MUL_RELU, lambda module, m: module.mul_relu(new(m, N), new(m))),
    "float32": (FP32, in_float32),
    "quantised": ("linear --weights int4", quantised),
    "lora": ("linear --lora", lora),
    "loss": ("linear_cross_entropy", loss),
    "groups": (
        "grouped_mm",
        lambda x, m: x.grouped_mm(new(m, K), new(8, K, N), offs=new(8, dtype=torch.int32)),
    ),
    "experts": ("experts", experts),
    "experts with lora": ("experts --lora", experts_lora),
    "mlp": ("mlp --lora", mlp),
    "qkv": ("qkv", qkv),
}


def layout_of(argument):
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.stride(), argument.dtype
    if hasattr(argument, "block_shape"):
        return layout_of(argument.base), argument.shape, argument.strides, argument.block_shape
    return tuple(map(layout_of, argument)) if type(argument) is tuple else argument


def train(module, program, rows):
    """Each launch with all its sizes, and how many plans were made for them."""
    seen, before = [], plans_kept(module)

    def record(launch, arguments):
        seen.append((launch.kernel, launch.programs, launch.options, *map(layout_of, arguments)))

    with tools._recording(module, record, run=False):
        for m in rows:
            result = program(module, m)
            result.backward(torch.empty_like(result))
    return seen, plans_kept(module) - before


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_ranges_plan_launches_what_a_calls_own_plan_would(name):
    module, program, random = load(PROGRAMS[name][0]), PROGRAMS[name][1], Random(0)
    starts = 65, 200, 1000, 4090, 9000, 40_000
    rows = [start + random.randrange(start // 8) for start in starts for _ in range(6)]
    found = []
    for patience in math.inf, 1:
        with (
            tools._pretending(module, H100),
            tools._on_meta_tensors(module),
            tools._replaced(module, layouts_before_ranges=patience),
        ):
            found.append(train(module, program, rows)[0])
    assert found[0] == found[1]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_new_m_needs_no_new_plan(name):
    module, program = load(PROGRAMS[name][0]), PROGRAMS[name][1]
    with tools._pretending(module, H100), tools._on_meta_tensors(module):
        train(module, program, range(40_001, 40_021, 2))
        launched, plans = train(module, program, range(40_021, 40_040))
    assert launched and plans == 0


def test_a_program_with_a_few_fixed_shapes_keeps_a_plan_for_each():
    module = load(MM)
    with tools._pretending(module, H100), tools._on_meta_tensors(module):
        train(module, PROGRAMS["rows along K"][1], (512, 1000, 1001, 2048))
        kinds = {type(plan).__name__ for plan in tools._machine_of(module).plans.values()}
    assert kinds == {"_Plan", "_Family"}


def check_changing_rows(subject, all_sizes):
    with tools._replaced(subject.module, layouts_before_ranges=1):
        for sizes in all_sizes:
            subject.check_training(**subject.inputs(*sizes, requires_grad=True))
        plans = tools._machine_of(subject.module).plans.values()
        assert "_RangePlan" in {type(plan).__name__ for plan in plans}


@pytest.mark.parametrize("command", [ROW, BMM, LINEAR_GELU, SWIGLU, GATE, FP32])
def test_values_and_gradients_through_a_ranges_plan(command):
    subject = Subject(command)
    with pretending(subject.module):
        check_changing_rows(subject, [(m, 32, 32) for m in (65, 67, 72, 80, 69)])


@pytest.mark.parametrize("path", ["pointer", "tma tail", "tma split"])
@pytest.mark.parametrize("command", [ROW, BMM])
def test_programs_past_the_last_tile_do_nothing(command, path):
    """4100 rows are planned as 4160, which have 130 tiles of 32 rows and not 129."""
    subject = Subject(command)
    with forced(subject.module, path, m=32):
        subject.check(**subject.inputs(4100, 40, 64, batch=3))


@pytest.mark.parametrize("command, tma", [(MM, False), (MM, True), (FP32, False)])
def test_a_slice_past_the_end_of_k_adds_nothing(command, tma):
    subject, tile = Subject(command), _Tile(16, 32, 32, 4, 2, 1, tma, False, False)
    with pinned(subject.module, tile, slices=130):
        subject.check(**subject.inputs(8, 32, 4104))


def test_a_wrong_call_among_changing_rows_is_refused_with_its_own_sizes():
    module, program = load(ROW), PROGRAMS["row bias"][1]
    with tools._pretending(module, H100), tools._on_meta_tensors(module):
        train(module, program, range(1001, 1020))
        with pytest.raises(RuntimeError, match=r"broadcast to \(1021, 384\), got \(1022, 1\)"):
            module.addmm(new(1022, 1), new(1021, K), new(K, N))


def test_a_full_cache_drops_its_oldest_plans_and_leaves_no_garbage():
    module = load(MM)
    plans, a = tools._machine_of(module), torch.empty(64, 64, device=DEVICE).bfloat16()
    with pretending(module), launches(module, run=False):
        module.mm(a, a)
        gc.collect()
        gc.disable()
        try:
            for i in range(4200):  # Each is a layout of its own.
                module.mm(a[: i % 64 + 1, : i // 64 % 64 + 1], a[: i // 64 % 64 + 1, i // 4096 :])
            assert gc.collect() == 0
        finally:
            gc.enable()
        assert len(plans.plans) == 4096
