"""Whole decoder blocks through qkv and mlp."""

import copy
import pickle
import sys
import weakref

import pytest
import torch
from families import tiny_model
from support import DEVICE
from swapping import (
    assert_as_accurate,
    assert_same,
    batch,
    gradients,
    load_swap,
    results,
    step,
    swap,
)

from kgen.runtime import tools

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:swap")]

SITES = "block", "block_lora", "mlp_silu", "mlp_silu_lora", "mlp_gelu_tanh", "lora"
MLPS = dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "phi3", "smollm3"], "mlp_silu")
MLPS |= dict.fromkeys(["gemma2", "gemma3_text"], "mlp_gelu_tanh") | {"qwen3_moe": None}


def built(family="llama", layers=1, **options):
    """Its norms and biases are random, so that one which is left out or misplaced shows."""
    if family in ("llama", "mistral", "phi3"):  # The others list the kinds of two layers.
        options["num_hidden_layers"] = layers
    model = tiny_model(family, num_key_value_heads=2, **options)
    for x in model.parameters():
        if x.dim() == 1:
            x.data += torch.randn(x.shape, generator=torch.Generator().manual_seed(len(x))) / 4
    return model.to(DEVICE)


def swapped(model, dtype="fp32", **options):
    return swap(model, SITES, dtype, loss=False, **options)


def load_runtime():
    return sys.modules[load_swap(SITES).__globals__["_KERNELS"]["block"].__module__]


def adapted(model, **options):
    peft = pytest.importorskip("peft")
    usual = {"target_modules": "all-linear", "lora_alpha": 4, "init_lora_weights": False}
    torch.manual_seed(4)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **usual | options))


def assert_unchanged(model, change=lambda model: None):
    """`change` comes after the swap and a first call, which is not counted. Gives the report."""
    unswapped = copy.deepcopy(model)
    report = swapped(model)
    with tools._replaced(load_runtime(), launch=lambda *_: None):
        model.train()(batch()["input_ids"])
    report._swap.counts.clear()
    for each in model, unswapped:
        change(each)
    assert_same(results(model), results(unswapped))
    return report


@pytest.mark.parametrize("family", MLPS)
def test_the_usual_families_get_the_block(family):
    model = built(family)
    report, calls = assert_unchanged(model), 2 * len(model.model.layers)
    assert report.fused == dict.fromkeys(filter(None, ["block", MLPS[family]]), calls)
    assert not report.stepped_aside


@pytest.mark.parametrize(
    "family, options",
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "attention_dropout": 0.5}),
        ("mistral", {"sliding_window": 4}),
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("smollm3", {"no_rope_layers": [0, 1]}),
    ],
)
def test_options_of_the_attention_are_kept(family, options):
    report = assert_unchanged(built(family, **options))
    assert report.fused["block"] and not report.stepped_aside


@pytest.mark.parametrize(
    "family, options", [("granite", {"residual_multiplier": 0.5}), ("olmo2", {}), ("cohere", {})]
)
def test_an_unusual_block_is_skipped_with_a_reason(family, options):
    report = assert_unchanged(built(family, **options))
    assert "model.layers.0" in report.skipped and set(report.fused) == {"mlp_silu"}


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_cache_holds_what_it_held(family, cache):
    model, tokens = built(family, layers=2).eval(), batch()["input_ids"][:, :5]
    mask = torch.ones_like(tokens)
    mask[0, :2] = 0
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}

    def generated():
        found = model.generate(tokens, attention_mask=mask, cache_implementation=cache, **options)
        last = found.past_key_values.layers[-1]
        return {"logits": torch.stack(found.logits), "keys": last.keys[1:].clone()}

    expected = generated()
    report = swapped(model)
    assert_same(generated(), expected)
    assert report.fused["block"] == 6


def test_hidden_states_and_attentions_are_still_returned():
    model = built(layers=2).eval()
    model.set_attn_implementation("eager")
    unswapped = copy.deepcopy(model)
    swapped(model)
    options = {"output_hidden_states": True, "output_attentions": True}
    found, wanted = (each(batch()["input_ids"], **options) for each in (model, unswapped))
    for name in "hidden_states", "attentions":
        torch.testing.assert_close(found[name], wanted[name], atol=1e-4, rtol=1e-4)


def test_the_hooks_that_transformers_leaves_do_not_stop_later_calls():
    def ask_once(model):
        model(batch()["input_ids"], output_hidden_states=True)

    report = assert_unchanged(built(), ask_once)
    assert report.fused["block"] == 3 and not report.stepped_aside


@pytest.mark.parametrize(
    "part, still_fused",
    [
        ("", {"block", "mlp_silu"}),
        ("input_layernorm", {"mlp_silu"}),
        ("self_attn.k_proj", {"mlp_silu"}),
        ("mlp", {"block", "mlp_silu"}),
        ("mlp.act_fn", {"block"}),
        ("mlp.down_proj", {"block"}),
    ],
)
def test_a_hook_on_a_part_has_its_effect(part, still_fused):
    def hook(model):
        model.model.layers[0].get_submodule(part).register_forward_hook(lambda *x: 2 * x[2])

    assert set(assert_unchanged(built(), hook).fused) == still_fused


@pytest.mark.parametrize(
    "path, value",
    [
        ("input_layernorm.variance_epsilon", 0.5),
        ("self_attn.scaling", 3.0),
        ("mlp.act_fn", torch.nn.Tanh()),
        ("post_attention_layernorm", torch.nn.Identity()),
    ],
)
def test_a_later_change_has_its_effect(path, value):
    owner, _, name = path.rpartition(".")
    report = assert_unchanged(
        built(), lambda model: setattr(model.model.layers[0].get_submodule(owner), name, value)
    )
    assert report.stepped_aside


def test_a_replaced_layer_is_used_and_the_old_one_is_freed():
    def replace(model):
        attention = model.model.layers[0].self_attn
        old = weakref.ref(attention.v_proj.weight)
        attention.v_proj = copy.deepcopy(attention.k_proj)
        attention.q_proj.bias = torch.nn.Parameter(attention.q_proj.weight.detach().sum(1))
        assert old() is None

    assert assert_unchanged(built(), replace).fused["block"] == 2


def test_a_hook_that_comes_between_a_checkpoints_runs_does_no_harm():
    model = built().train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    expected = step(model)
    swapped(model)
    model.zero_grad()
    loss = model(**batch()).loss
    for part in model.model.layers[0].modules():
        part.register_forward_hook(lambda *_: None)
    loss.backward()
    assert_same({"loss": loss.detach(), **gradients(model)}, expected)


@pytest.mark.parametrize("name", ["apply_rotary_pos_emb", "rotate_half"])
def test_a_later_patch_of_rope_has_its_effect(monkeypatch, name):
    patches = {"apply_rotary_pos_emb": lambda q, k, *_: (2 * q, k), "rotate_half": torch.neg}

    def patch(model):
        monkeypatch.setattr(sys.modules[type(model.model).__module__], name, patches[name])

    assert not assert_unchanged(built(), patch).fused["block"]


@pytest.mark.parametrize(
    "family, options",
    [
        ("llama", {"lora_dropout": 0.3}),
        ("llama", {"target_modules": ["q_proj", "v_proj"], "rank_pattern": {"v_proj": 3}}),
        ("phi3", {"lora_dropout": 0.3}),
    ],
)
def test_adapters_are_fused_with_the_block(family, options):
    report = assert_unchanged(adapted(built(family), **options))
    assert report.fused == {"block": 2, "mlp_silu": 2}


def test_a_later_scaling_has_its_effect():
    def rescale(model):
        model.base_model.model.model.layers[0].mlp.up_proj.set_scale("default", 3.0)

    assert assert_unchanged(adapted(built()), rescale).fused == {"block": 2, "mlp_silu": 2}


def test_adapters_may_come_after_the_swap():
    assert assert_unchanged(built(), adapted).fused == {"block": 2, "mlp_silu": 2}


def test_float32_adapters_need_no_autocast():
    model = adapted(built().bfloat16()).train()
    exact, theirs = step(copy.deepcopy(model).float()), step(model)
    report = swapped(model, "bf16")
    assert_as_accurate(step(model), theirs, exact)
    assert report.fused == {"block": 1, "mlp_silu": 1}


@pytest.mark.parametrize(
    "options, change",
    [
        ({"use_dora": True}, lambda model: None),
        ({}, lambda model: model.merge_adapter()),
        ({}, lambda model: model.base_model.disable_adapter_layers()),
    ],
    ids=["DoRA", "merged", "disabled"],
)
def test_other_adapters_give_the_same(options, change):
    model = adapted(built(), **options)
    model.enable_input_require_grads()
    assert assert_unchanged(model, change).fused["block"] == (0 if options else 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_runs_twice(reentrant):
    model = built().train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    expected = step(model)
    report = swapped(model)
    assert_same(step(model), expected)
    assert report.fused == {"block": 2, "mlp_silu": 2}


def test_under_autocast_it_is_as_accurate():
    model = built("qwen3").train()
    exact, theirs = step(model), step(model, autocast=True)
    report = swapped(model, "bf16")
    assert_as_accurate(step(model, autocast=True), theirs, exact)
    assert report.fused == {"block": 2, "mlp_silu": 2}


def test_compiled_blocks_share_one_graph_with_no_break():
    model, graphs = built(layers=2).train(), []
    expected = step(model, use_cache=False)
    report = swapped(model)
    torch.compiler.reset()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for block in model.model.layers:
        block.compile(fullgraph=True, backend=backend)
    assert_same(step(model, use_cache=False), expected)
    assert len(graphs) == 1 and set(report.fused) == {"block", "mlp_silu"}


def test_undo_and_a_pickle_give_the_unchanged_class():
    model = built()
    before = type(model.model.layers[0])
    report = swapped(model)
    assert type(pickle.loads(pickle.dumps(model)).model.layers[0]) is before
    report.undo()
    assert type(model.model.layers[0]) is before
