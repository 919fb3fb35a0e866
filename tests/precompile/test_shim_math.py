"""The shim of a module with --math plans what its calls ask Triton for."""

from functools import partial

import pytest
import torch
from shim_modules import spec_of
from shim_probes import command, launched, planned

M, N, K, HEAD, RANK = 200, 512, 256, 64, 8
BF16, FP32 = torch.bfloat16, torch.float32
INT8_MM, FP8_MM = "scaled_mm_int8_bf16", "scaled_mm_fp8_bf16"
TRAINING = {"gpu": "h100", "backward": True, "grad": "dense"}
slow = partial(pytest.param, marks=pytest.mark.slow)


def new(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def bytes_of(name, *shape):
    return torch.empty(shape, dtype=getattr(torch, spec_of(name).math.dtype))


def infer_and_train(call):
    with torch.no_grad():
        call()
    if (result := call()).requires_grad:
        result.backward(torch.empty_like(result))


def scaled_mm(name, module, rows=(M,), **changed):
    function = getattr(module, spec_of(name).function)
    for m in rows:
        given = {"mat_a": bytes_of(name, m, K), "mat_b": bytes_of(name, N, K).T, "bias": new(N)}
        given |= {"scale_a": torch.empty(m, 1), "scale_b": torch.empty(1, N)}
        infer_and_train(partial(function, **given | changed))


SCALED_CALLS = {
    "int8": (INT8_MM, {}, {}),
    "fp8": (FP8_MM, {}, {}),
    "no bias": (INT8_MM, {"no_bias": True}, {"bias": None}),
    "copied": (INT8_MM, {"layout": "NN"}, {"mat_b": torch.empty(K, N, dtype=torch.int8)}),
    "fp32": (
        INT8_MM,
        {"out_dtype": "fp32", "fp32": "bias"},
        {"out_dtype": FP32, "bias": new(N, dtype=FP32)},
    ),
    "epilogue": ("scaled_gate", {}, {"gate": new(M, N)}),
}


@pytest.mark.parametrize("case", SCALED_CALLS)
def test_flags_describe_a_call_of_scaled_mm(apart, case):
    name, flags, changed = SCALED_CALLS[case]
    wanted = apart(launched, name, partial(scaled_mm, name, **changed))
    assert wanted and apart(planned, name, [(M, N, K)], **TRAINING, **flags) == wanted


def with_one_scale(argument, module):
    for shape in (), (1,), (1, 1):
        scaled_mm(FP8_MM, module, **{argument: torch.empty(shape)})


@pytest.mark.parametrize("argument", ["scale_a", "scale_b"])
def test_one_scale_for_a_tensor_may_have_any_rank(apart, argument):
    wanted = apart(launched, FP8_MM, partial(with_one_scale, argument))
    assert apart(planned, FP8_MM, [(M, N, K)], **TRAINING, **{argument: "tensor"}) == wanted


@pytest.mark.slow
def test_samples_reach_what_every_size_of_scaled_mm_does(apart, form):
    path, rows = form(INT8_MM), range(1, 300)
    wanted = apart(launched, path, partial(scaled_mm, INT8_MM, rows=rows))
    assert apart(planned, path, [(rows, N, K)], **TRAINING) == wanted


def test_a_row_of_scaled_mm_may_have_no_bias(apart, tmp_path):
    (table := tmp_path / "cases.csv").write_text(f"op,m,n,k,bias\nscaled_mm,{M},{N},{K},none\n")
    wanted = apart(launched, INT8_MM, partial(scaled_mm, INT8_MM, bias=None))
    assert apart(planned, INT8_MM, [], cases=table, gpu="h100") == wanted


def layer(name, prefix, n, k):
    """One layer's weight, with the scale and the adapter that this module takes."""
    spec, found = spec_of(name), {"weight": new(n, k)}
    if spec.weights:
        found = {"weight": bytes_of(name, n, k), "scale": torch.empty(n, 1, dtype=BF16)}
    if spec.lora:
        found |= {"lora_a": new(RANK, k), "lora_b": new(n, RANK)}
    return {prefix + key: x for key, x in found.items()}


def linear(name, module, m):
    function = getattr(module, spec_of(name).function)
    return function(new(m, K), bias=new(N), **layer(name, "", N, K))


def mlp(name, module, m):
    function, x = getattr(module, spec_of(name).function), new(m, K)
    layers = layer(name, "gate_", N, K) | layer(name, "up_", N, K) | layer(name, "down_", K, N)
    return function(x, norm_weight=new(K), residual=x, **layers)


def attention(name, module, m):
    spec, cos = spec_of(name), torch.empty(1, m, HEAD, dtype=BF16)
    given = {"head_dim": HEAD, "cos": cos, "sin": cos, "return_input": True}
    for prefix, n in {"q_": N, "k_": 2 * HEAD, "v_": 2 * HEAD}.items():
        given |= layer(name, prefix, n, K)
    *heads, x = getattr(module, spec.function)(new(1, m, K), norm_weight=new(K), **given)
    mixed = torch.nn.functional.scaled_dot_product_attention(*heads, enable_gqa=True)
    project = getattr(module, spec.projection.function)
    return project(mixed.transpose(1, 2).flatten(2), residual=x, **layer(name, "", K, N))


def train(name, rows, module):
    call = {"linear": linear, "mlp": mlp, "qkv": attention}[spec_of(name).op.name]
    for m in rows:
        infer_and_train(partial(call, name, module, m))


def assert_covered(apart, name, rows):
    spec = spec_of(name)
    flags = {"rank": RANK} if spec.lora else {}
    if spec.op.name == "qkv":
        flags |= {"head_dim": HEAD, "kv_heads": 2}
    wanted = apart(launched, name, partial(train, name, rows))
    assert {"_quantise_rows_kernel", "_quantise_columns_kernel"} <= {each[0] for each in wanted}
    assert wanted <= apart(planned, name, [(rows, N, K)], **TRAINING, **flags)


LAYERS = [
    "linear_math_int8_bf16",
    slow("linear_fp8_lora_math_fp8_bf16"),
    slow("mlp_math_fp8_bf16"),
    "mlp_int8_lora_math_int8_bf16",
    slow("qkv_lora_math_int8_bf16"),
    slow("qkv_fp8_math_fp8_bf16"),
]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_products_and_quantisers_are_planned(apart, name):
    assert_covered(apart, name, range(M, M + 1))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear_math_int8_bf16", "mlp_math_fp8_bf16"])
def test_samples_reach_what_every_size_of_a_layer_does(apart, name):
    assert_covered(apart, name, range(1, 140))


@pytest.mark.parametrize("name", [FP8_MM, slow("mlp_math_fp8_bf16")])
def test_a_card_with_no_fp8_is_refused_before_any_other_is_compiled(apart, cache, name):
    outcome = apart(command, name, f"--gpu h100 --gpu a100 --shape {M},{N},{K}")
    assert outcome.code == 2 and not any(cache.glob("*/*.cubin"))
    assert "sm_80 has no fp8 products. Emit it with --math int8" in outcome.err


def test_a_wrong_kind_of_scale_is_refused(apart):
    with pytest.raises(ValueError, match="scale_b takes column, tensor; got row"):
        apart(planned, INT8_MM, [(M, N, K)], gpu="h100", scale_b="row")
