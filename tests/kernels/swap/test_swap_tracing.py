"""An MLP is taken for what it computes, whatever its attributes are called."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE
from swapping import assert_same, gradients, swap
from torch import nn

SITES = "gated_silu", "gated_gelu_tanh", "linear_relu", "linear_gelu_tanh", "unaligned"


class Mlp(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(32, 48, bias=False) for _ in range(2))
        self.down_proj, self.act_fn = nn.Linear(48, 32), nn.SiLU()
        self.scale, self.factor, self.compute = nn.Parameter(torch.ones(())), 1.0, compute

    def forward(self, x):
        return self.compute(self, self.gate_proj(x), self.up_proj(x), x)


class Halved(torch.autograd.Function):
    """Changes only the gradient."""

    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: grad / 2)


def hooked(x):
    x.register_hook(torch.neg)
    return x


def kept(module, x):
    module.last = x
    return x


def uncast(layer, x):
    with torch.autocast("cuda", enabled=False):
        return layer(x)


def run(module):
    torch.manual_seed(0)
    x = torch.randn(3, 5, 32).to(DEVICE).requires_grad_()
    module.zero_grad()
    result = module(x)
    result.square().sum().backward()
    return {"result": result.detach(), "x": x.grad, **gradients(module)}


FUSED = {
    "plain": ("gated_silu", lambda m, g, u, x: m.down_proj(m.act_fn(g) * u)),
    "misnamed": ("gated_silu", lambda m, g, u, x: m.down_proj(g * F.silu(u))),
    "spelled out": ("gated_silu", lambda m, g, u, x: m.down_proj(u * g * g.sigmoid())),
    "unused activation": ("gated_gelu_tanh", lambda m, g, u, x: F.gelu(g, approximate="tanh") * u),
    "dropout": ("gated_silu", lambda m, g, u, x: F.dropout(m.act_fn(g) * u, 0.5, m.training)),
}
SKIPPED = {
    "clamped when large": lambda m, g, u, x: m.down_proj(m.act_fn(g.clamp(max=1e35)) * u),
    "sparse when large": lambda m, g, u, x: m.down_proj(m.act_fn(g) * u * (u.abs() < 1e35)),
    "bent when large": lambda m, g, u, x: m.down_proj((m.act_fn(g) - F.relu(g - 1e6)) * u),
    "branches on values": lambda m, g, u, x: m.act_fn(g) * u if g.max() < 1e35 else u,
    "branches on shape": lambda m, g, u, x: m.act_fn(g) * u if x.shape[0] == 1 else u,
    "branches on training": lambda m, g, u, x: m.act_fn(g) * u * (2 if m.training else 1),
    "learned scale": lambda m, g, u, x: m.down_proj(m.act_fn(g * m.scale) * u),
    "scaled": lambda m, g, u, x: m.down_proj(m.act_fn(g) * u * 1.001),
    "scaled after": lambda m, g, u, x: m.down_proj(m.act_fn(g) * u).mul_(2),
    "residual": lambda m, g, u, x: m.down_proj(m.act_fn(g) * u) + x,
    "detached": lambda m, g, u, x: m.down_proj(m.act_fn(g) * u.detach()),
    "own gradient": lambda m, g, u, x: m.down_proj(Halved.apply(m.act_fn(g) * u)),
    "own gradient inside": lambda m, g, u, x: m.down_proj(m.act_fn(Halved.apply(g)) * u),
    "tensor's hook": lambda m, g, u, x: m.down_proj(m.act_fn(hooked(g)) * u),
    "keeps state": lambda m, g, u, x: m.down_proj(m.act_fn(kept(m, g)) * u),
    "own autocast": lambda m, g, u, x: uncast(m.down_proj, m.act_fn(g) * u),
    "no gradient": lambda m, g, u, x: torch.no_grad()(m.down_proj)(m.act_fn(g) * u),
    "halves of axis 1": lambda m, g, u, x: (lambda a, b: F.silu(a) * b)(*g.chunk(2, 1)),
    "two results": lambda m, g, u, x: (m.down_proj(m.act_fn(g) * u), g),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", FUSED)
def test_these_are_fused(name, training):
    kind, compute = FUSED[name]
    module = Mlp(compute).to(DEVICE).train(training)
    expected = run(module)
    report = swap(module, SITES)
    assert_same(run(module), expected)
    assert report.fused == {kind: 1}


@pytest.mark.parametrize("name", SKIPPED)
def test_these_are_skipped(name):
    module = Mlp(SKIPPED[name])
    report = swap(module, SITES)
    assert not report.swapped and list(report.skipped) == [""]
    assert "last" not in vars(module)


@pytest.mark.filterwarnings("ignore:swap")
def test_a_setting_that_changes_later_is_seen():
    module = Mlp(lambda m, g, u, x: m.act_fn(g) * u * m.factor).to(DEVICE)
    unchanged = copy.deepcopy(module)
    report = swap(module, SITES)
    module.factor = unchanged.factor = 2.0
    assert_same(run(module), run(unchanged))
    assert report.stepped_aside == {("gated_silu", "its factor has changed"): 1}


@pytest.mark.filterwarnings("ignore:swap")
def test_a_child_in_another_mode_is_seen():
    class Noise(nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.5, self.training)

    module = nn.Sequential(nn.Linear(32, 48), nn.ReLU(), Noise().eval()).to(DEVICE)
    expected = run(module)
    report = swap(module, SITES)
    assert_same(run(module), expected)
    assert report.stepped_aside == {("linear_relu", "its 2 is in another mode"): 1}


@pytest.mark.filterwarnings("ignore:swap")
def test_a_sequential_has_each_layer_fused_with_its_activation():
    layers = [nn.LayerNorm(32), nn.Linear(32, 48), nn.ReLU(inplace=True), nn.Linear(48, 48)]
    module = nn.Sequential(*layers, nn.ReLU(), nn.Dropout(0.3), nn.Linear(48, 13)).to(DEVICE)
    unchanged = copy.deepcopy(module)
    report = swap(module, SITES)
    assert report.swapped == {"": "linear_relu", "6": "unaligned"}
    assert_same(run(module), run(unchanged))
    for each in module, unchanged:
        each.append(nn.Tanh())
    assert_same(run(module), run(unchanged))
    assert report.fused == {"linear_relu": 1, "unaligned": 2}


def test_a_gate_that_is_broadcast_is_skipped():
    module = Mlp(lambda m, g, u, x: m.act_fn(g) * u)
    module.gate_proj = nn.Linear(32, 1, bias=False)
    assert swap(module, SITES).skipped == {"": "its layers differ in size"}
