"""benchmarks/math_training.py, on a tiny model."""

import json
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner

pytest.importorskip("peft")

import math_training  # noqa: E402
import tokenizers  # noqa: E402
import transformers  # noqa: E402
import whole_models  # noqa: E402
from math_training import RUNS, Experiment, Outcome, Run, Settings  # noqa: E402

TINY = Settings(
    model=None, width=32, blocks=1, base_steps=1, steps=1, batch=2, length=16, held_out_batches=8
)


def outcomes_with(run, final_loss):
    outcomes = dict.fromkeys(RUNS, Outcome(3.0, 2.0, 0, [3.0, 2.0]))
    return outcomes | {run: outcomes[run]._replace(final_loss=final_loss)}


@pytest.mark.parametrize(
    ("run", "final_loss", "faults"),
    [
        (Run("full", "int8"), 2.01, []),
        (Run("full", "bf16", seed=1), 2.1, []),
        (Run("lora", "fp8"), 2.03, ["lora in fp8, seed 0 ended 1.50% above bf16"]),
        (Run("full", "bf16"), 3.0, ["full in bf16, seed 0 did not improve on the base model"]),
        (Run("full", "fp8"), torch.nan, ["full in fp8, seed 0 did not improve on the base model"]),
    ],
)
def test_a_run_is_held_to_bf16_and_to_the_base(run, final_loss, faults):
    assert math_training.find_faults(outcomes_with(run, final_loss)) == faults


def test_a_fault_exits_1_and_keeps_the_figures(tmp_path, monkeypatch):
    outcomes = outcomes_with(Run("lora", "int8"), 2.5)
    monkeypatch.setattr(math_training, "run_all", lambda *_: outcomes)
    result = CliRunner().invoke(math_training.main, ["-o", tmp_path])
    assert result.exit_code == 1 and "25.00% above bf16" in result.output
    assert (tmp_path / "math_training.json").exists()


def test_no_held_out_file_is_trained_on():
    training, held_out = math_training.split_torchs_sources()
    assert held_out and not set(held_out) & {*training, *math_training.standard_library()}


def test_the_seed_alone_draws_the_batches_and_the_adapters():
    def draw(run):
        model = transformers.LlamaForCausalLM(math_training.small_llama(TINY))
        parameters = math_training.made_trainable(model, run).named_parameters()
        adapter = next(x for name, x in parameters if "lora_A" in name)
        return math_training.draw_batches(torch.arange(64).view(32, 2), 5, 8, run.seed), adapter

    first = draw(Run("lora", "bf16"))
    assert all(map(torch.equal, first, draw(Run("lora", "int8"))))
    assert not any(map(torch.equal, first, draw(Run("lora", "bf16", seed=1))))


@pytest.mark.slow
def test_each_run_trains_in_its_own_math_and_is_evaluated_without_it(tmp_path):
    sizes = "--width 32 --blocks 1 --base-steps 1 --steps 1 --batch 2 --length 16"
    words = f"{sizes} --held-out-batches 8 --processes 0 -o {tmp_path}".split()
    result = CliRunner().invoke(math_training.main, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    runs = json.loads((tmp_path / "math_training.json").read_text())["runs"]
    assert [run["calls_in_8_bits"] for run in runs] == [0, 0, 3, 3] * 2
    assert (tmp_path / "math_training.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_pretrained_model_brings_its_tokenizer_and_may_not_stay_wide(tmp_path, monkeypatch):
    files, folder = math_training.standard_library()[:4], tmp_path / "pretrained"
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "def": 1}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    transformers.LlamaForCausalLM(math_training.small_llama(TINY)).save_pretrained(folder)
    monkeypatch.setattr(math_training, "split_torchs_sources", lambda: (files[:2], files[2:]))
    monkeypatch.setattr(math_training, "adopt", lambda config, *_: whole_models.adopt(config))

    experiment = Experiment(replace(TINY, model=str(folder)), tmp_path)
    math_training.write_config_and_text(experiment)
    assert torch.load(experiment.text)[0].unique().tolist() == [0, 1]
    with pytest.raises(AssertionError, match="only 0 of 3 calls multiplied in int8"):
        math_training.fine_tune(experiment, Run("full", "int8"))
