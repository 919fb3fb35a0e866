"""Experts with limits, biases and peft's adapters give the unchanged model's results."""

import copy
import functools
import importlib
from contextlib import nullcontext

import pytest
import torch
from torch import nn

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from families import tiny_config, tiny_model  # noqa: E402
from support import DEVICE, ON_GPU, slow  # noqa: E402
from swapping import assert_as_accurate, assert_same, padded, step, swap  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:swap")

SITES = "experts_silu", "experts_silu_lora"
BOTH = ["gate_up_proj", "down_proj"]
# For each family: its folder, its class, and what that takes after the config.
CLASSES = {
    "qwen3_moe": ("qwen3_moe", "Qwen3MoeExperts"),
    "gpt_oss": ("gpt_oss", "GptOssExperts"),
    "deepseek_v4": ("deepseek_v4", "DeepseekV4Experts"),
    "minimax_m3_vl_text": ("minimax_m3_vl", "MiniMaxM3VLExperts"),
    "step3p5": ("step3p7", "Step3p7Experts", 0),  # It clamps after the activation.
    "aria_text": ("aria", "AriaExperts"),
}


class Routed(nn.Module):
    """A family's own experts, with weights that take many gates past any usual limit."""

    def __init__(self, family):
        super().__init__()
        folder, name, *arguments = CLASSES[family]
        source = pytest.importorskip(f"transformers.models.{folder}.modeling_{folder}")
        cls = getattr(source, name, None)
        if not (hasattr(cls, "_apply_gate") and hasattr(cls.forward, "__wrapped__")):
            pytest.skip(f"in this transformers, {name} lacks the interface of experts")
        if family not in transformers.CONFIG_MAPPING:
            pytest.skip(f"this transformers has no {family}")
        config = tiny_config(family, **{"swiglu_limits": [7.0, 7.0]} if arguments else {})
        config._experts_implementation = "eager"
        torch.manual_seed(0)
        self.experts = cls(config, *arguments)
        for x in self.parameters():
            nn.init.normal_(x)

    def forward(self, x, index, weights):
        return self.experts(x, index, weights)


def results(model):
    """The last expert gets no token, and one choice has a weight of 0."""
    torch.manual_seed(1)
    x, weights, grad = (torch.randn(12, width).to(DEVICE) for width in (64, 2, 64))
    index, weights[0, 0] = torch.rand(12, 3).topk(2).indices.to(DEVICE), 0
    leaves = {"x": x.requires_grad_(), "weights": weights.requires_grad_()}
    leaves |= {name: each for name, each in model.named_parameters() if each.requires_grad}
    result = model(x, index, weights)
    grads = torch.autograd.grad(result, [*leaves.values()], grad, materialize_grads=True)
    return {"result": result.detach(), **dict(zip(leaves, grads, strict=True))}


def config(names=BOTH, **options):
    targets = {"target_modules": [], "target_parameters": [f"experts.{x}" for x in names]}
    return peft.LoraConfig(init_lora_weights=False, lora_alpha=3, **targets | options)


def adapted(family="qwen3_moe", names=BOTH, **options):
    return peft.get_peft_model(Routed(family), config(names, **options)).to(DEVICE)


def compare(model):
    expected = results(model)
    report = swap(model, SITES)
    assert_same(results(model), expected)
    return report


@pytest.mark.parametrize(
    "family", ["gpt_oss", "deepseek_v4", "minimax_m3_vl_text", *slow("step3p5")]
)
def test_a_family_is_fused_and_the_same(family):
    assert compare(Routed(family).to(DEVICE)).fused == {"experts_silu": 1}


def test_a_layout_that_would_be_slower_is_skipped():
    report = swap(Routed("aria_text"), SITES)
    assert "transposed and not interleaved" in report.skipped["experts"]


def test_experts_with_no_config_are_skipped():
    model = Routed("deepseek_v4")
    del model.experts.config
    assert swap(model, SITES).skipped == {"experts": "its experts go round transformers' interface"}


def halves(x):
    return x.chunk(2, -1)


def with_gate(gate):
    model = Routed("deepseek_v4")
    model.experts.__class__ = type("Experts", (type(model.experts),), {"_apply_gate": gate})
    return model.to(DEVICE)


def clamped_from_below(self, x):
    gate, up = halves(x)
    return self.act_fn(gate.clamp(-7, 7)) * up


def clamped_on_one_side(self, x):
    gate, up = halves(x)
    return self.act_fn(gate) * up.clamp(max=1e4)


def clamped_product(self, x):
    gate, up = halves(x)
    return (self.act_fn(gate) * up).clamp(-1e4, 1e4)


def up_comes_first(self, x):
    return self.act_fn(x[..., 1::2]) * x[..., ::2]


def clamped_far_out(self, x):
    gate, up = halves(x)
    return self.act_fn(gate.clamp(max=1e4)) * up


@pytest.mark.parametrize(
    "gate", [clamped_from_below, clamped_on_one_side, clamped_product, up_comes_first]
)
def test_any_other_gate_is_skipped(gate):
    report = swap(with_gate(gate), SITES)
    assert not report.swapped and report.skipped["experts"].startswith("its gate is none of")


def test_a_limit_that_only_large_values_reach_is_kept():
    model = with_gate(clamped_far_out)
    model.experts.gate_up_proj.data *= 2000
    assert compare(model).fused == {"experts_silu": 1}


@pytest.mark.parametrize("name", ["limit", "alpha"])
def test_a_number_that_changes_later_is_followed(name):
    model, unchanged = Routed("gpt_oss").to(DEVICE), Routed("gpt_oss").to(DEVICE)
    report = swap(model, SITES)
    for each in model, unchanged:
        setattr(each.experts, name, 2.0)
    assert_same(results(model), results(unchanged))
    assert report.stepped_aside == {("experts_silu", f"its {name} has changed"): 1}


@pytest.mark.parametrize(
    "family, names",
    [
        ("qwen3_moe", BOTH),
        ("gpt_oss", BOTH),
        *slow(("qwen3_moe", BOTH[:1]), ("qwen3_moe", BOTH[1:]), ("deepseek_v4", BOTH)),
    ],
)
def test_adapters_are_fused_and_the_same(family, names):
    report = compare(adapted(family, names, rank_pattern={"gate_up_proj": 5}))
    assert report.fused == {"experts_silu_lora": 1} and not report.stepped_aside


def merged(model):
    model.merge_adapter()
    return nullcontext()


def several(model):
    torch.manual_seed(5)
    model.add_adapter("second", config())
    model.base_model.set_adapter(["default", "second"])
    return nullcontext()


def hooked(model):
    model.experts.get_base_layer().register_forward_hook(lambda module, inputs, y: 2 * y)
    return nullcontext()


@pytest.mark.slow
@pytest.mark.parametrize("change", [merged, several, hooked, peft.PeftModel.disable_adapter])
def test_adapters_that_change_later_step_aside(change):
    model, unchanged = adapted(), adapted()
    report = swap(model, SITES)
    with change(model), change(unchanged):
        assert_same(results(model), results(unchanged))
    assert not report.fused["experts_silu_lora"]


def test_an_adapter_on_a_bias_is_skipped():
    report = swap(adapted("gpt_oss", ["down_proj_bias"]), SITES)
    assert [*report.skipped.values()] == ["its adapter is on down_proj_bias"]


def test_a_patch_of_pefts_update_is_used(monkeypatch):
    wrapper = importlib.import_module("peft.tuners.lora.layer").ParamWrapper
    model, unchanged = adapted(), adapted()
    report = swap(model, SITES)
    ignored = functools.wraps(wrapper._activate_lora)(lambda *_: nullcontext())
    monkeypatch.setattr(wrapper, "_activate_lora", ignored)
    assert_same(results(model), results(unchanged))
    assert ("experts_silu_lora", "peft's forward was replaced") in report.stepped_aside


@pytest.mark.slow
def test_unloading_and_undoing_leave_the_model_as_it_would_be():
    model, expected = adapted(), results(adapted().merge_and_unload())
    report = swap(model, SITES)
    assert_same(results(copy.deepcopy(model).merge_and_unload()), expected)
    report.undo()
    assert type(model.experts) is type(adapted().experts)


@pytest.mark.slow
def test_adapters_compile_as_one_graph():
    torch.compiler.reset()
    model = adapted("gpt_oss").get_base_model()
    expected, report = results(model), swap(model, SITES)
    model.compile(fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    assert_same(results(model), expected)
    assert report.fused == {"experts_silu_lora": 1}


def all_linear(dtype=torch.float32):
    model = tiny_model("qwen3_moe", num_hidden_layers=1, vocab_size=104).to(DEVICE, dtype)
    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=4)
    return peft.get_peft_model(model, adapters).train()


@pytest.mark.slow
def test_all_linear_with_padding_and_checkpoints():
    model, inputs = all_linear(), padded("111111110000", "111100000000") | {"use_cache": False}
    model.gradient_checkpointing_enable({"use_reentrant": False})
    expected = step(model, **inputs)
    report = swap(model, (*SITES, "loss", "norm", "block", "block_lora"))
    assert_same(step(model, **inputs), expected)
    assert report.fused["experts_silu_lora"] == 2 and report.rows_left_out > 0
    assert "never ran" not in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [True, False])
def test_fp32_adapters_on_bf16_weights(autocast):
    """Every token takes every expert, so that rounding changes no choice."""
    model = all_linear(torch.bfloat16)
    model.model.model.layers[0].mlp.gate.get_base_layer().top_k = 4
    exact, theirs = step(copy.deepcopy(model).float()), step(model, autocast)
    report = swap(model, SITES, "bf16")
    assert_as_accurate(step(model, autocast), theirs, exact)
    assert report.fused == {"experts_silu_lora": 1}
