"""`swap` after `kgen adopt --math`."""

import pytest
import torch

pytest.importorskip("transformers")

from checkpoints import (  # noqa: E402
    by_bitsandbytes,
    by_compressed_tensors,
    load,
    with_wide_activations,
)
from eight_bits import MOST_ERROR, relative_error  # noqa: E402
from families import tiny_model  # noqa: E402
from support import DEVICE  # noqa: E402
from swapping import assert_same, batch, load_swap, padded, step  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:swap")]

SITES = "loss", "norm", "block", "block_lora", "mlp_silu", "mlp_silu_lora", "mlp_gelu_tanh"


def llama():
    return tiny_model("llama", num_hidden_layers=1, num_key_value_heads=2).to(DEVICE).train()


def swapped(model, math="int8", sites=SITES, **options):
    return load_swap(sites, "fp32", math)(model, **options)


def assert_rounded(found, wide, math):
    """Near the wide step, and not equal to it. A gradient passes through up to eight products."""
    errors = [relative_error(found[name], x) for name, x in wide.items() if name != "loss"]
    assert MOST_ERROR[math] / 10 < max(errors) < 3 * MOST_ERROR[math]
    # The errors of the tokens' losses have either sign, so their mean is nearer than that.
    assert relative_error(found["loss"], wide["loss"]) < MOST_ERROR[math] / 10


@pytest.mark.parametrize("math", ["int8", "fp8"])
def test_a_padded_step_is_rounded_until_the_swap_is_undone(math):
    model, inputs = llama(), padded("111111", "110000")
    wide = step(model, **inputs)
    report = swapped(model, math, min_rows=0)
    assert_rounded(step(model, **inputs), wide, math)
    assert report.fused[f"math_{math}"] == 3  # qkv, its projection and the MLP.
    assert report.rows_left_out > 0, report
    assert f"--math {math} is on for calls of this swap's blocks" in repr(report)
    report.undo()
    assert_same(step(model, **inputs), wide, tolerance=0)


def test_adapters_under_checkpointing():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(llama(), config)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    wide = step(model, use_cache=False)
    report = swapped(model, min_rows=0)
    assert_rounded(step(model, use_cache=False), wide, "int8")
    assert report.fused["math_int8"] >= 3


def test_calls_of_few_rows_stay_wide_and_the_report_says_so():
    model = llama()
    wide = step(model)
    report = swapped(model, loss=False)
    assert_same(step(model), wide)
    assert (report.fused["block"], report.fused["math_int8"]) == (1, 0)
    assert "--math int8 is on for calls of 4096 rows or more" in repr(report)
    assert "3 stepped aside: too few rows to gain (min_rows is 4096)" in repr(report)
    assert "was fused" not in repr(report)


def test_a_second_swap_changes_the_limit_or_keeps_it():
    model = llama()
    swapped(model, loss=False)
    second = swapped(model, min_rows=0, loss=False)
    third = swapped(model, loss=False)
    step(model)
    assert second.fused["math_int8"] == 3
    assert "4096" not in repr(third)


def test_few_rows_stay_wide_once_their_number_is_dynamic():
    model = llama().eval()
    report = swapped(model, loss=False)
    model.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        logits = [model(batch(2, n)["input_ids"], use_cache=False).logits for n in (12, 10, 12)]
    assert torch.equal(logits[0], logits[2])
    assert not report.fused["math_int8"]


def test_an_mlp_outside_a_block():
    model = tiny_model("gpt_neox", hidden_act="gelu_pytorch_tanh").to(DEVICE).train()
    wide = step(model)
    report = swapped(model, sites=("mlp_gelu_tanh",), min_rows=0, loss=False)
    assert_rounded(step(model), wide, "int8")
    assert report.fused["math_int8"] == report.fused["mlp_gelu_tanh"] > 0


def test_a_compiled_model_has_no_graph_break():
    model, inputs = llama(), batch() | {"use_cache": False}
    report = swapped(model, min_rows=0, loss=False)
    eager = step(model, **inputs)
    model.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_same(step(model, **inputs), eager)
    assert report.fused["math_int8"] == 6


def test_a_w8a8_checkpoint(tmp_path):
    by_compressed_tensors(tmp_path, "W8A8")
    model, tokens = load(tmp_path), batch()["input_ids"]
    report = swapped(model, sites=("stored_int8", "block_int8", "mlp_silu_int8"), min_rows=0)
    with torch.no_grad():
        error = relative_error(model(tokens).logits, with_wide_activations(tmp_path)(tokens).logits)
    assert 1e-4 < error < MOST_ERROR["int8"]
    assert report.fused["math_int8"] == 3 * report.fused["block"] > 0
    assert "Activations stay wide" not in repr(report)


def test_weights_in_another_format_stay_wide(tmp_path):
    model = by_bitsandbytes(tmp_path)
    sites = "stored_nf4", "block", "block_nf4", "mlp_silu_nf4"
    report = swapped(model, sites=sites, min_rows=0)
    with torch.no_grad():
        model(batch()["input_ids"])
    assert not report.fused["math_int8"]
    assert report.stepped_aside["math_int8", "its weights are stored in another format"]
