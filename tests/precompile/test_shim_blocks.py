"""The shims of mlp and qkv plan what a decoder's calls ask Triton for."""

from functools import partial

import pytest
import torch
from shim_probes import compile_kernels, launched, planned

M, N, K, HEAD, RANK = 200, 512, 256, 64, 8
HEADS = {"head_dim": HEAD, "kv_heads": 2}


def new(*shape, trains=True, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=trains)


def adapter(prefix, n, k):
    return {f"{prefix}lora_a": new(RANK, k), f"{prefix}lora_b": new(n, RANK)}


def infer_and_train(call):
    with torch.no_grad():
        call()
    result = call()
    result.backward(torch.zeros_like(result))


def mlp(module):
    x, weights = new(4, M // 4, K), (new(N, K), new(N, K), new(K, N))
    infer_and_train(lambda: module.mlp(x, *weights, norm_weight=new(K), residual=x))


def mlp_with_one_adapter(module):
    x, weights = new(M, K), [new(*shape, trains=False) for shape in ((N, K), (N, K), (K, N))]
    infer_and_train(lambda: module.mlp_lora(x, *weights, dropout=0.1, **adapter("up_", N, K)))


def attention(module):
    weights, cos = (new(N, K), new(2 * HEAD, K), new(2 * HEAD, K)), new(1, 50, HEAD, trains=False)
    options = {"head_dim": HEAD, "cos": cos, "sin": cos, "return_input": True}

    def call():
        *heads, x = module.qkv(new(4, 50, K), *weights, norm_weight=new(K), **options)
        mixed = torch.nn.functional.scaled_dot_product_attention(*heads, enable_gqa=True)
        return module.qkv_projection(mixed.transpose(1, 2).flatten(2), new(K, N), residual=x)

    infer_and_train(call)


def nested_nf4(prefix, n, k):
    frozen = partial(new, trains=False)
    nested = [frozen(*size, dtype=torch.float32) for size in ([256], [n * k // 64 // 256], [])]
    stored = {"weight": (n, k // 2), "scale": (n, k // 64)}
    found = {prefix + key: frozen(*shape, dtype=torch.uint8) for key, shape in stored.items()}
    return found | {f"{prefix}nested": nested} | adapter(prefix, n, k)


def qlora(module):
    given = nested_nf4("gate_", N, K) | nested_nf4("up_", N, K) | nested_nf4("down_", K, N)
    x = new(M, K)
    infer_and_train(lambda: module.mlp_nf4_lora(x, norm_weight=new(K), residual=x, **given))


ONE_ADAPTER = {"given": ["up_lora_a", "up_lora_b"], "rank": RANK, "dropout": True}
FROZEN = {"frozen": ["gate_weight", "up_weight", "down_weight"]}


@pytest.mark.parametrize(
    "name, program, flags",
    [
        ("mlp_bf16", mlp, {}),
        ("mlp_lora_bf16", mlp_with_one_adapter, ONE_ADAPTER | FROZEN),
        ("qkv_bf16", attention, HEADS),
        ("mlp_nf4_lora_bf16", qlora, {"rank": RANK, "scales": "nested"}),
    ],
)
def test_flags_describe_the_call(apart, name, program, flags):
    wanted = apart(launched, name, program)
    found = apart(planned, name, [(M, N, K)], gpu="h100", backward=True, **flags)
    assert wanted and set(wanted) <= set(found)


def gelu_mlp(module):
    x, options = new(M, K), {"gate_bias": new(N), "down_bias": new(K)}
    infer_and_train(lambda: module.mlp(x, new(N, K), None, new(K, N), **options))


def packed(module):
    norm = {"norm_weight": new(K), "norm_bias": new(K), "centered": True}

    def call():
        rows, x = module.qkv_packed(new(4, 50, K), new(N, K), qkv_bias=new(N), **norm)
        return module.qkv_projection(rows[..., :K].clone(), new(K, K), residual=x)

    infer_and_train(call)


def under_autocast(module):
    wide = partial(new, dtype=torch.float32)
    weights = wide(N, K), wide(N, K), wide(K, N)
    for x in wide(2 * M, K), new(2 * M, K):
        call = partial(module.mlp, x, *weights, norm_weight=wide(K), residual=x)
        infer_and_train(torch.autocast("cpu", torch.bfloat16)(call))


def test_a_row_describes_a_call_that_casts_its_weights(apart, tmp_path):
    rows = f"m,n,k,given\n{2 * M},{N},{K},norm_weight residual autocast\n"
    (table := tmp_path / "cases.csv").write_text(rows)
    wanted = apart(launched, "mlp_bf16", under_autocast)
    found = apart(planned, "mlp_bf16", [], cases=table, gpu="h100", backward=True)
    assert wanted and set(wanted) <= set(found)


def rope(module):
    q, k = (new(4, 50, heads, HEAD).transpose(1, 2) for heads in (N // HEAD, 2))
    cos = new(1, 50, HEAD, trains=False)
    results = module.qkv_rope(q, k, cos, cos)
    torch.autograd.backward(results, [torch.zeros_like(x) for x in results])


@pytest.mark.parametrize(
    "name, program, given",
    [
        ("mlp_bf16", gelu_mlp, "gate_bias down_bias ungated"),
        ("qkv_bf16", attention, "norm_weight residual cos sin head_dim=64 kv_heads=2"),
        ("qkv_bf16", packed, "packed norm_weight norm_bias centered qkv_bias residual"),
        ("qkv_bf16", rope, "rope cos sin head_dim=64 kv_heads=2"),
    ],
)
def test_a_row_describes_the_call(apart, tmp_path, name, program, given):
    (table := tmp_path / "cases.csv").write_text(f"m,n,k,given\n{M},{N},{K},{given}\n")
    wanted = apart(launched, name, program)
    found = apart(planned, name, [], cases=table, gpu="h100", backward=True)
    assert wanted and set(wanted) <= set(found)


@pytest.mark.parametrize(
    "name, flags, message",
    [
        ("qkv_bf16", {}, "head_dim must be 1 or more"),
        ("qkv_bf16", {"head_dim": 96}, "N must be a multiple of head_dim"),
        ("mlp_bf16", {"rank": 8}, "rank does not apply"),
        ("mlp_bf16", {"given": "cos"}, "given takes residual"),
    ],
)
def test_wrong_flags_are_refused(apart, name, flags, message):
    with pytest.raises(ValueError, match=message):
        apart(partial(planned, gpu="h100", **flags), name, [(M, N, K)])


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["h100", "l4"])
@pytest.mark.parametrize(
    "name, flags",
    [
        ("mlp_lora_bf16", {"rank": RANK}),
        ("mlp_nf4_lora_bf16", {"rank": RANK, "scales": "nested"}),
        ("qkv_fp8_bf16", HEADS | {"scales": "block"}),
        ("mlp_bf16", {"given": ["centered", "norm_weight", "norm_bias", "post_norm_weight"]}),
        ("qkv_bf16", HEADS | {"given": ["cos", "sin", "q_norm_weight", "k_bias"]}),
        ("qkv_bf16", HEADS | {"given": ["cos", "sin", "interleaved"], "rotated": 32}),
    ],
)
def test_each_kernel_of_a_step_compiles(apart, cache, name, flags, gpu):
    apart(compile_kernels, name, f"{M},{N},{K}", gpu=gpu, backward=True, grad="dense", **flags)
    compiled = {path.stem for path in cache.glob("*/*.cubin")}
    assert {"_heads_gradient_kernel", "_gate_gradient_kernel"} & compiled
