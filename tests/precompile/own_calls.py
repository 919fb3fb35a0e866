"""Calls of the loss and of the grouped ops, as a program makes them. No value matters.

Tensors are made on torch's default device.
"""

import torch

BF16 = torch.bfloat16


def _new(frozen=(), dtype=BF16, **shapes):
    return {
        name: torch.zeros(shape, dtype=dtype, requires_grad=name not in frozen)
        for name, shape in shapes.items()
    }


def _train(function, tensors, **others):
    """An inference call, and a training call with a dense gradient and with that of a sum."""
    with torch.no_grad():
        function(**tensors, **others)
    result = function(**tensors, **others)
    leaves = [x for x in tensors.values() if x.requires_grad]
    for grad in (result.new_zeros(result.shape), result.new_ones(()).expand_as(result)):
        torch.autograd.grad(result, leaves, grad, retain_graph=True)


def loss(
    module, m, n, k, bias=True, frozen=(), dtype=BF16, layout="NT", probabilities=False, **options
):
    shapes = {"input": (m, k), "linear_weight": (n, k)} | ({"linear_bias": (n,)} if bias else {})
    tensors, target = _new(frozen, dtype, **shapes), torch.zeros(m, dtype=torch.int64)
    if probabilities:
        target = torch.zeros(m, n)
    if layout == "NN":
        tensors["linear_weight"] = _transposed(tensors["linear_weight"])
    for reduction in ("mean", "sum", "none"):
        function = getattr(module, module.__all__[-1])
        _train(function, tensors, target=target, reduction=reduction, **options)


def grouped_mm(module, g, t, n, k, layout="NN", frozen=(), dtype=BF16, **options):
    if layout == "TN":
        tensors = _new(frozen, dtype, mat_a=(k, t), mat_b=(t, n))
    else:
        tensors = _new(frozen, dtype, mat_a=(t, k), mat_b=(g, k, n))
    for name, letter in zip(("mat_a", "mat_b"), layout, strict=True):
        tensors[name] = _transposed(tensors[name]) if letter == "T" else tensors[name]
    offs = (torch.arange(1, g + 1) * t // g).int()
    _train(module.grouped_mm, tensors, offs=offs, **options)


def experts(module, g, t, i, h, top, index=torch.int64, weights=None, frozen=(), dtype=BF16):
    shapes = {"input": (t, h), "gate_up_weight": (g, 2 * i, h), "down_weight": (g, h, i)}
    tensors = _new(frozen, dtype, **shapes) | _new(frozen, weights or dtype, top_k_weights=(t, top))
    _train(module.experts, tensors, top_k_index=torch.arange(t * top, dtype=index).view(t, top) % g)


def experts_of_gpt_oss(module, g, t, i, h, top, frozen=(), **ranks):
    """`ranks` are by the weights' names."""
    shapes = {"input": (t, h), "gate_up_weight": (g, 2 * i, h), "down_weight": (g, h, i)}
    shapes |= {"top_k_weights": (t, top), "gate_up_bias": (g, 2 * i), "down_bias": (g, h)}
    for name, rank in ranks.items():
        _, n, k = shapes[f"{name}_weight"]
        shapes |= {f"{name}_lora_a": (g, rank, k), f"{name}_lora_b": (g, n, rank)}
    tensors = _new(frozen, **shapes)
    tensors |= {name: _transposed(tensors[name]) for name in ("gate_up_weight", "down_weight")}
    index, function = torch.arange(t * top).view(t, top) % g, getattr(module, module.__all__[-1])
    _train(function, tensors, top_k_index=index, up_limit=7.0, alpha=1.702, interleaved=True)


def _transposed(x):
    return x.detach().mT.contiguous().mT.requires_grad_(x.requires_grad)
