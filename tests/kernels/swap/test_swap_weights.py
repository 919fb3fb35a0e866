"""`adopt --weights`: a swapped model equals the unchanged one on the rounded weights."""

import copy
import io
import pickle

import pytest
import torch

transformers = pytest.importorskip("transformers")

from families import llama, tiny_config, tiny_model  # noqa: E402
from support import DEVICE, ON_GPU, slow  # noqa: E402
from swapping import assert_same, batch, round_like, step, swap  # noqa: E402


def logits(model, **inputs):
    with torch.no_grad():
        return {"logits": model.eval()(batch()["input_ids"], **inputs).logits}


@pytest.mark.parametrize("kind", ["int4", *slow("int8", "fp8")])
def test_layers_are_quantised_and_their_state_dict_loads(kind):
    model, wide, other = (llama(tie_word_embeddings=True, intermediate_size=256) for _ in range(3))
    report = swap(model, ("loss", kind))
    assert list(report.swapped.values()) == [kind] * 7 + ["loss"]
    assert not report.skipped and "cannot be undone" in str(report)
    expected = logits(round_like(wide, model))
    assert_same(logits(model), expected)
    assert report.fused[kind] == 7
    with pytest.raises(RuntimeError, match="cannot be undone"):
        report.undo()
    assert not swap(model, ("loss", kind)).swapped

    torch.nn.init.zeros_(other.model.layers[0].mlp.up_proj.weight)
    swap(other, ("loss", kind))
    other.load_state_dict(model.state_dict())
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for each in other, copy.deepcopy(model), torch.load(file, weights_only=False):
        assert_same(logits(each), expected)


def test_each_k_gets_its_largest_group():
    sizes = {256: 2, 192: 3, 96: 3, 40: 1}  # K, and its scales in a row.
    model = torch.nn.ModuleList(torch.nn.Linear(k, 16) for k in (*sizes, 20))
    report = swap(model, ("int4",))
    assert [layer.weight_scale.shape[1] for layer in model[:4]] == list(sizes.values())
    assert report.skipped == {"4": "not quantised: its K is no multiple of 8"}


@pytest.mark.filterwarnings("ignore:swap")
def test_another_dtype_goes_through_torch():
    model, wide = llama(), llama()
    report = swap(model, ("int4",))
    round_like(wide, model)
    assert_same(logits(model.double()), logits(wide.double()))
    assert not report.fused and "which was not adopted" in str(report)


@pytest.mark.parametrize(
    ("family", "wide", "reason"),
    slow(
        ("mamba", "backbone.layers.0.mixer.dt_proj", "its parent reads its weight"),
        ("t5", "encoder.block.0.layer.1.DenseReluDense.wo", "its parent reads its weight"),
        ("gpt2", "lm_head", "its weight is tied"),
        ("qwen2_moe", "model.layers.0.mlp.shared_expert_gate", "routes"),
    ),
)
def test_some_layers_stay_wide(family, wide, reason):
    if family == "t5":
        model = transformers.T5ForConditionalGeneration(tiny_config("t5")).to(DEVICE)
    else:
        model = tiny_model(family).to(DEVICE)
    unchanged, inputs = copy.deepcopy(model), {}
    report = swap(model, ("int4",))
    if family == "t5":
        inputs["decoder_input_ids"] = batch()["input_ids"]
    assert reason in report.skipped[wide]
    assert_same(logits(model, **inputs), logits(round_like(unchanged, model), **inputs))
    assert report.fused["int4"] or family == "mamba"


@pytest.mark.slow
def test_adapters_train_on_quantised_layers():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(llama(tie_word_embeddings=True), config).train()
    wide = copy.deepcopy(model)
    report = swap(model, ("loss", "int4", "lora_int4"))
    assert_same(step(model), step(round_like(wide, model)))
    assert report.fused == {"lora_int4": 7, "loss": 1}


@pytest.mark.parametrize("is_trainable", [True, False])
def test_what_peft_trains_and_saves_stays_wide(is_trainable):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"])
    model = transformers.LlamaForSequenceClassification(llama().config)
    model = peft.get_peft_model(model, config)
    if not is_trainable:
        model.requires_grad_(False)
    saved = peft.get_peft_model_state_dict(model)
    assert len(swap(model, ("int4",)).swapped) == 7
    assert_same(peft.get_peft_model_state_dict(model), saved, tolerance=0)


def test_a_layer_that_alone_trains_stays_wide():
    model = llama().requires_grad_(False)
    model.lm_head.requires_grad_()
    assert "it trains" in swap(model, ("int4",)).skipped["lm_head"]


def test_a_head_stays_wide_unless_it_is_asked_for():
    report = swap(llama(), ("loss", "int4"))
    assert report.swapped["lm_head"] == "loss" and not report.skipped
    report = swap(llama(), ("loss", "int4"), quantize_head=True)
    assert report.swapped["lm_head"] == "int4" and "lm_head" not in report.skipped


@pytest.mark.parametrize(("size", "scales"), [(None, [2, 3]), (32, [8, 6]), ("row", [1, 1])])
def test_the_groups_size_is_an_option(size, scales):
    model = torch.nn.ModuleList(torch.nn.Linear(k, 16) for k in (256, 192))
    with pytest.raises(ValueError, match="group_size must be one of"):
        swap(model, ("int4",), group_size=48)
    swap(model, ("int4",), group_size=size)
    assert [layer.weight_scale.shape[1] for layer in model] == scales


def test_a_model_in_another_dtype_is_not_quantised():
    model = llama().half()
    before = copy.deepcopy(model.state_dict())
    assert "adopt it with that --dtype" in str(swap(model, ("int4",)))
    assert_same(model.state_dict(), before, tolerance=0)


def test_a_failure_leaves_every_layer_wide():
    def where(name, module):
        if name.endswith("down_proj"):
            raise KeyError(name)
        return True

    model = llama()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(KeyError):
        swap(model, ("loss", "int4"), where=where)
    assert_same(model.state_dict(), before, tolerance=0)
    assert type(model) is transformers.LlamaForCausalLM


class Reader(torch.nn.Module):
    def __init__(self, read):
        super().__init__()
        self.stack = torch.nn.ModuleList([torch.nn.Linear(32, 32, bias=False)])
        self.read = read

    def forward(self, x):
        return self.stack[0](self.read(self, x))


READS = {
    "dtype": lambda m, x: x.to(m.stack[0].weight.dtype),
    "layer's parameter": lambda m, x: x.to(next(m.stack[0].parameters())),
    "parent's parameter": lambda m, x: x.to(next(m.parameters())),
    "shape": lambda m, x: x / m.stack[0].weight.shape[1],
    "values": lambda m, x: x @ m.stack[0].weight.T[:, :32],
}


@pytest.mark.parametrize("kind", ["int8", *slow("int4", "fp8")])
@pytest.mark.parametrize("name", READS)
def test_a_quantised_layer_looks_wide_to_its_parent(name, kind):
    model, x = Reader(READS[name]).to(DEVICE), torch.randn(4, 32, device=DEVICE)
    wide = copy.deepcopy(model)
    assert swap(model, (kind,)).swapped == {"stack.0": kind}
    expected = {"y": round_like(wide, model)(x)}
    torch.save(model.stack, file := io.BytesIO())
    assert_same({"y": model(x)}, expected)
    model.stack = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same({"y": model(x)}, expected)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: layer.weight[:, 0].zero_(),
        lambda layer: torch.add(torch.ones(16, 32), 1, out=layer.weight),
        lambda layer: setattr(layer.weight, "data", torch.ones(16, 32)),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(torch.ones(16, 32))),
    ],
)
def test_a_write_to_a_quantised_weight_is_refused(write):
    model = torch.nn.Sequential(torch.nn.Linear(32, 16))
    swap(model, ("int8",))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="cannot be changed"):
        write(model[0])
    assert_same(model.state_dict(), before, tolerance=0)


@pytest.mark.parametrize("kind", ["int8", *slow("int4", "fp8")])
@pytest.mark.parametrize("safe_merge", [True, False])
def test_merging_an_adapter_names_the_cure_and_loses_nothing(kind, safe_merge):
    peft = pytest.importorskip("peft")
    model = llama()
    swap(model, (kind,))
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    expected = logits(model)
    with pytest.raises(RuntimeError, match="To merge an adapter"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert_same(logits(model), expected, tolerance=0)


@pytest.mark.parametrize("kind", ["int8", *slow("int4", "fp8")])
@pytest.mark.parametrize("loader", ["torch", "accelerate"])
def test_a_tied_model_is_rebuilt_without_memory_and_loaded(tmp_path, kind, loader):
    accelerate = pytest.importorskip("accelerate")
    model = llama(tie_word_embeddings=True)
    swap(model, (kind,))
    with accelerate.init_empty_weights():
        empty = transformers.AutoModelForCausalLM.from_config(model.config)
    swap(empty, (kind,), quantize_head=True)
    if loader == "torch":
        empty.load_state_dict(model.state_dict(), assign=True)
    else:
        torch.save(model.state_dict(), path := tmp_path / "state.bin")
        accelerate.load_checkpoint_and_dispatch(empty, str(path), device_map={"": DEVICE})
    assert_same(logits(empty.to(DEVICE)), logits(model), tolerance=0)


@pytest.mark.parametrize("kind", ["int8", *slow("int4", "fp8")])
def test_a_state_dict_with_a_quantised_head_loads_whole(kind):
    model, other = llama(), llama()
    swap(model, (kind,), quantize_head=True)
    swap(other, ("loss", kind))
    other.load_state_dict(model.state_dict())
    assert other.state_dict().keys() == model.state_dict().keys()
    assert_same(logits(other), logits(model), tolerance=0)


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("llama", "int8", {}),
        *slow(
            ("llama", "int4", {}),  # Its layers have groups of two sizes.
            ("llama", "fp8", {"quantize_head": True}),
            ("gpt2", "int4", {}),
            ("qwen2_moe", "int8", {}),
        ),
    ],
    ids=str,
)
def test_a_saved_model_loads_without_kgen(tmp_path, family, kind, options):
    pytest.importorskip("compressed_tensors")
    model = tiny_model(family).to(DEVICE)
    swap(model, (kind,), **options)
    expected, config = logits(model), model.config.to_dict()
    copy.deepcopy(model).save_pretrained(tmp_path)
    loaded, problems = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(problems.values()) and model.config.to_dict() == config
    assert_same(logits(loaded.to(DEVICE)), expected)


@pytest.mark.slow
def test_a_compressed_model_is_left_alone_with_reasons(tmp_path):
    pytest.importorskip("compressed_tensors")
    swap(model := llama(), ("int4",))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    for sites in ("loss", "gated_silu", "unaligned"), ("int4",):
        assert "no plain weight" in str(swap(loaded, sites))
    assert_same(logits(loaded), logits(model))


def reloaded(folder, auto="AutoModelForCausalLM"):
    pytest.importorskip("compressed_tensors")
    loaded, problems = getattr(transformers, auto).from_pretrained(folder, output_loading_info=True)
    assert not problems["missing_keys"]
    return loaded.to(DEVICE)


@pytest.mark.parametrize("kind", ["int8", *slow("int4")])
def test_a_model_whose_part_was_swapped_is_saved_wide(tmp_path, kind):
    model = llama()
    swap(model.model, (kind,))
    with pytest.warns(UserWarning, match="give swap the whole model"):
        model.save_pretrained(tmp_path)
    assert_same(logits(reloaded(tmp_path)), logits(model))


@pytest.mark.slow
def test_a_saved_model_loads_with_its_head_or_without(tmp_path):
    model, tokens = llama(tie_word_embeddings=True), batch()["input_ids"]
    swap(model, ("int4",))
    model.save_pretrained(tmp_path / "whole")
    model.model.save_pretrained(tmp_path / "base")
    base = reloaded(tmp_path / "whole", "AutoModel")
    assert_same({"hidden": base(tokens)[0]}, {"hidden": model.model(tokens)[0]})
    assert_same(logits(reloaded(tmp_path / "base")), logits(model))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:swap")
@pytest.mark.parametrize("second", ["int8", "fp8"])
def test_layers_of_two_folders_are_saved(tmp_path, second):
    model = llama()
    swap(model, ("int4",), where=lambda name, _: "mlp" in name)
    swap(model, (second,))
    model.save_pretrained(tmp_path)
    assert_same(logits(reloaded(tmp_path)), logits(model))


def test_a_class_that_needs_more_than_a_config_is_saved_wide(tmp_path):
    class Own(transformers.LlamaForCausalLM):
        def __init__(self, config, task):
            super().__init__(config)

    model = Own(llama().config, "chat").to(DEVICE)
    swap(model, ("int8",))
    with pytest.warns(UserWarning, match="7 layers are saved wide"):
        model.save_pretrained(tmp_path)
    assert_same(logits(reloaded(tmp_path)), logits(model))


@pytest.mark.slow
def test_a_pickle_and_a_model_with_an_undone_loss_still_save_compressed(tmp_path):
    model = llama()
    first = swap(model, ("loss",))
    swap(model, ("int8",))
    loaded = pickle.loads(pickle.dumps(model))
    first.undo()
    for each in model, loaded:
        each.save_pretrained(tmp_path)
        assert reloaded(tmp_path).config.quantization_config


@pytest.mark.parametrize(("family", "kind"), [("gpt2", "int4"), *slow(("llama", "fp8"))])
def test_a_wide_weight_is_quantised_as_it_loads(family, kind):
    """Trainer resumes so from a checkpoint whose layers were saved wide."""
    model, other, wide = (tiny_model(family).to(DEVICE) for _ in range(3))
    for x in other.parameters():
        x.data.mul_(-2)
    for each in model, other:
        swap(each, (kind,), group_size=32 if kind == "int4" else None)
    expected = copy.deepcopy(model.state_dict())
    other.load_state_dict(wide.state_dict())
    model.load_state_dict(round_like(wide, model).state_dict())
    for each in model, other:
        torch.testing.assert_close(each.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["int8", *slow("int4", "fp8")])
def test_accelerate_moves_and_offloads_a_quantised_model(tmp_path, kind):
    accelerate = pytest.importorskip("accelerate")
    model = llama()
    swap(model, (kind,))
    expected, other = logits(model), copy.deepcopy(model)
    names = "lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"
    places = dict.fromkeys(names, 0 if ON_GPU else "cpu") | {"model.layers": "disk"}
    accelerate.dispatch_model(model.cpu(), places, offload_dir=tmp_path)
    accelerate.cpu_offload(other, DEVICE, offload_buffers=True)
    for each in model, other, other:
        assert_same(logits(each), expected, tolerance=0)


def test_a_move_by_accelerate_keeps_the_stored_weight():
    utils = pytest.importorskip("accelerate.utils")
    model = torch.nn.Sequential(torch.nn.Linear(32, 16))
    swap(model, ("int8",))
    stored = model.state_dict()["0.weight"].clone()
    utils.set_module_tensor_to_device(model, "0.weight", DEVICE if ON_GPU else "cpu:0")
    assert torch.equal(model.state_dict()["0.weight"].cpu(), stored)


def test_a_quantised_weight_is_read_as_an_array():
    model = torch.nn.Sequential(torch.nn.Linear(32, 16))
    swap(model, ("int8",))
    weight = model[0].weight.detach()
    assert weight.numpy().tolist() == weight.tolist() == weight.clone().tolist()


def test_a_quantised_layer_that_is_picked_to_train_names_the_cure():
    peft = pytest.importorskip("peft")
    model = llama()
    swap(model, ("int8",))
    assert step(model.requires_grad_())["model.norm.weight"].any()
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["down_proj"])
    with pytest.raises(RuntimeError, match="choose what trains before the swap"):
        step(peft.get_peft_model(model, config))
