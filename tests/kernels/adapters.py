"""Inputs for a layer with an adapter, and its comparison with torch and with float64."""

import torch
import torch.nn.functional as F
from groups import step
from support import assert_each_within_bound, load, randn

LORA = "linear --lora"
SCALING = 1.7  # No power of two, so it would show a rounding too many.


def function_of(command=LORA):
    module = load(command)
    return getattr(module, module.__all__[1])


def lora_inputs(m=(2, 20), n=72, k=80, rank=16, dtype=torch.bfloat16, dropout=False):
    """The adapter's term is about as large as the weight's."""
    rows = m if isinstance(m, tuple) else (m,)
    found = {
        "input": randn(*rows, k, dtype=dtype),
        "weight": randn(n, k, dtype=dtype) / max(k, 1) ** 0.5,
        "lora_a": randn(rank, k, dtype=dtype) / max(k, 1) ** 0.5,
        "lora_b": randn(n, rank, dtype=dtype) / rank**0.5,
        "bias": randn(n, dtype=dtype),
    }
    return found | ({"lora_input": F.dropout(found["input"], 0.3)} if dropout else {})


def by_torch(input, weight, lora_a, lora_b, bias=None, lora_input=None, scaling=1.0, then=None):
    low = F.linear(input if lora_input is None else lora_input, lora_a)
    result = F.linear(input, weight, bias) + F.linear(low, lora_b) * scaling
    return then(result) if then else result


def assert_right(function, inputs, frozen=(), then=None, exact_weight=None, scaling=SCALING):
    """The result and each gradient are within the project's bound. `then` is the epilogue."""
    options = {"frozen": frozen, "scaling": scaling}
    ours = step(function, inputs, **options)
    torchs = step(by_torch, inputs, then=then, **options)
    inputs = inputs if exact_weight is None else inputs | {"weight": exact_weight}
    exact = step(by_torch, inputs, change=torch.Tensor.double, then=then, **options)
    options["scaling"] = abs(scaling)
    sizes = step(by_torch, inputs, change=lambda x: x.double().abs(), **options)
    assert ours.keys() == exact.keys()
    assert_each_within_bound(ours, torchs, exact, sizes)
    return ours
