"""A checkpoint's second run repeats its first, whatever has happened in between."""

from contextlib import ExitStack

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

transformers = pytest.importorskip("transformers")

from families import llama  # noqa: E402
from swapping import assert_same, batch, gradients, step, swap  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:swap")


def checkpointed(model=None):
    model = model or llama()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def forward(model, **inputs):
    return model(**batch() | inputs, use_cache=False).loss


def finish(model, loss):
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


def hook(model):
    return model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)


MEANWHILE = {
    "a hook": lambda model, report, stack: hook(model),
    "counting": lambda model, report, stack: stack.enter_context(FlopCounterMode(display=False)),
    "undo": lambda model, report, stack: report.undo(),
    "a new limit": lambda model, report, stack: swap(model, min_rows=10**6),
    "a second swap's undo": lambda model, report, stack: swap(model, min_rows=1).undo(),
}


@pytest.mark.parametrize("name", MEANWHILE)
def test_a_fused_call_is_fused_again(name):
    model = checkpointed()
    report = swap(model)
    loss = forward(model)
    with ExitStack() as stack:
        MEANWHILE[name](model, report, stack)
        assert_same(finish(model, loss), step(llama()))
    assert report.fused["gated_silu"] == 2


def test_an_undo_gives_the_classes_back_once_backward_has_run():
    model = checkpointed()
    classes, report = [type(x) for x in model.modules()], swap(model)
    loss = forward(model)
    report.undo()
    assert isinstance(model(**batch()).logits, torch.Tensor)
    loss.backward()
    assert [type(x) for x in model.modules()] == classes


def test_a_swap_after_the_forward_pass_leaves_its_backward_alone():
    model = checkpointed()
    loss = forward(model)
    report = swap(model)
    assert_same(finish(model, loss), step(llama()))
    assert not report.fused


def test_two_batches_each_keep_their_own_decision():
    def run(model):
        with hook(model):
            first = forward(model)
        return finish(model, first + forward(model, **batch(length=9)))

    model = checkpointed()
    report = swap(model, ("gated_silu",))
    assert_same(run(model), run(llama()))
    assert report.fused == {"gated_silu": 2} and report.stepped_aside.total() == 2


def test_a_checkpoint_round_the_whole_model_and_its_checkpoints():
    model = checkpointed()
    report = swap(model)
    loss = checkpoint(lambda: forward(model), use_reentrant=False)
    model.lm_head.register_forward_hook(lambda *_: None), hook(model)
    assert_same(finish(model, loss), step(llama()))
    assert report.fused["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_reference_pass_without_the_adapter(has_gradients):
    peft = pytest.importorskip("peft")

    def adapted():
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(checkpointed(), config).train()

    model = adapted()
    report = swap(model)
    loss = forward(model)
    with model.disable_adapter(), torch.set_grad_enabled(has_gradients):
        forward(model)
    assert_same(finish(model, loss), step(adapted(), use_cache=False))
    assert report.fused["lora"] == 14
