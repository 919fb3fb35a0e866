"""`adopt --weights`: a swapped model equals the unchanged one on the rounded weights."""

import copy
import io

import pytest
import torch

transformers = pytest.importorskip("transformers")

from families import tiny_config, tiny_model  # noqa: E402
from support import DEVICE, slow  # noqa: E402
from swapping import assert_same, batch, round_like, step, swap  # noqa: E402


def logits(model, **inputs):
    with torch.no_grad():
        return {"logits": model.eval()(batch()["input_ids"], **inputs).logits}


def llama(**changes):
    return tiny_model("llama", num_hidden_layers=1, **changes).to(DEVICE)


@pytest.mark.parametrize("kind", ["int4", *slow("int8", "fp8")])
def test_layers_are_quantised_and_their_state_dict_loads(kind):
    model, wide, other = (llama(tie_word_embeddings=True, intermediate_size=256) for _ in range(3))
    report = swap(model, ("loss", kind))
    assert list(report.swapped.values()) == [kind] * 7 + ["loss"]
    assert not report.skipped and "cannot be undone" in str(report)
    expected = logits(round_like(wide, model))
    assert_same(logits(model), expected)
    assert report.fused[kind] == 7
    with pytest.raises(RuntimeError, match="cannot be undone"):
        report.undo()
    assert not swap(model, ("loss", kind)).swapped

    torch.nn.init.zeros_(other.model.layers[0].mlp.up_proj.weight)
    swap(other, ("loss", kind))
    other.load_state_dict(model.state_dict())
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for each in other, copy.deepcopy(model), torch.load(file, weights_only=False):
        assert_same(logits(each), expected)


def test_each_k_gets_its_largest_group():
    sizes = {256: 2, 192: 3, 96: 3, 40: 1}  # K, and its scales in a row.
    model = torch.nn.ModuleList(torch.nn.Linear(k, 16) for k in (*sizes, 20))
    report = swap(model, ("int4",))
    assert [layer.weight_scale.shape[1] for layer in model[:4]] == list(sizes.values())
    assert report.skipped == {"4": "its K is no multiple of 8"}


@pytest.mark.filterwarnings("ignore:swap")
def test_another_dtype_goes_through_torch():
    model, wide = llama(), llama()
    report = swap(model, ("int4",))
    assert_same(logits(model.double()), logits(round_like(wide, model).double()))
    assert not report.fused and "which was not adopted" in str(report)


@pytest.mark.parametrize(
    ("family", "wide", "reason"),
    slow(
        ("mamba", "backbone.layers.0.mixer.dt_proj", "its parent reads its weight"),
        ("t5", "encoder.block.0.layer.1.DenseReluDense.wo", "its parent reads its weight"),
        ("gpt2", "lm_head", "its weight is tied"),
        ("qwen2_moe", "model.layers.0.mlp.shared_expert_gate", "routes"),
    ),
)
def test_some_layers_stay_wide(family, wide, reason):
    if family == "t5":
        model = transformers.T5ForConditionalGeneration(tiny_config("t5")).to(DEVICE)
    else:
        model = tiny_model(family).to(DEVICE)
    unchanged, inputs = copy.deepcopy(model), {}
    report = swap(model, ("int4",))
    if family == "t5":
        inputs["decoder_input_ids"] = batch()["input_ids"]
    assert reason in report.skipped[wide]
    assert_same(logits(model, **inputs), logits(round_like(unchanged, model), **inputs))
    assert report.fused["int4"] or family == "mamba"


@pytest.mark.slow
def test_adapters_train_on_quantised_layers():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(llama(tie_word_embeddings=True), config).train()
    wide = copy.deepcopy(model)
    report = swap(model, ("loss", "int4", "lora_int4"))
    assert_same(step(model), step(round_like(wide, model)))
    assert report.fused == {"lora_int4": 7, "loss": 1}


@pytest.mark.parametrize("is_trainable", [True, False])
def test_what_peft_trains_and_saves_stays_wide(is_trainable):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"])
    model = transformers.LlamaForSequenceClassification(llama().config)
    model = peft.get_peft_model(model, config)
    if not is_trainable:
        model.requires_grad_(False)
    saved = peft.get_peft_model_state_dict(model)
    assert len(swap(model, ("int4",)).swapped) == 7
    assert_same(peft.get_peft_model_state_dict(model), saved, tolerance=0)


def test_a_layer_that_alone_trains_stays_wide():
    model = llama().requires_grad_(False)
    model.lm_head.requires_grad_()
    assert "it trains" in swap(model, ("int4",)).skipped["lm_head"]
