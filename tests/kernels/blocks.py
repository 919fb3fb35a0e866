"""The ops of a block beside torch's own functions, and the check between them."""

import torch
import torch.nn.functional as F
from support import assert_within_bound, randn

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu_squared": lambda x: F.relu(x).square(),
}
BF16 = torch.bfloat16


def layer_arguments(prefix, n, k, dtype, bias=False, rank=0):
    found = {f"{prefix}weight": randn(n, k, dtype=dtype) / k**0.5}
    if bias:
        found[f"{prefix}bias"] = randn(n, dtype=dtype)
    if rank:
        found[f"{prefix}lora_a"] = randn(rank, k, dtype=dtype) / k**0.5
        found[f"{prefix}lora_b"] = randn(n, rank, dtype=dtype) / rank**0.5
    return found


def vectors(size, dtype, *names):
    return {name: 1 + randn(size, dtype=dtype) / 4 for name in names}


def mlp_arguments(lead=(2, 20), hidden=48, inner=80, dtype=BF16, bias=False, ranks=(0, 0, 0)):
    found = {"input": randn(*lead, hidden, dtype=dtype)}
    shapes = {"gate_": (inner, hidden), "up_": (inner, hidden), "down_": (hidden, inner)}
    for (prefix, shape), rank in zip(shapes.items(), ranks, strict=True):
        found |= layer_arguments(prefix, *shape, dtype, bias, rank)
    return found


def qkv_arguments(
    batch=2, length=9, hidden=48, heads=(4, 2), size=32, dtype=BF16, bias=False, ranks=(0, 0, 0)
):
    found = {"input": randn(batch, length, hidden, dtype=dtype), "head_dim": size}
    for prefix, count, rank in zip(("q_", "k_", "v_"), (*heads, heads[1]), ranks, strict=True):
        found |= layer_arguments(prefix, count * size, hidden, dtype, bias, rank)
    return found


def tables(batch, length, width, dtype=BF16):
    """Unlike a model's, the two halves differ, so that reading the wrong one shows."""
    angles = 3 * randn(batch, length, width, dtype=torch.float32)
    return {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}


def _norm(x, given, name, centered=None):
    if (weight := given.get(f"{name}_weight")) is None:
        return x
    wide = torch.promote_types(x.dtype, torch.float32)
    gain, eps = weight.to(wide) + given.get("norm_offset", 0), given.get("eps", 1e-6)
    is_centered = given.get("centered") if centered is None else centered
    if is_centered:
        normed = F.layer_norm(x.to(wide), gain.shape, gain, None, eps)
    else:
        normed = F.rms_norm(x.to(wide), gain.shape, gain, eps)
    return (normed + given.get(f"{name}_bias", 0)).to(x.dtype)


def _layer(x, given, prefix, number):
    y = F.linear(x, given[f"{prefix}weight"], given.get(f"{prefix}bias"))
    if (a := given.get(f"{prefix}lora_a")) is None:
        return y
    scaling, p = (given.get(*each) for each in (("scaling", 1), ("dropout", 0)))
    scaling, p = (each[number] if isinstance(each, tuple) else each for each in (scaling, p))
    if p:  # The mask of the adapter's own dtype, whatever precision this runs in.
        ones = torch.ones_like(x, dtype=given.get("mask_dtype", torch.float32))
        x = x * (F.dropout(ones, p) != 0) / (1 - p)
    return y + F.linear(F.linear(x.to(a.dtype), a), given[f"{prefix}lora_b"]).to(y.dtype) * scaling


def _last(x, given, prefix, number):
    return _norm(_layer(x, given, prefix, number), given, "post_norm") + given.get("residual", 0)


def mlp_by_torch(activation="silu", **given):
    x = _norm(given["input"], given, "norm")
    middle = ACTIVATIONS[activation](_layer(x, given, "gate_", 0))
    if given["up_weight"] is not None:
        middle = middle * _layer(x, given, "up_", 1)
    return _last(middle, given, "down_", 2)


def projection_by_torch(**given):
    return _last(given["input"], given, "", 0)


def packed_arguments(lead=(2, 20), hidden=48, height=72, dtype=BF16, bias=True, rank=0):
    found = {"input": randn(*lead, hidden, dtype=dtype)}
    return found | layer_arguments("qkv_", height, hidden, dtype, bias, rank)


def packed_by_torch(**given):
    return _layer(_norm(given["input"], given, "norm"), given, "qkv_", 0), given["input"]


def _rotated(y, given):
    cos, sin = given["cos"][:, :, None], given["sin"][:, :, None]
    places = torch.arange(width := cos.shape[-1], device=y.device)
    partners = places ^ 1 if given.get("interleaved") else (places + width // 2) % width
    turned = y[..., partners] * (places - partners).sign()
    return torch.cat([(y[..., :width] * cos + turned * sin).to(y.dtype), y[..., width:]], -1)


def rope_by_torch(**given):
    return tuple(_rotated(given[name].transpose(1, 2), given).transpose(1, 2) for name in "qk")


def qkv_by_torch(**given):
    x, heads = _norm(given["input"], given, "norm"), []
    for number, name in enumerate("qkv"):
        y = _layer(x, given, f"{name}_", number).unflatten(2, (-1, given["head_dim"]))
        y = _norm(y, given, f"{name}_norm", centered=False)
        if name != "v" and "cos" in given:
            y = _rotated(y, given)
        heads.append(y.transpose(1, 2))
    return (*heads, given["input"]) if given.get("return_input") else tuple(heads)


def step(function, given, upstream=None, frozen=(), dtype=None):
    """Each result and each gradient, by name. Equal tensors stay one tensor."""
    leaves = {}
    for name, x in given.items():
        if isinstance(x, torch.Tensor) and id(x) not in leaves:
            trains = name not in (*frozen, "cos", "sin")
            leaves[id(x)] = name, x.detach().to(dtype or x.dtype).requires_grad_(trains)
    torch.manual_seed(1)  # For dropout.
    results = function(**{name: leaves.get(id(x), (name, x))[1] for name, x in given.items()})
    results = results if isinstance(results, tuple) else (results,)
    upstream = upstream or [randn(*x.shape, dtype=x.dtype) for x in results]
    trained = {name: x for name, x in leaves.values() if x.requires_grad}
    pairs = [(x, g.to(x.dtype)) for x, g in zip(results, upstream, strict=True) if x.requires_grad]
    outputs, grads = zip(*pairs, strict=True) if pairs else ((), ())
    found = torch.autograd.grad(outputs, [*trained.values()], grads) if trained else ()
    named = {f"result {i}": x.detach() for i, x in enumerate(results)}
    return named | dict(zip(trained, found, strict=True)), upstream


def assert_right(function, by_torch, given, frozen=()):
    ours, upstream = step(function, given, frozen=frozen)
    torchs, _ = step(by_torch, given, upstream, frozen)
    exact, _ = step(by_torch, given, upstream, frozen, torch.float64)
    assert ours.keys() == exact.keys()
    for name, x in exact.items():
        try:
            assert_within_bound(ours[name], torchs[name], x, x.abs().amax() if x.numel() else 0)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None
