"""Quantised weights, made and widened without the module, and a check against torch and float64."""

import torch
import torch.nn.functional as F
from support import DEVICE, DTYPES, assert_within_bound, load, randn

from kgen.runtime.weights.nf4 import _NF4_TABLE

FORMATS = ["fp8", "int8", "int4"]  # Those with a layer. nf4 has none.
# What shares a scale: the tensor, a row, a block of 128 x 128, or a group of that many values.
LAYOUTS = [
    *(("fp8", each) for each in ("tensor", "row", "block")),
    *(("int8", each) for each in ("tensor", "row", 128)),
    *(("int4", each) for each in ("row", 32, 64, 128)),
    ("nf4", 64),
]
FINEST = {"fp8": "block", "int8": 128, "int4": 128, "nf4": 64}
# As bitsandbytes has it, which test_nf4.py checks.
NF4 = torch.tensor(_NF4_TABLE.value)


def module_of(kind, dtype=torch.bfloat16, flags=""):
    name = next(name for name in DTYPES if DTYPES[name] == dtype)
    return load(f"linear --weights {kind} --dtype {name} {flags}")


def function_of(module):
    return getattr(module, module.__all__[-2])


def layer_of(module):
    return getattr(module, module.__all__[1])


def pack(values):
    """Eight values of -8 to 7 in each word, as compressed-tensors stores them."""
    nibbles = (values + 8).to(torch.uint8)
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).contiguous().view(torch.int32)


def quantised_weight(kind, layout, n, k, dtype=torch.bfloat16):
    """The weight, its scale, and their product in float64. Values cover the format's range."""
    if kind == "fp8":
        weight = (torch.randn(n, k) * 3 ** (torch.rand(n, k) * 9 - 4)).clamp(-448, 448)
        weight = weight.to(torch.float8_e4m3fn)
        values = weight.double()
    elif kind == "nf4":
        weight = torch.randint(256, (n, k // 2), dtype=torch.uint8)
        values = NF4[torch.stack([weight // 16, weight % 16], 2).flatten(1).long()].double()
    else:
        most = 128 if kind == "int8" else 8
        values = torch.randint(-most, most, (n, k))
        weight = values.to(torch.int8) if kind == "int8" else pack(values)
    height, width = {"tensor": (n, k), "row": (1, k), "block": (128, 128)}.get(layout, (1, layout))
    rows, cols = torch.arange(n) // height, torch.arange(k) // width
    unit = 1 / (values.double().std() * k**0.5)
    scale = ((torch.rand(rows[-1] + 1, cols[-1] + 1) + 0.25) * unit).to(dtype)
    exact = values * scale.double()[rows][:, cols]
    scale = scale.flatten() if layout == "tensor" else scale
    return weight.to(DEVICE), scale.to(DEVICE), exact.to(DEVICE)


def assert_right(function, x, weight, scale, exact, bias=None, then=None, train=False, **extra):
    """`then` is the epilogue, which takes `extra`. With `train`, the gradients are checked too."""
    tensors = {"input": x, "bias": bias} | extra
    tensors = {name: t for name, t in tensors.items() if t is not None}
    grad = randn(*x.shape[:-1], len(exact), dtype=x.dtype)

    def step(call, change):
        leaves = {name: change(t.detach()).requires_grad_(train) for name, t in tensors.items()}
        result = call(**leaves)
        grads = torch.autograd.grad(result, [*leaves.values()], change(grad)) if train else ()
        return result, *grads

    def by_torch(wide):
        def call(input, bias=None, **extra):
            result = F.linear(input, wide, bias)
            return then(result, **extra) if then else result

        return call

    def size(input, bias=0, **extra):
        return sum(extra.values(), input @ exact.abs().T + bias)

    ours = step(lambda **given: function(weight=weight, scale=scale, **given), torch.Tensor.detach)
    torchs = step(by_torch(exact.to(x.dtype)), torch.Tensor.detach)
    exacts = step(by_torch(exact), torch.Tensor.double)
    sizes = step(size, lambda t: t.double().abs())
    for found in zip(ours, torchs, exacts, sizes, strict=True):
        assert_within_bound(*found[:3], found[3].detach().nan_to_num(0, 0))
    return ours[0]
