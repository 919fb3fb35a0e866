"""On Hopper, each tile that a planner can choose fits, and ptxas does not serialise its wgmma.

Whether ptxas does depends on Triton's version, so run this on the oldest one too.
"""

from functools import partial
from typing import NamedTuple

import pytest
import torch
from tile_probes import compile_every_tile

from kgen.codegen.render import render_module
from kgen.spec.flags import parse_command
from kgen.spec.ops import OPS

S, RANK, SHARED_BYTES = 1024, 16, 232448
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
INT8, FP8 = torch.int8, torch.float8_e4m3fn


def new(*shape, dtype=BF16, trains=False):
    return torch.zeros(shape, dtype=dtype, requires_grad=trains)


def trained(*shape, dtype=BF16):
    return new(*shape, dtype=dtype, trains=True)


def train(result):
    result.backward(torch.zeros_like(result))


def addmm(module, bias, dtype=BF16):
    module.addmm(new(*bias, dtype=dtype), new(S, S, dtype=dtype), new(S, S, dtype=dtype).T)


def addmm_in_training(module, dtype=BF16):
    """With its gradients, it has the layouts NT, NN and TN."""
    a, b = trained(S, S, dtype=dtype), trained(S, S, dtype=dtype)
    train(module.addmm(new(S, 1, dtype=dtype), a, b.T))


def baddbmm(module):
    module.baddbmm(new(S), new(2, S, S), new(2, S, S))


def bmm(module):
    module.bmm(new(2, S, S, dtype=FP16), new(2, S, S, dtype=FP16).mT)


def mm_into_float32(module):
    module.mm(new(S, S), new(S, S), FP32)


def linear(module):
    module.linear(new(S, S), new(S, S).T, new(S))


def gelu(module, trains):
    module.linear_gelu_tanh(new(S, S, trains=trains), new(S, S), new(S))


def capped(module):
    module.capped(trained(S, S), new(S, S), new(S), cap=30.0, skip=new(S, S))


def swiglu(module):
    module.swiglu(new(S, S), new(S, S), new(S, S))


def quantised(module):
    adapter = [new(RANK, S), new(S, RANK)] if "lora" in module.__all__[1] else []
    function = getattr(module, module.__all__[-2])
    function(new(256, S), *module.quantize(new(S, S)), *adapter)


def nested_nf4(module):
    weight, scale = module.quantize(new(S, S))
    nested = new(256, dtype=FP32), new(S * S // 64 // 256, dtype=FP32), new(dtype=FP32)
    module.linear_nf4(new(256, S), weight, scale.byte(), nested=nested)


def lora(module):
    train(module.linear_lora(trained(S, S), new(S, S), trained(RANK, S), trained(S, RANK), new(S)))


def lora_in_float32(module):
    shapes = (S, S), (S, S), (RANK, S), (S, RANK)
    module.linear_lora(*(new(*shape, dtype=FP32) for shape in shapes))


def loss(module):
    """Two chunks, so that the head's gradient is both stored and added to."""
    tensors = trained(2 * S, S), trained(S, S), torch.zeros(2 * S, dtype=torch.int64)
    train(module.linear_cross_entropy(*tensors, max_scratch=2 * S * S))


def logits(module, dtype, trains, **options):
    """Only the head trains, in one chunk, so the forward pass has no product but the logits."""
    tensors = new(S, S, dtype=dtype), new(S, S, dtype=dtype, trains=trains)
    getattr(module, module.__all__[-1])(*tensors, torch.zeros(S, dtype=torch.int64), **options)


def grouped_mm(module, dtype=BF16):
    tensors = trained(S, S, dtype=dtype), trained(4, S, S, dtype=dtype)
    train(module.grouped_mm(*tensors, offs=torch.zeros(4, dtype=torch.int32)))


def experts(module):
    weights, index = (trained(4, 2 * S, S), trained(4, S, S)), torch.zeros(S, 2, dtype=torch.int64)
    train(module.experts(trained(S, S), *weights, index, trained(S, 2)))


def experts_of_gpt_oss(function, trains, **adapters):
    weights = new(4, S, 2 * S, trains=trains).mT, new(4, S, S, trains=trains).mT
    tensors = trained(S, S), *weights, torch.zeros(S, 2, dtype=torch.int64), trained(S, 2)
    biases = {"gate_up_bias": trained(4, 2 * S), "down_bias": trained(4, S)}
    train(function(*tensors, **biases, **adapters, gate_limit=7.0, interleaved=True))


def experts_with_limits(module):
    experts_of_gpt_oss(module.experts, trains=True)
    weights, index = (new(4, 2 * S, S), new(4, S, S)), torch.zeros(S, 2, dtype=torch.int64)
    bias = new(4, 2 * S)
    train(module.experts(trained(S, S), *weights, index, new(S, 2), gate_up_bias=bias, alpha=2))


def experts_with_adapters(module):
    given = {"gate_up_lora_a": trained(4, RANK, S), "gate_up_lora_b": trained(4, 2 * S, RANK)}
    given |= {"down_lora_a": trained(4, RANK, S), "down_lora_b": trained(4, S, RANK)}
    weights, index = (new(4, 2 * S, S), new(4, S, S)), torch.zeros(S, 2, dtype=torch.int64)
    train(module.experts_lora(trained(S, S), *weights, index, trained(S, 2), **given))
    experts_of_gpt_oss(module.experts_lora, trains=False, **given)


def adapters(**layers):
    found = {f"{name}_lora_a": trained(RANK, S) for name in layers}
    return found | {f"{name}_lora_b": trained(rows, RANK) for name, rows in layers.items()}


def log_probs(module):
    target = torch.zeros(S, dtype=torch.int64)
    found = module.linear_log_probs(trained(S, S), trained(S, S), target)
    train(found.log_prob + found.entropy)


def mlp(module):
    x, weights = trained(S, S), [trained(S, S) for _ in range(3)]
    train(module.mlp(x, *weights, norm_weight=trained(S), residual=x))


def mlp_with_adapters(module):
    x, weights = trained(S, S), [new(S, S) for _ in range(3)]
    train(module.mlp_lora(x, *weights, residual=x, **adapters(gate=S, up=S, down=S)))


def qkv(module):
    weights = new(S, S), new(S // 4, S), new(S // 4, S)
    given = adapters(q=S, v=S // 4)
    train(module.qkv_lora(trained(1, S, S), *weights, head_dim=64, **given)[0])


def scaled_mm(module, dtype, k=S):
    a, b = new(S, k, dtype=dtype), new(S, k, dtype=dtype).T
    module.scaled_mm(a, b, new(S, 1, dtype=FP32), new(1, S, dtype=FP32), new(S))


def linear_in_training(module):
    train(module.linear(trained(S, S), new(S, S), new(S)))


def stored_qkv(module):
    given = {}
    for prefix in "qkv":
        given[f"{prefix}_weight"], given[f"{prefix}_scale"] = module.quantize(new(S, S))
    module.qkv_fp8(new(1, S, S), head_dim=64, **given)


class Case(NamedTuple):
    command: str
    program: object
    # A slice has no epilogue, so only a case with a K loop or a layout of its own compiles those.
    slices: bool = False
    tf32: bool = False
    may_spill: bool = False


CAPPED = '--name capped --epilogue "cap * tanh(x / cap){}" --input cap:scalar'
SMOOTHED = {"label_smoothing": 0.1, "weight": torch.ones(S)}
CASES = {
    "addmm in training": Case("addmm --bias row", addmm_in_training, slices=True),
    "addmm, column": Case("addmm --bias column", partial(addmm, bias=(S,))),
    "addmm, full": Case("addmm --bias full", partial(addmm, bias=(S, S)), may_spill=True),
    "fp32": Case("addmm --dtype fp32", partial(addmm_in_training, dtype=FP32), slices=True),
    "tf32": Case("addmm --dtype fp32", partial(addmm, bias=(S,), dtype=FP32), True, tf32=True),
    "baddbmm": Case("baddbmm", baddbmm, slices=True),
    "bmm": Case("bmm --dtype fp16", bmm),
    "mm into fp32": Case("mm", mm_into_float32),
    "linear": Case("linear", linear),
    "gelu": Case("linear --activation gelu_tanh", partial(gelu, trains=False)),
    "gelu in training": Case(
        "linear --activation gelu_tanh", partial(gelu, trains=True), may_spill=True
    ),
    "epilogue": Case(
        f"linear {CAPPED.format(' + skip')} --input skip:full", capped, may_spill=True
    ),
    "swiglu": Case("swiglu", swiglu),
    "fp8": Case("linear --weights fp8", quantised, slices=True),
    "int8": Case("linear --weights int8", quantised, slices=True),
    "int4": Case("linear --weights int4", quantised, slices=True),
    "nf4": Case("linear --weights nf4", nested_nf4, slices=True),
    "lora": Case("linear --lora", lora, slices=True),
    "lora in fp32": Case("linear --lora --dtype fp32", lora_in_float32, may_spill=True),
    "int4 with lora": Case("linear --weights int4 --lora", quantised),
    "loss": Case("linear_cross_entropy", loss, slices=True, may_spill=True),
    "loss in inference": Case(
        "linear_cross_entropy",
        partial(logits, dtype=BF16, trains=False, **SMOOTHED),
        may_spill=True,
    ),
    "loss in fp16 with a cap": Case(
        f"linear_cross_entropy --dtype fp16 {CAPPED.format('')}",
        partial(logits, dtype=FP16, trains=True, cap=30.0, **SMOOTHED),
        may_spill=True,
    ),
    "loss in fp32": Case(
        "linear_cross_entropy --dtype fp32",
        partial(logits, dtype=FP32, trains=True),
        may_spill=True,
    ),
    "grouped_mm": Case("grouped_mm", grouped_mm),
    "grouped_mm in fp32": Case(
        "grouped_mm --dtype fp32", partial(grouped_mm, dtype=FP32), may_spill=True
    ),
    "log-probabilities": Case("linear_log_probs", log_probs, may_spill=True),
    "experts": Case("experts", experts, may_spill=True),
    "experts with limits": Case("experts", experts_with_limits, may_spill=True),
    "experts with lora": Case("experts --lora", experts_with_adapters, may_spill=True),
    "mlp": Case("mlp", mlp, may_spill=True),
    "mlp with lora": Case("mlp --lora", mlp_with_adapters, may_spill=True),
    "qkv with lora": Case("qkv --lora", qkv),
    "scaled int8": Case("scaled_mm --math int8", partial(scaled_mm, dtype=INT8)),
    "scaled fp8": Case("scaled_mm --math fp8", partial(scaled_mm, dtype=FP8)),
    "a long sum of int8": Case("scaled_mm --math int8", partial(scaled_mm, dtype=INT8, k=2**17)),
    "linear in fp8": Case("linear --math fp8", linear_in_training),
    "mlp in int8 with lora": Case("mlp --math int8 --lora", mlp_with_adapters, may_spill=True),
    "mlp in fp8": Case("mlp --math fp8", mlp, may_spill=True),
    "qkv on stored fp8": Case("qkv --weights fp8 --math fp8", stored_qkv),
}


def test_every_op_with_a_product_has_a_case():
    covered = {parse_command(case.command).op.name for case in CASES.values()}
    assert covered == {name for name, op in OPS.items() if op.product}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_each_tile_fits_and_is_not_serialised(apart, tmp_path, case):
    (tmp_path / "module.py").write_text(render_module(parse_command(case.command)))
    kernels = apart(compile_every_tile, tmp_path / "module", case.program, case.slices, case.tf32)
    assert len({each.tile for each in kernels}) > 1
    assert any(each.kernel.endswith("_slice_kernel") for each in kernels) == case.slices
    assert [each for each in kernels if each.serialised] == []
    assert [each for each in kernels if each.shared > SHARED_BYTES] == []
    # With one program fewer on each SM than the planner counts on, a tile is a third slower.
    by_tma = [each for each in kernels if "tma=True" in each.tile and each.per_sm == 2]
    assert [each for each in by_tma if each.resident < 2] == []
    if not case.may_spill:  # An adapter's thin product, the one with `scaling`, has few columns.
        assert [each for each in kernels if each.spills and "scaling" not in each.given] == []
