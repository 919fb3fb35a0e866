"""peft's adapters, fused where they are plain LoRA."""

import copy
import functools
from contextlib import nullcontext

import pytest
import torch

peft = pytest.importorskip("peft")

from families import tiny_model  # noqa: E402
from support import DEVICE  # noqa: E402
from swapping import assert_as_accurate, assert_same, batch, results, step, swap  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:swap")]


def config(**options):
    usual = {"target_modules": "all-linear", "lora_alpha": 4, "init_lora_weights": False}
    return peft.LoraConfig(task_type="CAUSAL_LM", **usual | options)


def base(family="llama"):
    return tiny_model(family, num_hidden_layers=1, vocab_size=104).to(DEVICE)


def adapted(model=None, **options):
    model = base() if model is None else model
    torch.manual_seed(4)
    return peft.get_peft_model(model, config(**options)).train()


@pytest.mark.parametrize(
    "options",
    [{}, {"lora_dropout": 0.3, "r": 3}, {"modules_to_save": ["lm_head"], "use_rslora": True}],
    ids=str,
)
def test_lora_on_every_layer_is_fused(options):
    model = adapted(**options)
    expected = results(model)
    report = swap(model)
    assert_same(results(model), expected)
    assert report.fused == {"lora": 14, "loss": 1}


def test_lora_on_transposed_weights_is_fused():
    model = adapted(base("gpt2"), fan_in_fan_out=True)
    expected = step(model)
    report = swap(model)
    assert_same(step(model), expected)
    assert report.fused == {"lora": 4, "loss": 1}


def test_a_second_swap_takes_adapters_that_came_later(recwarn):
    model, options = base(), {"modules_to_save": ["lm_head"]}
    first = swap(model)
    model = adapted(model, **options)
    second = swap(model)
    assert_same(step(model), step(adapted(**options)))
    assert first.fused == {"loss": 1} and second.fused["lora"] == 7
    assert not [each for each in recwarn if "swap" in str(each.message)]


@pytest.mark.parametrize("is_later", [False, True], ids=["before", "after"])
@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama", {"use_dora": True}, "DoRA"),
        ("llama", {"lora_bias": True}, "more than two matrices"),
        ("llama", {"target_modules": ["lm_head"]}, "its head has an adapter"),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.down_proj"]}, ""),
    ],
    ids=["dora", "bias", "head", "experts"],
)
def test_other_adapters_give_the_same(family, options, reason, is_later):
    model = base(family)
    if is_later:
        swap(model)
    model = adapted(model, **options)
    report = swap(model)
    assert_same(results(model), results(adapted(base(family), **options)))
    assert is_later or reason in str(report)


def merged(model):
    model.merge_adapter()
    return nullcontext()


def several(model):
    torch.manual_seed(5)
    model.add_adapter("second", config())
    model.base_model.set_adapter(["default", "second"])
    return nullcontext()


@pytest.mark.parametrize("change", [merged, several, peft.PeftModel.disable_adapter])
def test_adapters_that_change_later_step_aside(change):
    model, unchanged = adapted(), adapted()
    report = swap(model)
    with change(model), change(unchanged), torch.no_grad():
        logits = [each(batch()["input_ids"]).logits for each in (model, unchanged)]
    assert torch.equal(*logits) and not report.fused


def test_a_batch_of_mixed_adapters_and_unloading_work():
    model, unchanged = adapted().eval(), adapted().eval()
    swap(model)
    inputs = {"input_ids": batch()["input_ids"], "adapter_names": ["default", "__base__"]}
    assert torch.equal(model(**inputs).logits, unchanged(**inputs).logits)
    assert_same(
        results(model.merge_and_unload().requires_grad_()),
        results(unchanged.merge_and_unload().requires_grad_()),
    )


def test_fp32_adapters_on_bf16_weights_are_fused_only_under_autocast():
    model = adapted(base().bfloat16())
    exact = step(adapted(base().bfloat16()).float())
    theirs = step(model, autocast=True)
    report = swap(model, ("loss", "lora"), "bf16")
    step(model)
    assert report.fused == {"loss": 1} and "autocast does not cast it" in str(report)
    assert_as_accurate(step(model, autocast=True), theirs, exact)
    assert report.fused == {"loss": 2, "lora": 7}


def test_a_copy_of_a_peft_model_is_one_and_stays_swapped():
    model = adapted(target_modules=["q_proj"])
    expected, report = step(model), swap(model, ("loss", "lora"))
    twin = copy.deepcopy(model)
    assert type(twin) is type(model)
    assert_same(step(twin), expected)
    assert report.fused == {"lora": 1, "loss": 1}


def test_a_patch_of_pefts_forward_is_used(monkeypatch):
    stock = peft.tuners.lora.Linear.forward
    doubled = functools.wraps(stock)(lambda self, x: 2 * stock(self, x))
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", doubled)
    model = adapted()
    assert "peft's forward was replaced" in str(swap(model, ("lora",)))
    assert_same(step(model), step(adapted()))
