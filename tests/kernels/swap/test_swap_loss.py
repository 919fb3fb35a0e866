"""The fused loss is the model's own, whatever else uses its head."""

import copy
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

transformers = pytest.importorskip("transformers")

from families import llama, tiny_config, tiny_model  # noqa: E402
from support import DEVICE, ON_GPU  # noqa: E402
from swapping import assert_same, batch, step, swap  # noqa: E402
from transformers.modeling_outputs import CausalLMOutput  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:swap")


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def weighted(model, hidden, labels):
    with torch.no_grad():
        weights = entropy(model.lm_head(hidden), labels, reduction="none")
    return (weights * entropy(model.lm_head(hidden), labels, reduction="none")).mean()


def scaled_in_place(model, hidden, labels):
    logits = model.lm_head(hidden)
    logits.mul_(0.5)
    return model.loss_function(logits, labels, 104)


def changed_later(model, hidden, labels):
    hidden = hidden.detach().clone()
    with torch.no_grad():
        logits = model.lm_head(hidden)
    hidden.zero_()
    return model.loss_function(logits, labels, 104) + model.lm_head(hidden + 1).mean()


def in_chunks(model, hidden, labels):
    def chunk(hidden, labels):
        return entropy(model.lm_head(hidden), labels, reduction="sum")

    pairs = zip(hidden.chunk(3, 1), labels.chunk(3, 1), strict=True)
    return sum(checkpoint(chunk, *pair, use_reentrant=False) for pair in pairs)


@pytest.mark.parametrize("compute", [weighted, scaled_in_place, changed_later, in_chunks])
def test_a_users_forward_is_left_alone_and_told_where_the_op_belongs(compute):
    class Own(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            return CausalLMOutput(loss=compute(self, self.model(input_ids)[0], labels))

    model = Own(llama().config).to(DEVICE)
    expected = step(model)
    report = swap(model)
    assert_same(step(model), expected)
    assert f"Call linear_cross_entropy at {__file__}:" in report.skipped["lm_head"]
    assert report.fused == {"gated_silu": 1}


def test_a_subclass_with_transformers_forward_is_fused_unless_it_has_its_own_loss():
    class Renamed(transformers.LlamaForCausalLM):
        pass

    class Doubled(Renamed):
        def loss_function(self, *args, **kwargs):
            return 2 * super().loss_function(*args, **kwargs)

    for cls, fused in (Renamed, {"loss": 1}), (Doubled, {}):
        model = cls(llama().config).to(DEVICE)
        expected = step(model)
        report = swap(model, ("loss",))
        assert_same(step(model), expected)
        assert report.fused == fused


def test_a_hook_that_uses_the_head_gets_the_values_at_its_call():
    def lens(model):
        seen = []
        model.model.norm.register_forward_hook(lambda _, x, __: seen.append(model.lm_head(x[0])))
        found = step(model)
        torch.optim.SGD(model.parameters(), 10.0).step()
        assert type(seen[0]) is torch.Tensor
        return found | {"lens": seen[0]}

    model = llama()
    report = swap(model, ("loss",))
    assert_same(lens(model), lens(llama()))
    assert report.fused == {"loss": 1}


def test_a_hook_may_change_the_backbones_output_or_call_the_model_again():
    def run(model):
        inner = []

        def hook(module, args, output):
            if torch.is_grad_enabled():
                with torch.no_grad():
                    inner.append(model(**batch(length=5)).loss)
            output.last_hidden_state = 2 * output.last_hidden_state

        model.model.register_forward_hook(hook)
        return step(model) | {"inner": inner[0]}

    model = llama()
    report = swap(model, ("loss",))
    assert_same(run(model), run(llama()))
    assert report.fused == {"loss": 1}


@pytest.mark.parametrize("is_later", [False, True], ids=["before", "after"])
def test_a_patched_cross_entropy_is_used(monkeypatch, is_later):
    model, stock = llama(), transformers.loss.loss_utils.fixed_cross_entropy
    report = swap(model, ("loss",)) if is_later else None
    doubled = lambda *args, **kwargs: 2 * stock(*args, **kwargs)  # noqa: E731
    monkeypatch.setattr(transformers.loss.loss_utils, "fixed_cross_entropy", doubled)
    report = report or swap(model, ("loss",))
    assert_same(step(model), step(llama()))
    assert not report.fused and "was replaced" in str(report)


@pytest.mark.parametrize("logits, scratch", [(2**29, None), (2**10, 3 * 2**28)])
def test_several_chunks_take_less_scratch_beside_their_sums(monkeypatch, logits, scratch):
    model = tiny_model("llama").to(DEVICE)
    swapped = swap(model)._swap
    monkeypatch.setattr(sys.modules[type(swapped).__module__], "_LOGITS_OF_ONE_CHUNK", logits)
    kernel = mock.Mock(wraps=swapped.kernels["loss"])
    monkeypatch.setitem(swapped.kernels, "loss", kernel)
    step(model)
    assert kernel.call_args.kwargs.get("max_scratch") == scratch


@pytest.mark.slow
def test_a_routers_loss_stays_the_models_own():
    model = tiny_model("mixtral", num_hidden_layers=1).to(DEVICE)
    unchanged, report = copy.deepcopy(model), swap(model, ("loss",))
    options = {"output_router_logits": True, "attention_mask": batch()["labels"] != -100}
    assert_same(step(model, **options), step(unchanged, **options))
    assert report.fused == {"loss": 1}


@pytest.mark.slow
def test_a_masked_models_labels_are_not_shifted():
    config = tiny_config("modernbert", vocab_size=104)
    model = transformers.AutoModelForMaskedLM.from_config(config).to(DEVICE)
    expected = step(model)
    report = swap(model, ("loss",))
    assert_same(step(model), expected)
    assert report.fused == {"loss": 1}


@pytest.mark.skipif(ON_GPU, reason="a device-side assert would end the other tests")
@pytest.mark.parametrize("label", [104, -1])
def test_a_label_outside_the_vocabulary_is_an_error(label):
    model, inputs = llama(), batch()
    swap(model, ("loss",))
    inputs["labels"][1, 4] = label
    with pytest.raises(IndexError, match="out of bounds"):
        model(**inputs)
