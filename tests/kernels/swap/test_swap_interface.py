"""swap's arguments, its report, and what stays as it was."""

import copy
import gc
import inspect
import pickle
import re
import threading
import warnings
import weakref

import pytest
import torch

transformers = pytest.importorskip("transformers")

from families import tiny_model  # noqa: E402
from support import DEVICE  # noqa: E402
from swapping import assert_same, batch, load_swap, results, step, swap  # noqa: E402
from transformers.activations import ACT2FN  # noqa: E402

MLP = "model.layers.0.mlp"
ADVICE = r"swap\(model, loss=False\)"


@pytest.fixture
def model():
    return tiny_model("llama", num_hidden_layers=1, vocab_size=104).to(DEVICE)


def has_logits(output):
    return isinstance(output.logits, torch.Tensor)


def test_the_report_names_sites_and_counts_calls(model):
    report = swap(model)
    assert report.swapped == {MLP: "gated_silu", "lm_head": "loss"} and not report.skipped
    assert "No calls yet" in str(report)
    model(batch()["input_ids"])
    assert "loss: 0 fused, so it never ran" in str(report)
    step(model)
    assert report.fused == {"gated_silu": 2, "loss": 1}
    assert report.stepped_aside == {("loss", "the model was given no labels"): 1}
    assert "gated_silu: 2 fused" in str(report) and "never" not in str(report)


def test_what_the_model_holds_stays(model):
    def held():
        modules = [(name, id(x), type(x).__name__) for name, x in model.named_modules()]
        tensors = [(name, id(x)) for name, x in model.state_dict(keep_vars=True).items()]
        return modules, tensors, inspect.signature(model.forward), repr(model)

    before, state, calls = held(), torch.get_rng_state(), []
    for name in MLP, f"{MLP}.down_proj", "":
        model.get_submodule(name).register_forward_hook(lambda *_, name=name: calls.append(name))
    report = swap(model)
    assert held() == before and torch.equal(torch.get_rng_state(), state) and not calls
    step(model)
    assert calls == [f"{MLP}.down_proj", MLP, ""] and sum(report.fused.values()) == 2
    assert has_logits(tiny_model("llama").to(DEVICE)(**batch()))


def test_undo_gives_back_the_classes_and_the_bits(model):
    classes, expected = [type(x) for x in model.modules()], results(model)
    report = swap(model)
    step(model)
    twin = copy.deepcopy(model)
    report.undo()
    report.undo()
    assert [type(x) for x in model.modules()] == classes
    assert torch.equal(results(model)["logits"], expected["logits"])
    assert has_logits(twin(**batch())) and sum(report.fused.values()) == 2
    for each in twin, model:
        again = swap(each)
        step(each)
        assert again.fused == report.fused


def test_a_copy_and_a_replica_are_fused_on_their_own_weights(model):
    other = copy.deepcopy(model)
    with torch.no_grad():
        for x in other.parameters():
            x.mul_(1.5)
    expected, report = step(other), swap(model)
    twin = copy.deepcopy(model)
    twin.load_state_dict(other.state_dict())
    assert_same(step(twin), expected)

    replicas = {x: x._replicate_for_data_parallel() for x in model.modules()}
    for (module, replica), source in zip(replicas.items(), other.modules(), strict=True):
        replica._modules = {name: replicas[x] for name, x in module._modules.items()}
        for name, x in source._parameters.items():
            setattr(replica, name, x if x is None else x.clone())
    torch.testing.assert_close(replicas[model](**batch()).loss, expected["loss"])
    assert report.fused == {"gated_silu": 2, "loss": 2}


def test_a_pickle_is_the_unchanged_model(model):
    classes, expected = [type(x) for x in model.modules()], step(model)
    swap(model)
    data = pickle.dumps(model)
    loaded = pickle.loads(data)
    assert b"kgen" not in data and [type(x) for x in loaded.modules()] == classes
    assert_same(step(loaded), expected)


def test_where_picks_and_a_second_call_takes_the_rest(model):
    expected = step(model)
    first = swap(model, where=lambda name, module: isinstance(module, torch.nn.Linear))
    second, third = swap(model), swap(model)
    assert [list(x.swapped) for x in (first, second, third)] == [["lm_head"], [MLP], []]
    assert_same(step(model), expected)
    first.undo()
    assert has_logits(model(**batch()))
    assert (first.fused, second.fused) == ({"loss": 1}, {"gated_silu": 2})


@pytest.mark.parametrize(("min_rows", "fused"), [(None, 0), (25, 0), (24, 2)])
def test_few_rows_go_to_the_models_code_in_silence(model, min_rows, fused):
    report = swap(model, min_rows=min_rows)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "swap")
        assert has_logits(model(**batch())) == (not fused)
    assert sum(report.fused.values()) == fused


@pytest.mark.parametrize("activation, rows", [("gelu_new", 3072), ("gelu_pytorch_tanh", 18432)])
def test_a_wider_model_or_a_spelled_out_activation_is_fused_from_fewer_rows(activation, rows):
    def limit(width):
        layers = torch.nn.Linear(width, 8, device="meta"), ACT2FN[activation]
        report = swap(model := torch.nn.Sequential(*layers), min_rows=None)
        model(torch.empty(1, width, device="meta"))
        return int(re.search(r"min_rows is (\d+)", str(report))[1])

    assert [limit(width) for width in (512, 2048, 8192)] == [4 * rows, rows, rows / 8]


@pytest.mark.parametrize(
    ("loss", "training", "gradients", "call", "kept"),
    [
        (True, True, True, {}, False),
        (True, True, True, {"skip_logits": False}, True),
        (True, True, False, {}, True),
        (True, False, True, {}, True),
        (True, False, False, {"skip_logits": True}, False),
        (True, True, True, {"labels": None, "skip_logits": True}, True),
        ("always", False, False, {}, False),
        (False, True, True, {}, True),
    ],
)
def test_which_calls_have_logits(model, loss, training, gradients, call, kept):
    expected = model(**batch() | call).loss
    swap(model, loss=loss, where=lambda name, module: name == "lm_head")
    with torch.set_grad_enabled(gradients):
        output = model.train(training)(**batch() | call)
    assert has_logits(output) == kept
    torch.testing.assert_close(output.loss, expected)


def test_using_missing_logits_names_the_cure_and_the_cure_works(model):
    swap(model)
    output = model(**batch())
    uses = [
        lambda x: x.shape,
        lambda x: x[..., :-1, :],
        lambda x: 2 * x,
        lambda x: torch.ones(1) + x,
        lambda x: torch.argmax(x, -1),
        lambda x: torch.cat([x, x]),
        list,
        len,
    ]
    for logits in output.logits, output["logits"], model(**batch(), return_dict=False)[1]:
        for use in uses:
            with pytest.raises(RuntimeError, match=ADVICE):
                use(logits)
    assert "no logits" in repr(output)
    gathered = torch.nn.parallel.gather([{"logits": output.logits}] * 2, "cpu")
    assert "no logits" in repr(gathered)
    model.forward = model.forward  # As accelerate holds on to it.
    for loss, kept in (False, True), (True, False):
        swap(model, loss=loss)
        assert has_logits(model(**batch())) == kept


def test_a_failed_call_or_another_threads_leaves_the_head_alone(model):
    hidden, seen = torch.ones(2, 64, device=DEVICE), []

    def meanwhile(*_):
        thread = threading.Thread(target=lambda: seen.append(model.lm_head(hidden)))
        thread.start()
        thread.join()
        raise KeyboardInterrupt

    swap(model)
    model.model.register_forward_hook(meanwhile)
    with pytest.raises(KeyboardInterrupt):
        model(**batch())
    assert [type(x) for x in (*seen, model.lm_head(hidden))] == [torch.Tensor] * 2


def test_generate_gives_the_same_tokens(model):
    options = {"inputs": batch()["input_ids"], "max_new_tokens": 3, "do_sample": False}
    expected = model.eval().generate(**options)
    report = swap(model)
    assert torch.equal(model.generate(**options), expected) and report.fused["gated_silu"] == 3


@pytest.mark.parametrize(
    "arguments",
    [{"model": "gpt2"}, {"where": "mlp"}, {"min_rows": -1}, {"min_rows": "8"}, {"loss": "never"}],
    ids=str,
)
def test_a_bad_argument_is_named_and_changes_nothing(model, arguments):
    with pytest.raises((TypeError, ValueError), match=f"swap: {next(iter(arguments))} must be"):
        load_swap()(**{"model": model} | arguments)
    assert type(model) is transformers.LlamaForCausalLM


@pytest.mark.slow
@pytest.mark.parametrize("min_rows", [0, 100])
def test_exporting_and_tracing_give_torchs_ops_for_any_size(min_rows):
    model = torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.GELU("tanh")).to(DEVICE)
    x = torch.randn(200, 32, device=DEVICE)
    expected, sizes = model(x), ({0: torch.export.Dim("rows", max=8192)},)
    swap(model, min_rows=min_rows)
    for strict in False, True:
        program = torch.export.export(model, (x[:8],), dynamic_shapes=sizes, strict=strict)
        assert torch.equal(program.module()(x), expected)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert torch.equal(torch.fx.symbolic_trace(model)(x), expected)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=8192)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), expected)


@pytest.mark.slow
def test_a_compiled_call_of_few_rows_keeps_its_logits(model):
    report = swap(model, min_rows=100)
    torch.compiler.reset()
    assert has_logits(torch.compile(model, backend="eager", fullgraph=True)(**batch()))
    assert not report.fused


def test_a_lazy_layer_is_left_alone():
    assert not swap(torch.nn.Sequential(torch.nn.LazyLinear(13), torch.nn.ReLU())).swapped


def test_a_site_that_was_not_adopted_is_skipped(model):
    report = swap(model, ("loss",))
    assert report.skipped == {MLP: "swap.py has no module for gated_silu"}


def test_a_second_swap_sets_a_new_limit_and_a_third_keeps_it(model):
    classes, first = [type(x) for x in model.modules()], swap(model, min_rows=None)
    step(model)
    assert str(first).endswith("swap(model, min_rows=0) to fuse them anyway.")
    second, third = swap(model, min_rows=0), swap(model, min_rows=None)
    step(model)
    assert first.fused == second.fused == {"gated_silu": 1, "loss": 1} and not third.swapped
    first.undo()
    assert [type(x) for x in model.modules()] == classes


def test_an_activation_that_no_module_has_is_named():
    report = swap(tiny_model("llama", hidden_act="quick_gelu"))
    assert (
        report.skipped[MLP] == "its activation is none of silu, gelu, gelu_tanh, relu, relu_squared"
    )


@pytest.mark.parametrize("flat", [torch.flatten, lambda x: x.new_empty(0)], ids=["flat", "empty"])
@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe"])
def test_parameters_that_are_sharded_between_calls_do_not_matter(family, flat):
    model = tiny_model(family, num_hidden_layers=1, n_layer=1).to(DEVICE)
    expected, whole = step(model), [x.data for x in model.parameters()]
    for x in model.parameters():
        x.data = flat(x.data)
    report = swap(model, min_rows=None)
    assert report.swapped == swap(model, min_rows=0).swapped and not report.skipped
    for x, data in zip(model.parameters(), whole, strict=True):
        x.data = data
    assert_same(step(model), expected)
    assert len(report.fused) == 2


def test_a_module_that_cannot_be_examined_is_skipped(model):
    del model.lm_head.out_features
    report = swap(model)
    assert "could not be examined" in report.skipped["lm_head"] and MLP in report.swapped


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("vocabulary", [104, 101], ids=["aligned", "unaligned"])
def test_quantize_dynamic_converts_what_it_would_have(vocabulary):
    model = tiny_model("llama", num_hidden_layers=1, vocab_size=vocabulary).eval()
    expected = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    swap(model)
    found = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    tokens = batch()["input_ids"].cpu()
    assert repr(found) == repr(expected)
    assert torch.equal(found(tokens).logits, expected(tokens).logits)


def test_an_unaligned_layer_is_copied_pickled_replicated_and_undone():
    layer, x = torch.nn.Linear(32, 13).to(DEVICE), torch.randn(4, 32, device=DEVICE)
    report = swap(layer)
    replica, twin = layer._replicate_for_data_parallel(), copy.deepcopy(layer)
    replica.weight, replica.bias = 0 * layer.weight, layer.bias
    torch.nn.init.zeros_(twin.weight)
    for each in replica, twin:
        torch.testing.assert_close(each(x), layer.bias.expand(4, 13))
    data = pickle.dumps(layer)
    assert b"kgen" not in data and report.fused == {"unaligned": 2}
    torch.testing.assert_close(pickle.loads(data)(x), layer(x))
    report.undo()
    assert vars(layer).keys() == vars(torch.nn.Linear(1, 1)).keys()


def test_a_module_that_gets_a_parametrization_can_be_copied():
    model = tiny_model("qwen3_moe", num_hidden_layers=1).to(DEVICE)
    swap(model, ("experts_silu",))
    experts = model.get_submodule(f"{MLP}.experts")
    torch.nn.utils.parametrize.register_parametrization(experts, "down_proj", torch.nn.Tanh())
    twin = copy.deepcopy(experts)
    assert type(twin) is type(experts) and torch.equal(twin.down_proj, experts.down_proj)


@pytest.mark.parametrize("undone", [0, 1], ids=["first", "second"])
def test_two_folders_both_count_and_either_undoes(model, undone):
    classes, expected = [type(x) for x in model.modules()], step(model)
    reports = swap(model), swap(model, ("loss", "gated_silu"))
    assert_same(step(model), expected)
    assert reports[0].fused == reports[1].fused == {"gated_silu": 1, "loss": 1}
    reports[undone].undo()
    assert [type(x) for x in model.modules()] == classes


def test_a_second_swap_names_what_stops_an_earlier_site_and_still_sets_its_limit(model):
    first = swap(model, min_rows=None)
    with model.lm_head.register_forward_hook(lambda *_: None):
        second = swap(model, min_rows=0)
    assert second.skipped == {"lm_head": "no fused loss: its head has a hook"}
    step(model)
    assert first.fused == {"gated_silu": 1, "loss": 1}


def test_the_report_does_not_blame_the_model_for_where(model):
    assert str(swap(model, where=lambda *_: False)).endswith("`where` picked no site.")


@pytest.mark.parametrize("sites", [("loss", "gated_silu"), ("loss", "int8")], ids=str)
def test_a_deleted_model_is_freed_at_once(sites):
    model = tiny_model("llama", num_hidden_layers=1).to(DEVICE)
    gc.disable()
    try:
        report = swap(model, sites)
        model(**batch())
        modules = weakref.WeakSet(model.modules())
        del model
        assert report.fused and not modules
    finally:
        gc.enable()
