"""The pads that nobody can see get no work, and the loss and gradients stay the same."""

import copy

import pytest
import torch
from families import tiny_model
from support import DEVICE
from swapping import PADDED, assert_as_accurate, assert_same, gradients, padded, step, swap

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:swap")]

MASKS = {
    "right": ["1111111000", "1100000000", "1110000000"],
    "left": ["0001111111", "0000000011", "0000000111"],
    "holes": ["1100110001", "0101000100", "1000000001"],
    "a whole row": ["1111111111", "0000000000", "1100000000"],
}


def built(family="llama", **options):
    return tiny_model(family, num_key_value_heads=2, vocab_size=104, **options).to(DEVICE)


def assert_unchanged(model, inputs, change=lambda model: None):
    unswapped = copy.deepcopy(model)
    report = swap(model, PADDED)
    for each in model, unswapped:
        change(each)
    assert_same(step(model, **inputs), step(unswapped, **inputs))
    return report


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("mask", MASKS)
def test_any_mask(mask, attention):
    model = built(num_hidden_layers=2 if mask == "right" else 1)
    model.set_attn_implementation(attention)
    report = assert_unchanged(model, padded(*MASKS[mask], prompt=1 if mask == "left" else 0))
    if mask != "holes":
        assert report.rows_left_out == pytest.approx(17 / 30)
        assert "57% of 30 rows left out" in str(report)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_pad_before_a_labelled_token_counts(attention):
    model = built(num_hidden_layers=1)
    model.set_attn_implementation(attention)
    report = assert_unchanged(model, padded("0000011111", "1100000000", "1110000000"))
    assert report.rows_left_out > 0.4


def test_pads_whose_labels_were_left_in_count():
    inputs = padded(*MASKS["right"])
    inputs["labels"][1] = inputs["input_ids"][1]
    assert 0 < assert_unchanged(built(num_hidden_layers=1), inputs).rows_left_out < 0.4


def test_positions_that_restart_are_not_taken_for_packing():
    positions = torch.tensor([0, 1, 2, 0, 1, 2, 3, 1, 1, 1], device=DEVICE).expand(3, -1)
    inputs = padded(*MASKS["right"]) | {"position_ids": positions, "use_cache": False}
    assert assert_unchanged(built(num_hidden_layers=1), inputs).rows_left_out


@pytest.mark.parametrize(
    "family, options",
    [("gemma2", {"sliding_window": 3}), ("gemma3_text", {"use_bidirectional_attention": True})],
)
def test_other_kinds_of_attention(family, options):
    assert assert_unchanged(built(family, **options), padded(*MASKS["right"])).rows_left_out


def test_a_routers_loss_is_the_same():
    model = built("qwen3_moe", router_aux_loss_coef=1.0, output_router_logits=True)
    report = assert_unchanged(model, padded(*MASKS["right"]))
    assert report.rows_left_out and report.fused["block"] == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_two_batches_before_one_checkpointed_backward(reentrant):
    model = built(num_hidden_layers=1)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def found():
        model.zero_grad()
        loss = sum(model(**padded(*MASKS[name])).loss for name in ("right", "a whole row"))
        loss.backward()
        return {"loss": loss.detach(), **gradients(model)}

    expected = found()
    report = swap(model, PADDED)
    assert_same(found(), expected)
    assert report.rows_left_out > 0.5


@pytest.mark.parametrize("part", ["model", "model.norm", "model.layers.0", "model.layers.0.mlp"])
def test_a_hook_sees_the_pads(part):
    model, seen = built(num_hidden_layers=1), []
    unswapped, inputs = copy.deepcopy(model), padded(*MASKS["right"])
    report = swap(model, PADDED)
    model(**inputs)
    for each in model, unswapped:
        each.get_submodule(part).register_forward_hook(lambda *args: seen.append(args[2][0]))
        each(**inputs)
    torch.testing.assert_close(*seen, atol=1e-4, rtol=1e-4)
    assert "Padding: kept in 1 calls" in str(report) and "hook" in str(report)


def test_hidden_states_and_logits_have_their_pads():
    model, inputs = built(num_hidden_layers=1), padded(*MASKS["right"])
    wanted = model(**inputs, output_hidden_states=True)
    report = swap(model, PADDED)
    found = model(**inputs, output_hidden_states=True).hidden_states
    torch.testing.assert_close(found, wanted.hidden_states, atol=1e-4, rtol=1e-4)
    found = model(**inputs, skip_logits=False).logits
    torch.testing.assert_close(found, wanted.logits, atol=1e-4, rtol=1e-4)
    assert not report.rows_left_out


def test_a_block_that_steps_aside_gets_its_pads_back():
    model, inputs = built(num_hidden_layers=3), padded(*MASKS["right"])
    expected = step(model, **inputs)
    report = swap(model, PADDED)
    swap(model, PADDED, min_rows=1000, where=lambda name, _: name == "model.layers.1")
    assert_same(step(model, **inputs), expected)
    assert report.rows_left_out and report.fused["block"] == 2


def test_a_call_that_is_not_causal_keeps_its_mask():
    assert_unchanged(built(num_hidden_layers=1), padded(*MASKS["right"]) | {"is_causal": False})


def test_an_mlp_that_is_changed_later_gets_its_tokens_in_their_places():
    def change(model):
        model(**inputs)
        mlp = model.model.layers[0].mlp
        mlp.forward = lambda x: type(mlp).forward(mlp, x).cumsum(1)

    inputs = padded(*MASKS["right"])
    assert "a block steps aside" in str(
        assert_unchanged(built(num_hidden_layers=1), inputs, change)
    )


def test_a_block_may_run_twice():
    model = built(num_hidden_layers=2)
    model.model.layers[1] = model.model.layers[0]
    assert not assert_unchanged(model, padded("1100", "1000") | {"use_cache": False}).rows_left_out


@pytest.mark.parametrize("last, needs_mask", [("1111111110", False), ("0111111111", True)])
def test_a_few_pads_keep_their_rows_and_on_the_right_need_no_mask(monkeypatch, last, needs_mask):
    def attend(*args, attn_mask=None, **options):
        masks.append(attn_mask)
        return real(*args, attn_mask=attn_mask, **options)

    masks, real = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    report = assert_unchanged(built(num_hidden_layers=1), padded("1111111111", last))
    ours, theirs = masks[-2:]
    assert not report.rows_left_out
    assert theirs is not None and (ours is not None) == needs_mask


def test_a_full_batch_takes_the_usual_path():
    report = assert_unchanged(built(num_hidden_layers=1), padded("1" * 10, "1" * 9 + "0"))
    assert "0% of 20 rows left out" in str(report)


@pytest.mark.parametrize("mask", ["right", "left"])
def test_in_half_precision_it_is_as_accurate(mask):
    model, inputs = built(num_hidden_layers=1).bfloat16(), padded(*MASKS[mask], prompt=1)
    exact, theirs = step(copy.deepcopy(model).float(), **inputs), step(model, **inputs)
    report = swap(model, PADDED, "bf16")
    assert_as_accurate(step(model, **inputs), theirs, exact)
    assert report.rows_left_out
