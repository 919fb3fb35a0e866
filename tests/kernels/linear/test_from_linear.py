"""`from_linear` refuses a layer that does more than its weight and bias say."""

import pytest
import torch
from catalogue import CAPPED, LINEAR, LINEAR_GELU
from subject import K, M, N, Subject
from support import DEVICE, load, randn
from torch import nn
from torch.nn.utils import parametrizations, prune

PLACE = {"device": DEVICE, "dtype": torch.bfloat16}
LAYERS = [(LINEAR, "Linear"), (LINEAR_GELU, "LinearGeluTanh"), (CAPPED, "Capped")]


class Doubling(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


class Lookalike(nn.Module):
    def __init__(self):
        super().__init__()
        self.in_features, self.out_features = K, N
        self.weight, self.bias = nn.Parameter(torch.ones(N, K)), None


class Renamed(nn.Linear):
    pass


def hook(*arguments):
    pass


CHANGES = {
    "forward hook": lambda layer: layer.register_forward_hook(hook),
    "forward pre-hook": lambda layer: layer.register_forward_pre_hook(hook),
    "backward hook": lambda layer: layer.register_full_backward_hook(hook),
    "backward pre-hook": lambda layer: layer.register_full_backward_pre_hook(hook),
    "state dict hook": lambda layer: layer.register_state_dict_post_hook(hook),
    "loading hook": lambda layer: layer.register_load_state_dict_pre_hook(hook),
    "forward of the instance": lambda layer: setattr(layer, "forward", torch.relu),
    "forward of the class": lambda layer: setattr(layer, "__class__", Doubling),
    "parametrization": parametrizations.weight_norm,
    "pruning": lambda layer: prune.identity(layer, "weight"),
    "parameter": lambda layer: layer.register_parameter("scale", nn.Parameter(torch.ones(1))),
    "buffer": lambda layer: layer.register_buffer("scale", torch.ones(1)),
    "child's parameter": lambda layer: layer.add_module("adapter", nn.Linear(K, 2)),
}


def assert_refused(layer):
    for command, name in LAYERS:
        with pytest.raises(TypeError, match="from_linear"):
            getattr(load(command), name).from_linear(layer)


@pytest.mark.parametrize("change", CHANGES)
def test_changed_layer_is_refused(change):
    layer = nn.Linear(K, N)
    CHANGES[change](layer)
    assert_refused(layer)


@pytest.mark.parametrize("command, name", LAYERS)
def test_own_layer_with_a_hook_is_refused(command, name):
    layer = getattr(load(command), name)(K, N)
    layer.register_forward_hook(hook)
    assert_refused(layer)


@pytest.mark.parametrize(
    "other",
    [Lookalike(), nn.Conv1d(K, N, 1), nn.LazyLinear(N), None],
    ids=lambda x: type(x).__name__,
)
def test_other_kind_of_layer_is_refused(other):
    assert_refused(other)


@pytest.mark.parametrize("command, name", [(LINEAR, "Linear"), (CAPPED, "Capped")])
def test_another_modules_epilogue_is_not_dropped(command, name):
    fused = load(LINEAR_GELU).LinearGeluTanh

    class Shardable(fused, nn.Linear):
        pass

    for layer in fused(K, N), Shardable(K, N):
        with pytest.raises(TypeError, match="from_linear"):
            getattr(load(command), name).from_linear(layer)


@pytest.mark.slow
def test_lora_layer_is_refused():
    peft = pytest.importorskip("peft")
    model = nn.ModuleDict({"projection": nn.Linear(K, N)})
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["projection"]), model)
    assert_refused(model["projection"])


@pytest.mark.slow
def test_fp8_layer_is_refused():
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    assert_refused(fp8.FP8Linear(128, 128, block_size=(128, 128)))


def once_hooked(*arguments, **options):
    layer = nn.Linear(*arguments, **options)
    layer.register_forward_hook(hook).remove()
    return layer


@pytest.mark.parametrize("kind", ["subclass", "once hooked", "kgen's plain", "own"])
@pytest.mark.parametrize("command, name", LAYERS[:2])
def test_layer_that_hides_nothing_is_accepted(command, name, kind):
    subject = Subject(command)
    own = getattr(subject.module, name)
    makers = {"subclass": Renamed, "once hooked": once_hooked, "kgen's plain": load(LINEAR).Linear}
    given, input = makers.get(kind, own)(K, N, **PLACE), randn(M, K)
    layer = own.from_linear(given)
    assert type(layer) is own
    assert layer.weight is given.weight
    subject.check_result(layer(input), input=input, weight=given.weight, bias=given.bias)
