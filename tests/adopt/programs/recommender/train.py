"""A recommender's tower of addmm layers, on as many rows as a batch's users have events."""

import argparse
import random

import torch
import torch.nn.functional as F
from torch import nn


class Dense(nn.Module):
    def __init__(self, inputs, outputs, is_last):
        super().__init__()
        self.w = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        self.b = nn.Parameter(torch.zeros(outputs))
        self.is_last = is_last

    def forward(self, x):
        y = torch.addmm(self.b, x, self.w)
        if not self.is_last:
            y = torch.relu(y)
        return y


class Ranker(nn.Module):
    def __init__(self, items, width, layers):
        super().__init__()
        self.items = nn.Embedding(items, width, sparse=True)
        self.gate_w = nn.Parameter(torch.randn(width, width) / width**0.5)
        self.gate_b = nn.Parameter(torch.zeros(width))
        sizes = [width] * layers + [1]
        self.tower = nn.ModuleList(
            Dense(sizes[i], sizes[i + 1], is_last=i == layers - 1) for i in range(layers)
        )

    def forward(self, events):
        x = self.items(events)
        x = x * F.silu(torch.addmm(self.gate_b, x, self.gate_w))
        for layer in self.tower:
            x = layer(x)
        return x.squeeze(1)


parser = argparse.ArgumentParser()
for name, default in {"items": 100_000, "width": 512, "layers": 4, "rows": 60_000}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
args = parser.parse_args()

random.seed(0)
torch.manual_seed(0)
model = Ranker(args.items, args.width, args.layers).to(args.device)
for _ in range(args.steps):
    events = torch.randint(args.items, (random.randint(args.rows // 2, args.rows),))
    events = events.to(args.device)
    with torch.autocast(args.device, torch.bfloat16):
        loss = F.binary_cross_entropy_with_logits(model(events), (events % 2).float())
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad
    model.zero_grad()
    print(f"loss {loss:.4f}")
