"""Products with what follows them. Each line's comment says what the scan should see."""

import torch
import torch.nn.functional as F
from torch import nn

a, b, wide = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False), nn.Linear(8, 16)
x, target = torch.randn(2, 3, 8, requires_grad=True), torch.zeros(6, dtype=torch.int64)

with torch.autocast("cpu"):
    results = [
        a(x).sin(),  # Then: -
        x @ torch.randn(8, 9),  # Then: -
        F.gelu(wide(x), approximate="tanh"),  # Then: gelu_tanh
        F.relu(wide(x.transpose(0, 1))),  # Then: relu
        F.relu(a(x)) ** 2,  # Then: relu_squared
        F.silu(a(x)) * x,  # Then: silu
        F.silu(a(x)) * b(x),  # Then: silu gate
        (lambda gate, up: F.gelu(gate) * up)(*wide(x).chunk(2, -1)),  # Then: gelu gate
        x.sin() + a(x),  # Then: residual
        x.sin() + F.dropout(a(x)),  # Then: -
        F.cross_entropy(wide(x).float().flatten(0, 1), target),  # Then: loss
        F.cross_entropy((wide(x) / 2).view(6, 16), target),  # Then: scaled loss
        F.cross_entropy(3 * (wide(x)[..., :9] / 3).tanh().view(6, 9), target),  # Then: capped loss
    ]
    shared = a(x)  # Then: -
    results += [F.relu(shared), shared]
    with torch.inference_mode():
        F.silu(wide(x))  # Then: silu
sum(result.sum() for result in results).backward()
