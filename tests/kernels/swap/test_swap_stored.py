"""Models that other libraries have quantised, through `swap`."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")

from checkpoints import (  # noqa: E402
    by_bitsandbytes,
    by_compressed_tensors,
    in_block_fp8,
    load,
    with_wide_activations,
)
from families import llama  # noqa: E402
from support import DEVICE, slow  # noqa: E402
from swapping import assert_same, batch, padded, round_like, step, swap  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:swap")
PADS = "11111", "11000", "10000"
TOKENS = batch(2, 3)  # The interpreter takes long for each.


def sites_for(kind):
    of_blocks = f"block_{kind}", f"block_{kind}_lora", f"mlp_silu_{kind}", f"mlp_silu_{kind}_lora"
    return "loss", "norm", f"stored_{kind}", f"lora_{kind}", *of_blocks


def served(model, kind, dtype="fp32", **options):
    return swap(model, sites_for(kind), dtype, **options)


def logits(model):
    with torch.no_grad():
        return {"logits": model.eval()(input_ids=TOKENS["input_ids"]).logits}


def memory_of(model):
    return {name: x.data_ptr() for name, x in model.named_parameters()}


def adapted(model, **options):
    peft = pytest.importorskip("peft")
    usual = {"target_modules": "all-linear", "lora_alpha": 4, "init_lora_weights": False}
    torch.manual_seed(4)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **usual | options))


def assert_blocks_ran(report):
    assert report.fused["block"] and report.fused["mlp_silu"], report
    assert {kind for kind, _ in report.stepped_aside} <= {"norm"}, report


@pytest.mark.parametrize(
    "options", [{}, *slow({"use_double_quant": False}, {"quant_storage": torch.bfloat16})], ids=str
)
def test_qlora_gives_bitsandbytes_loss_and_gradients_and_leaves_out_the_pads(tmp_path, options):
    model = adapted(by_bitsandbytes(tmp_path, **options)).train()
    wanted, before = step(model, **padded(*PADS)), memory_of(model)
    report = served(model, "nf4")
    assert_same(step(model, **padded(*PADS)), wanted)
    assert_blocks_ran(report)
    assert report.rows_left_out >= 0.4
    assert memory_of(model) == before


@pytest.mark.slow
def test_qlora_as_peft_prepares_it_and_an_adapter_that_loads_with_no_swap(tmp_path):
    peft = pytest.importorskip("peft")

    def base():
        return by_bitsandbytes(tmp_path / "base", dtype=torch.bfloat16)

    def losses(model):
        optimiser = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.3)
        for _ in range(3):
            yield step(model, autocast=True, use_cache=False, **TOKENS)["loss"]
            optimiser.step()

    theirs, ours = (adapted(peft.prepare_model_for_kbit_training(base())).train() for _ in "ab")
    report = served(ours, "nf4", "bf16")
    wanted, found = torch.stack([*losses(theirs)]), torch.stack([*losses(ours)])
    assert wanted[2] < 0.95 * wanted[0]
    torch.testing.assert_close(found, wanted, rtol=2**-7, atol=0)
    assert_blocks_ran(report)
    ours.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")
    for name, x in peft.get_peft_model_state_dict(ours).items():
        assert torch.equal(peft.get_peft_model_state_dict(loaded)[name], x)


@pytest.mark.slow
@pytest.mark.parametrize("width, is_fused", [(256, True), (128, False)])
def test_layers_that_share_a_weight_with_nested_scales(tmp_path, width, is_fused):
    """256 scales share a factor, so a weight can be cut only at some rows."""
    sizes = {"hidden_size": width, "head_dim": width // 4, "num_key_value_heads": 1}
    model = adapted(by_bitsandbytes(tmp_path, "phi3", sizes=sizes)).train()
    wanted, report = step(model, **TOKENS), served(model, "nf4")
    assert_same(step(model, **TOKENS), wanted)
    assert bool(report.fused["block"]) == is_fused
    assert report.fused["mlp_silu"]


def test_a_layer_is_served_where_its_block_steps_aside(tmp_path):
    model = adapted(by_bitsandbytes(tmp_path), target_modules=["q_proj"]).train()
    model.base_model.model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda *_: None)
    wanted, report = step(model, **TOKENS), served(model, "nf4")
    assert_same(step(model, **TOKENS), wanted)
    assert not report.fused["block"]
    assert report.fused["stored_nf4"] == 3 and report.fused["lora_nf4"] == 1


def test_bitsandbytes_model_saves_as_before(tmp_path):
    model = by_bitsandbytes(tmp_path / "wide")
    wanted, state = logits(model), copy.deepcopy(model.state_dict())
    assert_blocks_ran_on(model, "nf4", wanted)
    model.save_pretrained(tmp_path / "saved")
    found = load(tmp_path / "saved").state_dict()
    assert found.keys() == state.keys()
    assert all(torch.equal(found[name], state[name]) for name in state)


def assert_blocks_ran_on(model, kind, wanted):
    report = served(model, kind, loss=False)
    assert_same(logits(model), wanted)
    assert_blocks_ran(report)
    return report


def test_bitsandbytes_fp4_is_skipped_by_its_name(tmp_path):
    model = by_bitsandbytes(tmp_path, quant_type="fp4")
    wanted, report = logits(model), served(model, "nf4")
    assert_same(logits(model), wanted, tolerance=1e-5)
    reason = report.skipped["model.layers.0.mlp.up_proj"]
    assert reason == "its scheme, bitsandbytes' fp4 in blocks of 64, is not served"


@pytest.mark.parametrize(
    "scheme, kind, changes",
    [
        ("W4A16", "int4", {}),
        ("W8A16", "int8", {}),
        *slow(
            ("W4A16", "int4", {"group_size": 32}),
            ("W8A8", "int8", {}),
            ("FP8", "fp8", {}),
            ("FP8_DYNAMIC", "fp8", {}),
            ("FP8_BLOCK", "fp8", {}),
        ),
    ],
    ids=str,
)
def test_compressed_tensors_stay_compressed_and_save_as_they_were(tmp_path, scheme, kind, changes):
    by_compressed_tensors(tmp_path, scheme, **changes)
    model, wanted = load(tmp_path), logits(with_wide_activations(tmp_path))
    before, state = memory_of(model), copy.deepcopy(model.state_dict())
    report = assert_blocks_ran_on(model, kind, wanted)
    assert memory_of(model) == before
    assert ("Activations stay wide" in str(report)) == (not scheme.endswith("A16"))
    model.save_pretrained(tmp_path / "again")
    found = load(tmp_path / "again").state_dict()
    assert found.keys() == state.keys()
    assert all(torch.equal(found[name].float(), state[name].float()) for name in state)


@pytest.mark.parametrize(
    "scheme, changes, name",
    [
        ("W4A16_ASYM", {}, "asymmetric int4 by group of 128"),
        *slow(("W4A16", {"group_size": 16}, "int4 by group of 16")),
    ],
    ids=str,
)
def test_another_scheme_is_skipped_by_its_name(tmp_path, scheme, changes, name):
    by_compressed_tensors(tmp_path, scheme, **changes)
    report = served(model := load(tmp_path), "int4")
    assert f"its scheme, {name}, is not served" in report.skipped["model.layers.0.mlp.up_proj"]
    assert_same(logits(model), logits(load(tmp_path)), tolerance=1e-5)


def test_if_one_compressed_layer_is_not_picked_all_are_widened(tmp_path):
    by_compressed_tensors(tmp_path, "W4A16")
    report = served(model := load(tmp_path), "int4", where=lambda name, _: "k_proj" not in name)
    assert "will widen it" in report.skipped["model.layers.0.mlp.up_proj"]
    assert_same(logits(model), logits(load(tmp_path)), tolerance=1e-5)


def test_after_an_undo_compressed_tensors_runs_the_model_as_before(tmp_path):
    by_compressed_tensors(tmp_path, "W8A8")
    report = served(model := load(tmp_path), "int8")
    logits(model)
    report.undo()
    assert torch.equal(logits(model)["logits"], logits(load(tmp_path))["logits"])


def test_an_undo_of_some_layers_widens_them_all(tmp_path):
    by_compressed_tensors(tmp_path, "W4A16")
    served(model := load(tmp_path), "int4")
    served(model, "int4", min_rows=5, where=lambda name, _: "mlp" in name).undo()
    assert_same(logits(model), logits(load(tmp_path)))


@pytest.mark.parametrize("part", ["", "model"], ids=["whole", "backbone"])
def test_a_cast_of_compressed_fp8_keeps_its_scales(tmp_path, part):
    by_compressed_tensors(tmp_path, "FP8_DYNAMIC")
    logits(wide := with_wide_activations(tmp_path))  # Which widens it.
    served(model := load(tmp_path), "fp8")
    model.to(DEVICE, torch.float32)
    with torch.no_grad():
        found, wanted = (x.get_submodule(part)(TOKENS["input_ids"]) for x in (model, wide))
    assert_same({"result": found[0]}, {"result": wanted[0]})


@pytest.mark.slow
@pytest.mark.parametrize("use_dora", [False, True])
def test_a_compressed_model_with_adapters_generates_and_merges_as_before(tmp_path, use_dora):
    peft = pytest.importorskip("peft")
    by_compressed_tensors(tmp_path, "W8A8")
    logits(wide := with_wide_activations(tmp_path))
    adapted(wide, use_dora=use_dora).save_pretrained(tmp_path / "adapter")
    ours, theirs = (
        peft.PeftModel.from_pretrained(with_wide_activations(tmp_path), tmp_path / "adapter")
        for _ in range(2)
    )
    served(ours, "int8")
    assert_same(
        *(logits(each.get_base_model()) for each in (ours, theirs))
    )  # As generate calls it.
    assert_same(*(logits(each.merge_and_unload(safe_merge=True)) for each in (ours, theirs)))


def test_a_compressed_layer_runs_in_torch_in_a_dtype_that_was_not_adopted(tmp_path):
    by_compressed_tensors(tmp_path, "W4A16")
    report = served(model := load(tmp_path), "int4", "bf16")
    assert_same(logits(model), logits(load(tmp_path)))
    assert report.stepped_aside["stored_int4", "it runs in torch.float32, which was not adopted"]


@pytest.mark.slow
def test_a_layer_that_the_checkpoint_left_wide(tmp_path):
    by_compressed_tensors(tmp_path, "W4A16", ignore=["re:.*(k_proj|o_proj|down_proj)"])
    assert_blocks_ran_on(load(tmp_path), "int4", logits(load(tmp_path)))


@pytest.mark.parametrize("family", ["llama", *slow("phi3")])
def test_transformers_block_fp8(tmp_path, family):
    model, wide = in_block_fp8(tmp_path, family=family)
    before = memory_of(model)
    assert "Activations stay wide" in str(assert_blocks_ran_on(model, "fp8", logits(wide)))
    assert memory_of(model) == before


@pytest.mark.slow
def test_adapters_train_on_block_fp8(tmp_path):
    model, wide = (adapted(each).train() for each in in_block_fp8(tmp_path))
    wide.load_state_dict({k: x for k, x in model.state_dict().items() if "lora" in k}, strict=False)
    report = served(model, "fp8")
    assert_same(step(model, **TOKENS), step(wide, **TOKENS))
    assert_blocks_ran(report)


def test_fp8_in_other_blocks_is_skipped_by_its_name(tmp_path):
    model, _ = in_block_fp8(tmp_path, block=(64, 64))
    reason = served(model, "fp8").skipped["model.layers.0.mlp.up_proj"]
    assert reason == "its scheme, FP8 in blocks of (64, 64), is not served"


def test_layers_that_swap_quantises_get_the_block():
    model, wide = llama(), llama()
    report = swap(model, ("int8", "block_int8", "mlp_silu_int8"), loss=False)
    assert_same(logits(model), logits(round_like(wide, model)))
    assert_blocks_ran(report)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["bitsandbytes", "compressed-tensors", "transformers"])
def test_it_compiles_with_no_graph_break(tmp_path, library):
    if library == "bitsandbytes":
        report = served(model := by_bitsandbytes(tmp_path), "nf4", loss=False)
    elif library == "transformers":
        report = served(model := in_block_fp8(tmp_path)[0], "fp8", loss=False)
    else:
        by_compressed_tensors(tmp_path, "W4A16")
        report = served(model := load(tmp_path), "int4", loss=False)
    wanted = logits(model)
    report._swap.counts.clear()
    torch.compiler.reset()
    assert_same(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), wanted)
    assert_blocks_ran(report)
