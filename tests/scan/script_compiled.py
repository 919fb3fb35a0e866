"""Inductor draws other numbers for dropout than eager torch, so the output shows which one ran."""

import torch
from torch import nn

torch.manual_seed(0)
model = torch.compile(nn.Sequential(nn.Linear(8, 64), nn.Dropout()))
for _ in range(2):
    loss = model(torch.randn(50, 8)).square().sum()
    loss.backward()
    print(loss.item())
