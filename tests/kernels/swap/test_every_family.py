"""Each causal family gives the unchanged model's results. `make sweep` takes them all."""

import os

import pytest

pytest.importorskip("transformers")

from families import FAMILIES, loaded_model
from support import DEVICE, slow
from swapping import OF_BLOCKS, WIDE, assert_every_kind_ran, assert_same, results, swap

# What each one has, beside an unaligned head.
SAMPLE = {
    "llama": {"loss", "gated_silu"},
    "qwen3_moe": {"loss", "experts_silu"},
    "gemma2": {"capped_loss", "gated_gelu_tanh"},
    "gpt2": {"loss", "linear_gelu_tanh"},
    "phi3": {"loss", "gated_silu"},  # One weight holds the gate and the up projection.
    "cohere": {"scaled_loss", "gated_silu"},
    "mixtral": {"loss", "experts_silu"},  # Its routing weights are fp32.
    "starcoder2": {"loss", "linear_gelu_tanh"},  # Its dropout is a function.
    "bart": {"unaligned"},  # It computes its own loss.
    "minicpm3": {"loss", "gated_silu"},  # It scales the head's input.
    "mamba": {"loss"},  # It does shift, and reads its head's weight.
    "bert": {"loss", "linear_gelu"},  # Its head is nested, and has a bias.
    "gpt_oss": {"loss", "experts_silu"},  # Its experts have a bias and a clamp.
    "arcee": {"loss", "linear_relu_squared"},
}
# Its model gives some blocks None for their tables, which no swap can know ahead of the call.
STEPS_ASIDE = {"lara_mini": {"its tables for RoPE are unusual"}}


def compare(model, sites):
    expected = results(model)
    report = swap(model.eval(), sites)  # The mode that from_pretrained leaves it in.
    assert_same(results(model), expected)
    return report


@pytest.mark.parametrize("family", slow(*SAMPLE))
def test_a_sample_is_fused_and_the_same(family, tmp_path):
    report = compare(loaded_model(family, tmp_path).to(DEVICE), WIDE)
    assert set(report.swapped.values()) == SAMPLE[family]
    assert_every_kind_ran(report)


@pytest.mark.skipif(os.environ.get("KGEN_SWEEP") != "1", reason="`make sweep` runs it")
@pytest.mark.parametrize("family", FAMILIES)
def test_sweep(family, tmp_path, record_property):
    try:
        model = loaded_model(family, tmp_path).to(DEVICE)
        assert results(model)["loss"].isfinite()
    except Exception as error:
        pytest.skip(f"no tiny {family} trains, even unchanged: {error!r:.100}")
    report = compare(model, WIDE + OF_BLOCKS)
    # A site that is never called, as in a vision tower, is neither fused nor steps aside.
    reasons = {reason for kind, reason in report.stepped_aside if kind not in ("norm", "rope")}
    assert reasons - {"the model was given no labels"} == STEPS_ASIDE.get(family, set())
    has_loss = any(kind.endswith("loss") for kind in report.fused)
    assert has_loss or "no fused loss" in str(report)
    record_property("fused", " ".join(sorted(report.fused)))
    record_property("skipped", "; ".join(sorted(set(report.skipped.values()))))
    record_property("stepped aside", "; ".join(map(": ".join, report.stepped_aside)))
