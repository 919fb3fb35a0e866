"""from_pretrained leaves no raw memory in a layer that the checkpoint lacks."""

import pytest
import torch
from catalogue import LINEAR_GELU
from quantised_weights import FORMATS, layer_of, module_of
from support import load
from torch import nn

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow
K, N = 128, 24


def fused(bias=True):
    return load(LINEAR_GELU).LinearGeluTanh(K, N, bias)


def converted():
    return load(LINEAR_GELU).LinearGeluTanh.from_linear(nn.Linear(K, N))


def model_class(**layers):
    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.norm = nn.LayerNorm(K)
            for name, make in layers.items():
                self.add_module(name, make())
            self.post_init()

    return Model


@pytest.fixture
def reloaded(tmp_path, monkeypatch):
    """Saves a new model of one class and loads it as another, in memory that starts as 7s."""

    def reload(old, new):
        (saved := old(transformers.PretrainedConfig())).save_pretrained(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty_like", lambda x, **to: torch.full_like(x, 7, **to))
            return saved, new.from_pretrained(tmp_path)

    return reload


@pytest.mark.parametrize("make", [fused, converted])
def test_a_missing_layer_starts_as_nn_linear_does_and_a_saved_one_is_kept(reloaded, make):
    saved, model = reloaded(model_class(old=make), model_class(old=make, new=make))
    assert torch.equal(model.old.weight, saved.old.weight)
    assert torch.equal(model.old.bias, saved.old.bias)
    for x in model.new.parameters():
        assert x.abs().max() <= K**-0.5 and x.std() > K**-0.5 / 4


def test_a_missing_bias_leaves_the_saved_weight_alone(reloaded):
    saved, model = reloaded(model_class(layer=lambda: fused(False)), model_class(layer=fused))
    assert torch.equal(model.layer.weight, saved.layer.weight)
    assert model.layer.bias.abs().max() <= K**-0.5


def test_the_models_own_initialiser_has_the_last_word(reloaded):
    class Own(model_class(layer=fused)):
        def _init_weights(self, module):
            if module is self.layer:
                module.weight.data.fill_(3)

    assert (reloaded(model_class(), Own)[1].layer.weight == 3).all()


def test_a_new_model_keeps_the_values_of_a_layer_that_it_is_given():
    before = (layer := converted()).weight.clone()
    model_class(layer=lambda: layer)(transformers.PretrainedConfig())
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_missing_quantised_layer_is_a_new_one_and_a_saved_one_is_kept(reloaded, kind):
    def make():
        return layer_of(module_of(kind))(K, N)

    def filled():
        nn.init.ones_((layer := make()).weight_scale)
        return layer

    _, model = reloaded(model_class(old=filled), model_class(old=make, new=make))
    assert (model.old.weight_scale == 1).all()
    for name, x in make().state_dict().items():
        assert torch.equal(getattr(model.new, name).float(), x.float()), name
