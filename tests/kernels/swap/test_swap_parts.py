"""The norms, RoPE and MLPs of models whose blocks are not the usual one."""

import copy
import sys

import pytest
import torch
import transformers
from families import tiny_model
from support import DEVICE
from swapping import assert_as_accurate, assert_same, gradients, results, step, swap

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:swap")]

SITES = "mlp_silu", "mlp_gelu", "mlp_gelu_tanh", "rope", "norm"
PARTS = {
    "granite": {"norm", "rope", "mlp_silu"},
    "cohere": {"norm", "rope", "mlp_silu"},  # It centres its norm, and rotates neighbours.
    "glm4": {"norm", "rope", "mlp_silu"},  # It rotates half a head, and pairs its tables itself.
    "gpt_oss": {"norm", "rope"},  # Its tables have half the width.
    "gemma2": {"norm", "rope", "mlp_gelu_tanh"},  # Its norms add 1 to their weights.
    "phi": {"rope", "mlp_gelu_tanh"},  # It has no gate, and torch's own LayerNorm.
}


def built(family):
    one_layer = {"num_hidden_layers": 1} if family in ("granite", "glm4", "phi", "olmo2") else {}
    return tiny_model(family, **one_layer).to(DEVICE)


def assert_unchanged(model, change=lambda model: None):
    unswapped = copy.deepcopy(model)
    report = swap(model, SITES, loss=False)
    for each in model, unswapped:
        change(each)
    assert_same(results(model), results(unswapped))
    return report


@pytest.mark.parametrize("family", PARTS)
def test_each_part_is_fused_and_the_same(family):
    report = assert_unchanged(built(family))
    assert set(report.fused) == PARTS[family] and not report.stepped_aside


def test_a_vision_model_gets_its_mlps():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "image_size": 8, "patch_size": 4}
    config = transformers.CLIPVisionConfig(
        num_hidden_layers=1, num_attention_heads=2, hidden_act="gelu", **sizes
    )
    model, image = transformers.CLIPVisionModel(config).to(DEVICE), torch.randn(2, 3, 8, 8)

    def found():
        model.zero_grad()
        hidden = model(image.to(DEVICE)).last_hidden_state
        hidden.square().sum().backward()
        return {"hidden": hidden.detach(), **gradients(model)}

    expected = found()
    report = swap(model, SITES)
    assert_same(found(), expected)
    assert report.fused == {"mlp_gelu": 1}


def test_a_diffusion_transformer_gets_its_layers_with_their_activations():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "sample_size": 4}
    model = diffusers.DiTTransformer2DModel(num_layers=1, **sizes).to(DEVICE).eval()
    latents, classes = torch.randn(2, 4, 4, 4).to(DEVICE), torch.arange(2, device=DEVICE)

    def found():
        model.zero_grad()
        sample = model(latents, classes, classes).sample
        sample.square().sum().backward()
        return {"sample": sample.detach(), **gradients(model)}

    expected = found()
    report = swap(model, ("linear_gelu_tanh", "mlp_silu"))
    assert_same(found(), expected)
    assert report.fused["linear_gelu_tanh"] == 1 and not report.stepped_aside


def test_a_norm_over_another_axis_is_no_site():
    class ChannelNorm(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.eps = torch.nn.Parameter(torch.ones(8)), 1e-6

        def forward(self, x):
            return x * (x.square().mean(1, keepdim=True) + self.eps).rsqrt() * self.weight

    assert not swap(ChannelNorm(), SITES).swapped


def test_a_later_change_of_a_norm_or_of_rope_has_its_effect(monkeypatch):
    def change(model):
        model.model.norm.variance_epsilon = 0.5
        monkeypatch.setattr(sys.modules[type(model).__module__], "rotate_half", torch.neg)

    report = assert_unchanged(built("granite"), change)
    assert {kind for kind, _ in report.stepped_aside} == {"norm", "rope"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_in_half_precision_and_checkpointed_it_is_as_accurate(dtype):
    model = built("gemma2").to(dtype).train()
    model.gradient_checkpointing_enable()
    exact, theirs = step(copy.deepcopy(model).float()), step(model, autocast=True)
    report = swap(model, SITES, "bf16", loss=False)
    assert_as_accurate(step(model, autocast=True), theirs, exact)
    assert set(report.fused) == PARTS["gemma2"]


def test_tables_in_float32_are_taken_if_the_model_narrows_q_again():
    model = built("olmo2").bfloat16()
    exact, theirs = step(copy.deepcopy(model).float()), step(model)
    report = swap(model, SITES, "bf16", loss=False)
    assert_as_accurate(step(model), theirs, exact)
    assert report.fused["rope"]


def test_under_compile_there_is_no_graph_break():
    model = built("granite").train()
    expected = step(model, use_cache=False)
    report = swap(model, SITES, loss=False)
    torch.compiler.reset()
    model.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    assert_same(step(model, use_cache=False), expected)
    assert report.fused["mlp_silu"]
