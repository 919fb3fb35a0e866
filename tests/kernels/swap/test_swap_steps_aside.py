"""What swap cannot reproduce goes to the model's own code, whether it came before or after."""

import functools
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from torch import nn

transformers = pytest.importorskip("transformers")

from families import llama, tiny_model  # noqa: E402
from support import DEVICE, ON_GPU, slow  # noqa: E402
from swapping import assert_same, batch, results, step, swap  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:swap")


def mlp(model):
    return model.model.layers[0].mlp


def doubled(module):
    module.register_forward_hook(lambda module, args, output: 2 * output)


def own_forward(layer):
    layer.forward = lambda x: 2 * F.linear(x, layer.weight)


def accelerate_hook(layer):
    hooks = pytest.importorskip("accelerate.hooks")
    hook = hooks.ModelHook()
    hook.post_forward = lambda module, output: 2 * output
    hooks.add_hook_to_module(layer, hook)


def own_loss(logits, labels, **_):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten()) + logits.square().mean()


def normed(layer):
    torch.manual_seed(3)
    nn.utils.parametrizations.spectral_norm(layer)


def with_bias(layer):
    layer.bias = nn.Parameter(torch.ones_like(layer.weight[:, 0]))


CHANGES = {
    "gate's hook": (lambda m: doubled(mlp(m).gate_proj), "gated_silu", "has a hook"),
    "activation's hook": (lambda m: doubled(mlp(m).act_fn), "gated_silu", "has a hook"),
    "backward hook": (
        lambda m: mlp(m).up_proj.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],)),
        "gated_silu",
        "has a hook",
    ),
    "up's forward": (lambda m: own_forward(mlp(m).up_proj), "gated_silu", "forward of its own"),
    "activation's forward": (
        lambda m: setattr(mlp(m).act_fn, "forward", torch.sin),
        "gated_silu",
        "forward of its own",
    ),
    "accelerate": (lambda m: accelerate_hook(mlp(m).up_proj), "gated_silu", "forward of its own"),
    "activation": (lambda m: setattr(mlp(m), "act_fn", nn.Hardswish()), "gated_silu", ""),
    "bias": (lambda m: with_bias(mlp(m).gate_proj), "gated_silu", "has a bias"),
    "gate's norm": (lambda m: normed(mlp(m).gate_proj), "gated_silu", "has a parametrization"),
    "head's hook": (lambda m: doubled(m.lm_head), "loss", "has a hook"),
    "head's forward": (lambda m: own_forward(m.lm_head), "loss", "forward of its own"),
    "loss_function": (lambda m: setattr(m, "loss_function", own_loss), "loss", "loss_function"),
}


@pytest.mark.parametrize("is_later", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_kept_and_named(name, is_later):
    (change, kind, reason), model, unchanged = CHANGES[name], llama(), llama()
    change(unchanged)
    if not is_later:
        change(model)
    report = swap(model, where=lambda name, _: (name == "lm_head") == (kind == "loss"))
    if is_later:
        change(model)
    assert_same(step(model), step(unchanged))
    assert not report.fused and reason in str(report)
    assert report.skipped or report.stepped_aside


def test_a_reason_warns_once():
    model = llama()
    swap(model)
    doubled(mlp(model).gate_proj)
    with pytest.warns(UserWarning, match="gated_silu stepped aside: its gate_proj has a") as caught:
        step(model), step(model)
    assert sum("swap" in str(each.message) for each in caught) == 1


def test_a_global_hook_sees_every_layer():
    model, seen = llama(), []
    swap(model)
    with nn.modules.module.register_module_forward_hook(lambda x, *_: seen.append(x)):
        step(model)
    assert mlp(model).gate_proj in seen and model.lm_head in seen


def test_a_forward_that_is_patched_on_the_class_later_runs(monkeypatch):
    model, unchanged = llama(), llama()
    report = swap(model)
    monkeypatch.setattr(
        type(mlp(unchanged)), "forward", lambda self, x: self.down_proj(self.up_proj(x))
    )
    assert_same(step(model), step(unchanged))
    assert report.fused == {"loss": 1}


def test_each_call_is_looked_at_for_its_dtype_and_device():
    model = llama().double()
    report = swap(model)
    step(model)
    assert not report.fused and "torch.float64, which was not adopted" in str(report)
    if ON_GPU:
        model.float().cpu()(**{name: x.cpu() for name, x in batch().items()})
        assert not report.fused and "are on the cpu" in str(report)
    assert_same(step(model.float().to(DEVICE)), step(llama()))
    assert report.fused == {"gated_silu": 1, "loss": 1}


def test_a_tensor_subclass_keeps_its_ops():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs or {})
            return 2 * result if func is F.linear else result

    models = llama(), llama()
    report = swap(models[0])
    for layer in [x for model in models for x in (mlp(model).up_proj, model.lm_head)]:
        layer._parameters["weight"] = layer.weight.detach().as_subclass(Doubling)
    assert_same(*map(step, models))
    assert not report.fused and "a Doubling" in str(report)


def resized(model):
    torch.manual_seed(3)
    model.resize_token_embeddings(120, mean_resizing=False)


def tied(model):
    model.lm_head.weight = model.model.embed_tokens.weight
    model.config.tie_word_embeddings = True
    model.tie_weights()


def assigned(model):
    model.load_state_dict({name: 1.5 * x for name, x in model.state_dict().items()}, assign=True)


@pytest.mark.parametrize("change", [resized, tied, assigned])
def test_weights_are_read_on_each_call(change):
    model, unchanged = llama(), llama()
    report = swap(model)
    step(model)
    change(model), change(unchanged)
    assert_same(step(model), step(unchanged))
    assert report.fused == {"gated_silu": 2, "loss": 2}


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_items_in_batch": 7},
        {"num_items_in_batch": torch.tensor(7)},
        {"shift_labels": batch()["labels"].flip(1)},
        {"ignore_index": int(batch()["labels"][1, 5]), "labels": batch()["input_ids"]},
        {"logits_to_keep": 4, "labels": batch()["labels"][:, -4:]},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_the_loss_takes_transformers_arguments(arguments):
    model = llama()
    expected = step(model, **arguments)
    report = swap(model, ("loss",))
    assert_same(step(model, **arguments), expected)
    assert report.fused == {"loss": 1}


@pytest.mark.slow
def test_a_cap_is_read_on_each_call():
    models = [tiny_model("gemma2", final_logit_softcapping=2.0).to(DEVICE) for _ in range(2)]
    report = swap(models[0])
    for cap in 0.5, None:
        for model in models:
            model.config.final_logit_softcapping = cap
        assert_same(*map(step, models))
    assert report.fused["capped_loss"] == 2


@pytest.mark.parametrize("is_later", slow(False, True))
def test_logits_that_something_else_uses_are_computed(is_later):
    models = [tiny_model("bamba", z_loss_coefficient=0.1 * (not is_later)) for _ in range(2)]
    report = swap(models[0].to(DEVICE), ("loss",))
    for model in models:
        model.to(DEVICE).z_loss_coefficient = 0.1
    assert_same(*(step(model, use_cache=False) for model in models))
    assert not report.fused and "the logits also go to logsumexp" in str(report)


def clamped_gate(self, x):
    gate, up = x.chunk(2, -1)
    return self.act_fn(gate.clamp(max=1e4)) * up


@pytest.mark.parametrize("is_later", [False, True], ids=["before", "after"])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: setattr(x, "_apply_gate", lambda y: clamped_gate(x, y * 1e5) / 1e10),
        lambda x: setattr(x, "act_fn", nn.Tanh()),
        lambda x: doubled(x.act_fn),
    ],
    ids=["gate", "activation", "hook"],
)
def test_changed_experts_step_aside(change, is_later):
    models = [tiny_model("qwen3_moe", num_hidden_layers=1).to(DEVICE) for _ in range(2)]
    for model in models[is_later:]:
        change(mlp(model).experts)
    report = swap(models[0], ("experts_silu",))
    if is_later:
        change(mlp(models[0]).experts)
    assert_same(*map(results, models))
    assert not report.fused
    assert report.stepped_aside or "model.layers.0.mlp.experts" in report.skipped


def test_experts_whose_own_loop_clamps_large_values_are_skipped():
    experts = mlp(tiny_model("qwen3_moe", num_hidden_layers=1)).experts

    class Clamped(type(experts)):
        def forward(self, x, index, weights):
            return super().forward(x.clamp(-1e6, 1e6), index, weights)

    experts.config._experts_implementation = "eager"
    assert swap(nn.ModuleList([Clamped(experts.config)])).skipped == {
        "0": "it computes more than gated experts"
    }


def test_a_class_that_is_derived_later_may_call_its_base():
    def derived(model):
        for module in model, mlp(model):

            class Logged(type(module)):
                def forward(self, *args, **kwargs):
                    return super().forward(*args, **kwargs)

            module.__class__ = Logged
        return model

    model = llama()
    report = swap(model)
    assert_same(step(derived(model)), step(llama()))
    assert not report.fused and "its class has a new forward" in str(report)


def test_a_wrapper_of_a_swapped_forward_is_not_taken_for_it():
    def wrapped(model):
        inner = model.lm_head.forward.__func__
        outer = functools.wraps(inner)(lambda self, x: 2 * inner(self, x))
        model.lm_head.forward = MethodType(outer, model.lm_head)
        return model

    model, expected = llama(vocab_size=101), step(wrapped(llama(vocab_size=101)))
    report = swap(model, ("loss", "unaligned"))
    assert_same(step(wrapped(model)), expected)
    report.undo()
    assert_same(step(model), expected)


def test_an_unaligned_layer_follows_a_change_of_its_class():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layer, x = nn.Linear(32, 13).to(DEVICE), torch.randn(4, 32, device=DEVICE)
    expected, report = 2 * layer(x), swap(layer)
    layer.__class__ = Doubled
    assert torch.equal(layer(x), expected)
    report.undo()
    assert "forward" not in vars(layer)


@pytest.mark.parametrize("is_later", [False, True], ids=["before", "after"])
@pytest.mark.parametrize(
    ("owner", "name"), [(nn.Linear, "forward"), (F, "linear"), (F, "cross_entropy")]
)
def test_a_patch_of_torch_is_used_though_it_has_torchs_name(monkeypatch, owner, name, is_later):
    model, stock = llama(), getattr(owner, name)
    if is_later:
        swap(model)
    monkeypatch.setattr(owner, name, functools.wraps(stock)(lambda *x, **y: 2 * stock(*x, **y)))
    if not is_later:
        swap(model)
    assert_same(step(model), step(llama()))


def test_a_mode_sees_torchs_ops_but_a_default_device_is_fused():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return 2 * result if func is F.linear else result

    model, unchanged = llama(), llama()
    report = swap(model)
    with Doubling():
        assert_same(step(model), step(unchanged))
    assert not report.fused and "the mode Doubling is on" in str(report)
    inputs = batch()
    with torch.device(DEVICE):
        model(**inputs)
    assert report.fused == {"gated_silu": 1, "loss": 1}
