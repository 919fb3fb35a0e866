"""transformers' Trainer, TRL, autocast, torch.compile, DDP and FSDP2."""

import json
from importlib.util import find_spec

import pytest
import torch

transformers = pytest.importorskip("transformers")

from families import llama, tiny_config, tiny_model  # noqa: E402
from support import DEVICE, ON_GPU, run_script  # noqa: E402
from swapping import (  # noqa: E402
    PADDED,
    assert_as_accurate,
    assert_every_kind_ran,
    assert_same,
    batch,
    folder_for,
    results,
    step,
    swap,
)

pytestmark = pytest.mark.slow
HALF = "loss", "capped_loss", "experts_silu", "gated_silu", "gated_gelu_tanh", "linear_gelu_tanh"


def rows():
    """With different numbers of labels, so that accumulation must count them."""
    data = {name: x.tolist() for name, x in batch(8).items()}
    return [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]


def settings(folder, **changes):
    return {
        "output_dir": str(folder),
        "max_steps": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "gradient_checkpointing": True,
        "optim": "sgd",
        "learning_rate": 0.5,
        "use_cpu": not ON_GPU,
        "bf16": False,
        "report_to": [],
    } | changes


def trained(model, folder, compute_loss_func=None, **changes):
    pytest.importorskip("accelerate")
    arguments = transformers.TrainingArguments(**settings(folder, **changes))
    options = {"train_dataset": rows(), "compute_loss_func": compute_loss_func}
    trainer = transformers.Trainer(model, arguments, **options)
    loss, predicted = trainer.train().training_loss, trainer.predict(rows())
    found = {"loss": loss, "test": predicted.metrics["test_loss"], "logits": predicted.predictions}
    return {name: torch.tensor(x) for name, x in found.items()} | model.state_dict()


def test_trainer_accumulates_checkpoints_evaluates_and_saves(tmp_path):
    model = llama()
    report = swap(model)
    assert_same(trained(model, tmp_path / "ours"), trained(llama(), tmp_path / "theirs"))
    assert report.fused["loss"] == 4 and report.fused["gated_silu"] > 8
    saved = [tmp_path / side / "checkpoint-2" for side in ("ours", "theirs")]
    configs = [json.loads((path / "config.json").read_text()) for path in saved]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(saved[0]).to(DEVICE)
    assert configs[0] == configs[1] and type(loaded) is transformers.LlamaForCausalLM
    assert_same(loaded.state_dict(), model.state_dict(), tolerance=0)


def test_trainer_in_mixed_precision_takes_an_output_without_logits(tmp_path):
    model = llama()
    report = swap(model, ("loss", "gated_silu"), "bf16")
    ours, theirs = (trained(each, tmp_path, bf16=True) for each in (model, llama()))
    assert report.fused["loss"] == 4
    torch.testing.assert_close(ours["loss"], theirs["loss"], rtol=2**-8, atol=0)
    report.undo()  # accelerate still holds the swapped forward.
    assert isinstance(model.train()(**batch()).logits, torch.Tensor)


@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing_factor": 0.1},
        {"compute_loss_func": lambda outputs, labels, **_: outputs.logits.square().mean()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_trainer_that_keeps_the_labels_works_unchanged(tmp_path, options):
    model = llama()
    report = swap(model)
    assert_same(trained(model, tmp_path, **options), trained(llama(), tmp_path, **options))
    assert "loss: 0 fused, so it never ran" in str(report) and report.fused["gated_silu"]


def test_trl_works_unchanged(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({str(i): i for i in range(104)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="2"
    )

    def tuned(model):
        data, config = datasets.Dataset.from_list(rows()), trl.SFTConfig(**settings(tmp_path))
        trainer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)
        return {"loss": torch.tensor(trainer.train().training_loss)} | model.state_dict()

    model = llama()
    report = swap(model)
    assert_same(tuned(model), tuned(llama()))
    assert "loss: 0 fused, so it never ran" in str(report) and report.fused["gated_silu"]


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma2", "gpt2"])
def test_half_precision_is_as_accurate_as_the_unchanged_model(family, autocast):
    # Every expert is chosen, or rounding would change the routing. Dropout's masks go by dtype.
    changes = {"num_experts_per_tok": 4, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    model = tiny_model(family, **changes).to(DEVICE).bfloat16()
    exact = step(model.float())
    theirs = step(model if autocast else model.bfloat16(), autocast=autocast)
    report = swap(model, HALF, "bf16")
    assert_as_accurate(step(model, autocast=autocast), theirs, exact)
    assert_every_kind_ran(report)


def test_the_same_swap_serves_a_multimodal_class():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}
    text = tiny_config("llama", num_hidden_layers=1, vocab_size=104)
    vision = transformers.CLIPVisionConfig(**sizes)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text)
    model = transformers.LlavaForConditionalGeneration(config).to(DEVICE)
    expected = results(model)
    report = swap(model)
    assert_same(results(model), expected)
    assert report.fused == {"gated_silu": 2, "loss": 1}


def test_metrics_without_logits_name_the_cure(tmp_path):
    model = llama()
    swap(model, loss="always")
    arguments = transformers.TrainingArguments(**settings(tmp_path))
    trainer = transformers.Trainer(model, arguments, compute_metrics=lambda found: {"n": 1})
    with pytest.raises(TypeError, match='leave out loss="always"'):
        trainer.evaluate(rows())
    assert transformers.Trainer(model, arguments).evaluate(rows())["eval_loss"] > 0


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "qwen3_moe", "lora"])
def test_torch_compile_makes_one_graph_for_every_step(family):
    model = llama() if family == "lora" else tiny_model(family).to(DEVICE)
    model.loss_type = "ForCausalLM"  # Or GPT-2 logs a warning, which breaks the graph.
    if family == "lora":
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    expected, graphs = step(model, use_cache=False), []
    report = swap(model)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    model.compile(backend=backend, fullgraph=True)
    for _ in range(2):
        assert_same(step(model, use_cache=False), expected)
    assert len(graphs) == 1 and "kgen" in graphs[0].code
    assert_every_kind_ran(report)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_torch_compile_with_a_break_and_many_lengths(checkpointing):
    model = llama()
    if checkpointing:
        model.gradient_checkpointing_enable()
    model.model.norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    inputs = [batch(length=length) | {"use_cache": False} for length in (8, 12, 15)]
    expected = [step(model, **each) for each in inputs]
    report = swap(model)
    torch.compiler.reset()
    model.compile(backend="aot_eager")
    for each, wanted in zip(inputs, expected, strict=True):
        assert_same(step(model, **each), wanted)
    assert_every_kind_ran(report)
    assert not report.stepped_aside


def test_ddp_fsdp2_and_tensor_parallelism_on_two_ranks(tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    printed = run_script("swap/script_two_ranks.py", folder_for(), tmp_path / "store", **hidden)
    assert printed.count("agrees") == 6


def test_blocks_and_padding_on_two_ranks(tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    arguments = folder_for(PADDED), tmp_path / "store"
    assert (
        run_script("swap/script_blocks_on_two_ranks.py", *arguments, **hidden).count("agrees") == 3
    )


@pytest.mark.skipif(not find_spec("deepspeed"), reason="deepspeed is not installed")
def test_zero_3_on_two_ranks(tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "DS_ACCELERATOR": "cpu"}
    arguments = folder_for((*PADDED, "rope")), tmp_path / "store"
    assert run_script("swap/script_zero3.py", *arguments, **hidden).count("agrees") == 8
