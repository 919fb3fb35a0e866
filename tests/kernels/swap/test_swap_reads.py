"""Whatever a module's code reads may change after the swap."""

import copy
import functools
import random
import sys
from types import MethodType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE
from swapping import assert_same, swap
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:swap")
FACTOR = 1.0
FLAGS = SimpleNamespace(factor=1.0)


class Activation(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = functools.partial(F.silu, inplace=False)

    def forward(self, x):
        return self.act(x)


class Mlp(nn.Module):
    factor = 1.0

    def __init__(self, finish):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(32, 48, bias=False) for _ in range(2))
        self.act_fn, self.finish = Activation(), finish
        self.config = SimpleNamespace(dropout=0.0, inner=SimpleNamespace(factor=1.0))
        self.options, self._factor, self.log = {"factor": [1.0]}, 1.0, []

    @property
    def inverse(self):
        return 1 / self._factor

    def forward(self, x):
        return self.finish(self, self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def run(module):
    torch.manual_seed(0)
    return {"y": module(torch.randn(5, 32).to(DEVICE))}


def helper(y):
    return y * FACTOR


def with_cell():
    factor = 1.0

    def change(module, patch):
        nonlocal factor
        factor = 2.0

    return lambda m, y: y * factor, change


CHANGES = {
    "config": (
        lambda m, y: F.dropout(y, m.config.dropout, m.training),
        lambda m, patch: patch.setattr(m.config, "dropout", 0.5),
    ),
    "nested config": (
        lambda m, y: y * m.config.inner.factor,
        lambda m, patch: patch.setattr(m.config.inner, "factor", 2.0),
    ),
    "missing": (
        lambda m, y: y * getattr(m.config, "gain", 1.0),
        lambda m, patch: patch.setattr(m.config, "gain", 2.0, raising=False),
    ),
    "inner function": (lambda m, y: y, lambda m, patch: patch.setattr(m.act_fn, "act", torch.tanh)),
    "private": (lambda m, y: y * m._factor, lambda m, patch: patch.setattr(m, "_factor", 2.0)),
    "property": (lambda m, y: y * m.inverse, lambda m, patch: patch.setattr(m, "_factor", 2.0)),
    "class": (lambda m, y: y * m.factor, lambda m, patch: patch.setattr(Mlp, "factor", 2.0)),
    "container": (
        lambda m, y: y * m.options["factor"][0],
        lambda m, patch: m.options["factor"].insert(0, 2.0),
    ),
    "global": (
        lambda m, y: helper(y),
        lambda m, patch: patch.setattr(sys.modules[__name__], "FACTOR", 2.0),
    ),
    "cell": with_cell(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name, monkeypatch):
    finish, change = CHANGES[name]
    module = Mlp(finish).to(DEVICE)
    unchanged, report = copy.deepcopy(module), swap(module)
    before = run(unchanged)
    assert_same(run(module), before)
    change(module, monkeypatch), change(unchanged, monkeypatch)
    assert not torch.equal(run(unchanged)["y"], before["y"])
    assert_same(run(module), run(unchanged))
    assert report.fused == {"gated_silu": 1} and "has changed" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["config", "global", "inner function"])
def test_a_compiled_module_sees_a_change_too(name, monkeypatch):
    finish, change = CHANGES[name]
    module = Mlp(finish).to(DEVICE)
    unchanged, report = copy.deepcopy(module), swap(module)
    torch.compiler.reset()
    module.compile(backend="eager", fullgraph=True)
    assert_same(run(module), run(unchanged))
    change(module, monkeypatch), change(unchanged, monkeypatch)
    assert_same(run(module), run(unchanged))
    assert report.fused == {"gated_silu": 1}


def test_a_second_swap_looks_again():
    module = Mlp(CHANGES["config"][0]).to(DEVICE)
    swap(module)
    module.config.dropout = 0.5
    expected, report = run(module), swap(module)
    assert_same(run(module), expected)
    assert report.fused == {"gated_silu": 1}


@pytest.mark.parametrize(
    "finish",
    [
        lambda m, y: y * FLAGS.factor,
        lambda m, y: y * (random.random() < 2),
        lambda m, y: y if torch.is_grad_enabled() else 2 * y,
        lambda m, y: m.log.append(1) or y,
    ],
    ids=["global object", "random", "mode", "log"],
)
def test_what_cannot_be_recorded_is_skipped(finish):
    module = Mlp(finish)
    report = swap(module)
    assert not report.swapped and report.skipped and not module.log


class Silu(nn.Module):
    """As the hub's activations are written."""

    def forward(self, x):
        return F.silu(x)


@pytest.mark.parametrize("is_later", [False, True], ids=["before", "after"])
def test_an_activation_with_a_kernel_from_the_hub_is_fused(is_later):
    module = Mlp(lambda m, y: y).to(DEVICE)
    report = swap(module) if is_later else None
    module.act_fn.forward = MethodType(Silu.forward, module.act_fn)
    module.act_fn._kernel_repo = SimpleNamespace(layer_name="Silu")
    report = report or swap(module)
    run(module)
    module.act_fn.forward = MethodType(lambda self, x: x, module.act_fn)
    run(module)
    assert report.fused == {"gated_silu": 1} and "forward of its own" in str(report)


@pytest.mark.slow
def test_an_activation_with_a_kernel_from_the_hub_breaks_no_graph():
    module = Mlp(lambda m, y: y).to(DEVICE)
    module.act_fn.forward = MethodType(Silu.forward, module.act_fn)
    module.act_fn._kernel_repo = SimpleNamespace(layer_name="Silu")
    expected, report = run(module), swap(module)
    torch.compiler.reset()
    module.compile(backend="eager", fullgraph=True)
    assert_same(run(module), expected)
    assert report.fused == {"gated_silu": 1}
