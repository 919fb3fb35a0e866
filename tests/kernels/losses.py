"""Inputs for linear_cross_entropy, and its comparison with torch and with float64."""

import torch
import torch.nn.functional as F
from support import DEVICE, assert_each_within_bound, load, randn

LOSS = "linear_cross_entropy"
ANY_DTYPE = f"{LOSS} --dtype any"
CAPPED = f'{LOSS} --dtype any --name capped --epilogue "cap * tanh(x / cap)" --input cap:scalar'
TENSORS = ("input", "linear_weight", "linear_bias")


def loss_of(command=LOSS):
    module = load(command)
    return getattr(module, module.__all__[-1])


def loss_inputs(tokens=72, vocabulary=300, k=48, dtype=torch.bfloat16, bias=True, spread=2.0):
    """The logits have a standard deviation of `spread`."""
    found = {
        "input": randn(tokens, k, dtype=dtype),
        "linear_weight": randn(vocabulary, k, dtype=dtype) * (spread / max(k, 1) ** 0.5),
        "target": torch.randint(vocabulary, (tokens,)).to(DEVICE),
    }
    return found | ({"linear_bias": randn(vocabulary, dtype=dtype)} if bias else {})


def scratch_for(rows, inputs):
    """The max_scratch that gives chunks of this many rows."""
    each = 10 if inputs["input"].dtype == torch.float32 else 2
    return rows * each * -(-len(inputs["linear_weight"]) // 64) * 64


def by_torch(input, linear_weight, target, linear_bias=None, **options):
    return _from_logits(F.linear(input, linear_weight, linear_bias), target, **options)


def _from_logits(logits, target, cap=None, t=1, max_scratch=None, weight=None, **options):
    logits = (logits if logits.dtype == torch.float64 else logits.float()) / t
    logits = logits if cap is None else cap * torch.tanh(logits / cap)
    weight = None if weight is None else weight.to(logits.dtype)
    loss = F.cross_entropy(logits.flatten(0, -2), target.flatten(), weight, **options)
    return loss.view(target.shape) if options.get("reduction") == "none" else loss


def step(function, inputs, grad=1.0, frozen=(), dtype=None, **options):
    """The loss, and the gradient of each tensor that is not frozen."""
    own = {name: x.detach().to(dtype) for name, x in inputs.items() if name in TENSORS}
    leaves = {name: x.requires_grad_() for name, x in own.items() if name not in frozen}
    loss = function(**inputs | own, **options)
    grad = torch.as_tensor(grad).to(loss).expand_as(loss)
    grads = torch.autograd.grad(loss, list(leaves.values()), grad) if leaves else ()
    return {"loss": loss.detach(), **dict(zip(leaves, grads, strict=True))}


def assert_right(function, inputs, grad=1.0, frozen=(), **options):
    """The loss and each gradient are within the project's bound."""
    ours = step(function, inputs, grad, frozen, **options)
    torchs = step(by_torch, inputs, grad, frozen, **options)
    exact = step(by_torch, inputs, grad, frozen, torch.float64, **options)
    sizes = _magnitudes(inputs, grad, options)
    assert_each_within_bound(ours, torchs, exact, sizes)
    return ours


def _magnitudes(inputs, grad, options):
    """|A| @ |B| for each result. For the loss, that is through each logit's share in it."""
    x, weight, bias = (inputs[name].double() if name in inputs else None for name in TENSORS)
    logits = F.linear(x, weight, bias).detach().requires_grad_()
    loss = _from_logits(logits, inputs["target"], **options)
    shares, d_logits = (
        torch.autograd.grad(loss, logits, each.expand_as(loss), retain_graph=True)[0].abs()
        for each in (loss.new_ones(()), torch.as_tensor(grad).to(loss))
    )
    through = (shares * (x.abs() @ weight.abs().T)).sum(-1)
    return {
        "loss": (through if loss.dim() else through.sum()) + loss.detach().abs(),
        "input": d_logits @ weight.abs(),
        "linear_weight": d_logits.flatten(0, -2).T @ x.abs().flatten(0, -2),
        "linear_bias": d_logits.flatten(0, -2).sum(0),
    }
