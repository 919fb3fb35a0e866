"""Runs the GPT-2 example on a tiny config, and shows that each of its checks can fail."""

import copy
import importlib
import re
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

sys.path.append(str(Path(__file__).parents[2] / "examples"))
gpt2 = importlib.import_module("gpt2")  # First, since it may switch on the interpreter.
layers = importlib.import_module("gpt2_layers")

# The vocabulary is odd, as GPT-2's is.
TINY = partial(
    gpt2.GPT2Config, n_layer=1, n_embd=32, n_head=2, vocab_size=257, bos_token_id=0, eos_token_id=0
)
ARGS = "--from-config --whole --batch 2 --length 16 --steps 4 --learning-rate 0.01"


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(gpt2, "GPT2Config", TINY)
    return lambda args=ARGS: CliRunner().invoke(gpt2.main, args, catch_exceptions=False)


def test_both_models_learn_and_agree(run):
    result = run()
    assert result.exit_code == 0, result.output
    assert "Swapped all 5 layers" in result.output
    losses = re.findall(r"^ +\d+ +[\d.]+ +([\d.]+)$", result.output, re.MULTILINE)
    assert len(losses) == 4
    assert float(losses[-1]) < 0.9 * float(losses[0])
    assert ("Median of 1 steps" in result.output) == torch.cuda.is_available()
    assert ("interpreter" in result.output) != torch.cuda.is_available()


def test_wrong_activation_fails_the_logits_check(run, monkeypatch):
    monkeypatch.setattr(layers, "linear_gelu_tanh", layers.linear)
    result = run()
    assert result.exit_code == 1
    assert "The logits disagree" in result.output


def test_missing_weight_gradient_fails_the_loss_check(run, monkeypatch):
    # In so few steps from random weights, it is the head that learns.
    def frozen(head, input):
        return layers.linear(input, head.weight.detach())

    monkeypatch.setattr(layers.Linear, "forward", frozen)
    result = run()
    assert result.exit_code == 1
    assert "The losses disagree" in result.output


def test_stale_state_dict_fails_the_last_check(run, monkeypatch):
    def swap_and_forget_tuning(model):
        layers.swap_layers(model)
        stale = copy.deepcopy(model.state_dict())
        model.state_dict = lambda: stale

    monkeypatch.setattr(gpt2, "swap_layers", swap_and_forget_tuning)
    result = run(f"{ARGS} --steps 1")
    assert result.exit_code == 1
    assert "The logits disagree" in result.output.split("Loaded the tuned")[1]


def test_swap_keeps_every_parameter_and_the_tie():
    model = gpt2.GPT2LMHeadModel(TINY(n_layer=2))
    before = model.state_dict(keep_vars=True)
    layers.swap_layers(model)
    assert layers.count_swapped(model) == 9
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)
    assert model.lm_head.weight is model.transformer.wte.weight


def test_layers_left_behind_are_counted():
    model = gpt2.GPT2LMHeadModel(TINY(add_cross_attention=True))
    layers.swap_layers(model)
    with pytest.raises(AssertionError, match="swapped 5 of 8 layers"):
        layers.count_swapped(model)


def test_other_activation_is_refused():
    with pytest.raises(ValueError, match="the model has relu"):
        layers.swap_layers(gpt2.GPT2LMHeadModel(TINY(activation_function="relu")))


def test_cutting_down_keeps_the_embeddings_of_the_text():
    model = gpt2.GPT2LMHeadModel(TINY(n_layer=3))
    batches = torch.tensor([[200, 1, 7, 200]])
    expected = model.transformer.wte(batches)
    batches = gpt2.cut_down(model, batches)
    assert torch.equal(model.lm_head.weight[batches], expected)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert (len(model.transformer.h), len(model.lm_head.weight)) == (2, 3)


def test_step_times_are_medians_after_warm_up():
    warm_up = [(900.0, 9000.0)] * gpt2.WARM_UP_STEPS
    report = gpt2.describe_times([*warm_up, (30.0, 20.0), (99.0, 19.0), (29.0, 77.0)])
    assert report == "Median of 3 steps: torch 30.0 ms, kgen 20.0 ms, a speed-up of 1.50."
    assert "Raise --steps" in gpt2.describe_times(warm_up)


def test_failed_download_names_the_way_round(run, monkeypatch):
    def offline(name):
        raise OSError("no connection")

    monkeypatch.setattr(gpt2.GPT2LMHeadModel, "from_pretrained", offline)
    result = run("")
    assert result.exit_code == 1
    assert "--from-config" in result.output


@pytest.mark.parametrize("flag", ["--length 1", "--length 1025", "--steps 0", "--batch 0"])
def test_size_out_of_range_is_a_usage_error(run, flag):
    result = run(f"{ARGS} {flag}")
    assert result.exit_code == 2
    assert flag.split()[0] in result.output
