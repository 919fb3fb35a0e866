"""Trains a layer over every M of a shape such as 1-300,256,512, and prints what was compiled."""

import json
import re
import sys

import torch
import torch.nn.functional as F
import triton
from shim_probes import load, shim_of

NAME = sys.argv[2]  # A linear with gelu_tanh, as shim_probes.load takes it.

compiled, cached = [], []
triton.knobs.compilation.listener = lambda src, cache_hit, **_: (
    cached if cache_hit else compiled
).append(src.name)

# With no `gpu`, the shim asks the card. The training below shows that it leaves no trace.
missing = shim_of(NAME).precompile(sys.argv[1], backward=True, check=True)

first, last, n, k = map(int, re.split("[-,]", sys.argv[1]))
layer = load(NAME).LinearGeluTanh(k, n, device="cuda", dtype=torch.bfloat16)
for m in range(first, last + 1):
    x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    layer(x).square().mean().backward()
    layer(x).sum().backward()
    with torch.no_grad():
        result = layer(x)
with torch.no_grad():
    exact = F.linear(x.double(), layer.weight.double(), layer.bias.double())
    torch.testing.assert_close(
        result.double(), F.gelu(exact, approximate="tanh"), atol=0.01, rtol=0.01
    )
print(json.dumps({"missing": missing, "compiled": compiled, "cached": len(cached)}))
