"""Runs the example on a tiny config, and shows that each of its checks can fail."""

import importlib
import json
import re
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

sys.path.append(str(Path(__file__).parents[2] / "examples"))
example = importlib.import_module("fine_tune")

pytestmark = pytest.mark.slow
TINY = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "vocab_size": 384}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture
def run(tmp_path, monkeypatch):
    (config := tmp_path / "config.json").write_text(json.dumps(TINY))
    monkeypatch.setattr(example, "FOLDER", tmp_path / "kernels")
    sizes = "--from-config --batch 4 --length 32 --steps 4 --learning-rate 0.01"
    return lambda: CliRunner().invoke(example.main, f"--model {config} {sizes}")


def test_both_models_learn_and_agree(run):
    result = run()
    assert result.exit_code == 0, result.output
    assert "log_probs: 4 fused" in result.output and "rows left out" in result.output
    losses = re.findall(r"^ +\d+ +[\d.]+ +([\d.]+)$", result.output, re.MULTILINE)
    assert len(losses) == 4 and float(losses[-1]) < 0.95 * float(losses[0])
    assert ("Median step" in result.output) == torch.cuda.is_available()


def test_a_model_that_does_not_learn_fails(run, monkeypatch):
    def freeze(trainer):
        trainer.model.model.requires_grad_(False)
        return SimpleNamespace(fused=1)

    monkeypatch.setattr(example, "adopt", lambda name: freeze)
    result = run()
    assert result.exit_code == 1 and "The losses disagree" in result.output


def test_a_swap_that_fuses_nothing_fails(run, monkeypatch):
    adopt = example.adopt
    monkeypatch.setattr(example, "adopt", lambda name: partial(adopt(name), where=lambda *_: False))
    result = run()
    assert result.exit_code == 1 and "No call was fused" in result.output
