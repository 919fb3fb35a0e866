"""swap(trainer): the logged losses and metrics are the unchanged run's."""

import pytest
import torch

transformers, trl = pytest.importorskip("transformers"), pytest.importorskip("trl")

import datasets  # noqa: E402
import tokenizers  # noqa: E402
from families import llama, tiny_model  # noqa: E402
from support import DEVICE, ON_GPU  # noqa: E402
from swapping import PADDED, assert_same, load_swap, swap  # noqa: E402
from trl.trainer import utils as trl_utils  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:swap")]

LENGTHS = 14, 3, 4, 11
TIMES = "runtime", "second", "time", "flos", "mfu"


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(104)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="2"
    )


def text(length, start):
    return "".join(f" {10 + (start + 7 * i) % 90}" for i in range(length))


def settings(folder, **changes):
    return {
        "output_dir": str(folder),
        "max_steps": 2,
        "per_device_train_batch_size": 4,
        "optim": "sgd",
        "learning_rate": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": not ON_GPU,
        "bf16": False,
        "report_to": [],
    } | changes


def with_columns(**columns):
    return {"train_dataset": datasets.Dataset.from_dict(columns), "processing_class": tokenizer()}


def plain(model, folder, **changes):
    rows = [dict(tokenizer()(text(length, length))) for length in LENGTHS]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    arguments = transformers.TrainingArguments(**settings(folder, **changes))
    return transformers.Trainer(model, arguments, collator, rows)


def sft(model, folder, **changes):
    data = with_columns(text=[text(length, length) for length in LENGTHS])
    return trl.SFTTrainer(model, trl.SFTConfig(**settings(folder, **changes)), **data)


def dpo(model, folder, peft_config=None, **changes):
    texts = [[text(length, start) for length in LENGTHS] for start in (1, 2)]
    data = with_columns(prompt=[text(2, 0)] * 4, chosen=texts[0], rejected=texts[1][::-1])
    config = trl.DPOConfig(**settings(folder, per_device_train_batch_size=2, **changes))
    reference = None if peft_config else llama()
    if reference:  # If it equalled the model, rounding would decide which answer is preferred.
        reference.lm_head.weight.data *= 3
    return trl.DPOTrainer(model, reference, config, peft_config=peft_config, **data)


def grpo(model, folder, **changes):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    options = {"num_generations": 2, "max_completion_length": 3, "temperature": 0.8}
    config = trl.GRPOConfig(**settings(folder, **options, **changes))
    data = with_columns(prompt=[text(length, length) for length in (9, 2)])
    return trl.GRPOTrainer(model, reward, config, **data)


def logs(trainer):
    transformers.set_seed(0)  # GRPO samples its completions.
    trainer.train()
    return {
        f"{name} {i}": torch.tensor(float(value))
        for i, entry in enumerate(trainer.state.log_history)
        for name, value in entry.items()
        if not any(word in name for word in TIMES)
    }


def assert_unchanged(make, folder, model=llama, dtype="fp32", tolerance=1e-3, **changes):
    theirs, ours = (make(model(), folder, **changes) for _ in range(2))
    report = swap(ours, PADDED, dtype)
    found, wanted = logs(ours), logs(theirs)
    if dtype == "bf16":  # Rounding may turn a close call.
        found, wanted = ({k: x for k, x in d.items() if "accura" not in k} for d in (found, wanted))
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance)
    if dtype == "fp32":
        assert_same(ours.model.state_dict(), theirs.model.state_dict())
    return report


@pytest.mark.parametrize("make", [plain, sft])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_supervised_training(tmp_path, make, smoothing):
    report = assert_unchanged(make, tmp_path, label_smoothing_factor=smoothing)
    assert report.fused["loss"] == (2 if smoothing or make is plain else 0)
    assert report.fused["log_probs"] == (2 if make is sft else 0)
    assert report.rows_left_out > 0.3 and not report.stepped_aside


def test_a_later_amount_of_smoothing_is_used(tmp_path):
    theirs, ours = (plain(llama(), tmp_path, label_smoothing_factor=0.1) for _ in range(2))
    report, losses = swap(ours, PADDED), []
    for each in ours, theirs:
        each.label_smoother.epsilon = 0.5
        inputs = next(iter(each.get_train_dataloader()))
        losses.append(each.compute_loss(each.model, inputs, False, 7))
    torch.testing.assert_close(*losses)
    assert report.fused["loss"] == 1


def test_a_soft_cap(tmp_path):
    def gemma():
        return tiny_model("gemma2", vocab_size=104, final_logit_softcapping=2.0).to(DEVICE)

    report = assert_unchanged(sft, tmp_path, gemma, max_steps=1)
    assert report.fused["capped_log_probs"] == 1


@pytest.mark.parametrize("bf16", [False, True])
def test_dpo_swaps_its_reference_too(tmp_path, bf16):
    def model():
        return llama().to(torch.bfloat16 if bf16 else torch.float32)

    options = {"dtype": "bf16", "tolerance": 0.1} if bf16 else {"use_weighting": True}
    report = assert_unchanged(dpo, tmp_path, model, bf16=bf16, **options)
    assert report.swapped["ref_model.lm_head"] == "log_probs"
    assert report.fused["log_probs"] >= (2 if bf16 else 4) and report.rows_left_out


def test_dpo_with_adapters_fuses_its_reference_pass(tmp_path):
    peft = pytest.importorskip("peft")

    def make(model, folder):
        torch.manual_seed(0)
        return dpo(
            model, folder, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        )

    report = assert_unchanged(make, tmp_path)
    assert report.fused["log_probs"] == 4 and not report.stepped_aside


def test_grpo(tmp_path):
    report = assert_unchanged(grpo, tmp_path, max_steps=1, entropy_coef=0.1)
    assert report.fused["log_probs"] and report.rows_left_out


def test_undo_and_a_second_swap(tmp_path):
    trainer = sft(llama(), tmp_path, max_steps=1, bf16=True)
    first = swap(trainer, PADDED, "bf16")
    first.undo()
    trainer.train()  # accelerate now wraps the forward.
    second = swap(trainer, PADDED, "bf16")
    trainer.train()
    assert not first.fused and second.fused["log_probs"] == 1


def test_a_trl_that_computes_something_else_keeps_its_own_head(tmp_path, monkeypatch):
    class Halved(trl_utils._ChunkedLogProbFunction):
        @classmethod
        def apply(cls, hidden, *others):
            return super().apply(hidden / 2, *others)

    monkeypatch.setattr(trl_utils, "_ChunkedLogProbFunction", Halved)
    report = load_swap(PADDED)(sft(llama(), tmp_path))
    assert "in another way" in report.skipped["model.lm_head"]
