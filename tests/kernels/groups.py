"""Inputs for grouped_mm and experts, and their comparison with torch and with float64."""

import itertools

import torch
import torch.nn.functional as F
from support import DEVICE, assert_each_within_bound, load, randn

ACTIVATIONS = {
    "silu": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
# The gate of gpt-oss, with limits that with_exact_gates often passes and never meets.
OSS_GATE = dict(gate_limit=1.25, up_limit=1.75, alpha=1.702, up_offset=1.0, interleaved=True)


def function_of(command):
    module = load(command)
    return getattr(module, module.__all__[-1])


def offsets(sizes):
    return torch.tensor([*itertools.accumulate(sizes)], dtype=torch.int32, device=DEVICE)


def grouped_inputs(sizes, n=40, k=24, dtype=torch.bfloat16, along_k=False, spare=0):
    """`spare` rows lie past the last group. Along K, `k` is the result's height."""
    rows = sum(sizes) + spare
    a, b = (
        randn(rows, k, dtype=dtype),
        randn(*(rows, n) if along_k else (len(sizes), k, n), dtype=dtype),
    )
    return {"mat_a": a.T if along_k else a, "mat_b": b, "offs": offsets(sizes)}


def grouped_by_torch(mat_a, mat_b, offs, out_dtype=None):
    if out_dtype and mat_a.dtype != torch.float64:
        mat_a, mat_b = mat_a.to(out_dtype), mat_b.to(out_dtype)
    groups = [slice(*pair) for pair in itertools.pairwise([0, *offs.tolist()])]
    if mat_b.dim() == 2:
        return torch.stack([mat_a[:, rows] @ mat_b[rows] for rows in groups])
    out = torch.cat([mat_a[rows] @ b for rows, b in zip(groups, mat_b, strict=True)])
    return F.pad(out, (0, 0, 0, len(mat_a) - len(out)))


def expert_inputs(tokens=20, groups=4, top=2, hidden=48, inner=40, dtype=torch.bfloat16):
    """The first experts are chosen most."""
    scores = torch.randn(tokens, groups) - torch.linspace(0, 2, groups)
    weights, index = scores.topk(top)
    return {
        "input": randn(tokens, hidden, dtype=dtype),
        "gate_up_weight": randn(groups, 2 * inner, hidden, dtype=dtype) / max(hidden, 1) ** 0.5,
        "down_weight": randn(groups, hidden, inner, dtype=dtype) / max(inner, 1) ** 0.5,
        "top_k_index": index.to(DEVICE),
        "top_k_weights": weights.softmax(1).to(DEVICE, dtype),
    }


def with_biases(inputs):
    like, (groups, hidden, inner) = inputs["input"], inputs["down_weight"].shape
    return inputs | {
        "gate_up_bias": randn(groups, 2 * inner, dtype=like.dtype),
        "down_bias": randn(groups, hidden, dtype=like.dtype),
    }


def with_adapters(inputs, **ranks):
    """`ranks` are by the weights' names, gate_up and down."""
    inputs = dict(inputs)
    for name, rank in ranks.items():
        dtype, (groups, n, k) = inputs["input"].dtype, inputs[f"{name}_weight"].shape
        inputs[f"{name}_lora_a"] = randn(groups, rank, k, dtype=dtype) / max(k, 1) ** 0.5
        inputs[f"{name}_lora_b"] = randn(groups, n, rank, dtype=dtype) / rank**0.5
    return inputs


def transposed(inputs):
    """With the weights stored as gpt-oss stores them."""
    return inputs | {x: inputs[x].mT.contiguous().mT for x in ("gate_up_weight", "down_weight")}


def with_exact_gates(inputs):
    """Makes the first product exact, so that no rounding takes a value across a limit."""
    exact = {"input": inputs["input"].round().clamp(-1, 1)}
    for name, x in inputs.items():
        if name.startswith("gate_up"):  # Sparse, so that a sum fits in bf16.
            kept = torch.rand(x.shape) < (1 if name.endswith("bias") else 6 / x.shape[-1])
            exact[name] = x.sign() * kept.to(x.device) * (1 if name.endswith("lora_a") else 0.5)
    return inputs | exact


def experts_by_torch(
    input,
    gate_up_weight,
    down_weight,
    top_k_index,
    top_k_weights,
    activation=F.silu,
    interleaved=False,
    scaling=1.0,
    **others,
):
    scalings = scaling if isinstance(scaling, tuple) else (scaling, scaling)

    def project(x, expert, weight, name, scaling):
        bias, a, b = (others.get(f"{name}_{each}") for each in ("bias", "lora_a", "lora_b"))
        y = F.linear(x, weight, None if bias is None else bias[expert].to(x.dtype))
        if a is None:
            return y
        return y + F.linear(F.linear(x, a[expert].to(x.dtype)), b[expert].to(x.dtype)) * scaling

    def gated(gate, up):
        if limit := others.get("gate_limit"):
            gate = gate.clamp(max=limit)
        if limit := others.get("up_limit"):
            up = up.clamp(-limit, limit)
        alpha = others.get("alpha")
        glu = gate * torch.sigmoid(alpha * gate) if alpha else activation(gate)
        return glu * (up + others.get("up_offset", 0))

    parts = input.new_zeros(*top_k_index.shape, input.shape[1])
    for expert, (gate_up, down) in enumerate(zip(gate_up_weight, down_weight, strict=True)):
        chosen = torch.where(top_k_index == expert)
        both = project(input[chosen[0]], expert, gate_up, "gate_up", scalings[0])
        halves = (both[:, ::2], both[:, 1::2]) if interleaved else both.tensor_split(2, 1)
        parts = parts.index_put(chosen, project(gated(*halves), expert, down, "down", scalings[1]))
    return (parts * top_k_weights[..., None]).sum(1).to(input.dtype)


def step(function, inputs, grad=None, frozen=(), change=torch.Tensor.detach, **options):
    """The result, and the gradient of each float tensor that is not frozen."""
    own = {name: change(x.detach()) for name, x in inputs.items() if x.is_floating_point()}
    leaves = {name: x.requires_grad_() for name, x in own.items() if name not in frozen}
    result = function(**inputs | own, **options)
    if grad is None:
        generator = torch.Generator().manual_seed(1)
        grad = torch.randn(result.shape, generator=generator).bfloat16().half().to(result.device)
    wanted = [*leaves.values()]
    grads = torch.autograd.grad(result, wanted, change(grad).to(result.dtype)) if wanted else ()
    return {"result": result.detach(), **dict(zip(leaves, grads, strict=True))}


def assert_right(function, reference, inputs, grad=None, frozen=(), **options):
    """The result and each gradient are within the project's bound."""
    ours = step(function, inputs, grad, frozen, **options)
    torchs, exact, sizes = (
        step(reference, inputs, grad, frozen, change, **options)
        for change in (torch.Tensor.detach, torch.Tensor.double, lambda x: x.double().abs())
    )
    # On absolute values a gate is clamped, and so has no gradient. No sum exceeds its terms' size.
    sizes = {name: torch.maximum(x, exact[name].abs()) for name, x in sizes.items()}
    assert_each_within_bound(ours, torchs, exact, sizes)
    return ours
