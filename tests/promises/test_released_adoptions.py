"""A folder that a release adopted is updated whole, and still swaps its model."""

import pytest
import torch
from as_a_user import DEVICE, adopt, kgen, load, outcomes_of_shims
from headers import assert_header_is_kept, header_of
from release_records import for_each_adopted

transformers = pytest.importorskip("transformers")


@for_each_adopted()
def test_check_finds_it_unedited_and_update_keeps_its_headers_and_its_cases(adopted, tmp_path):
    adopted.unpack(tmp_path)
    headers = {path: header_of(path) for path in tmp_path.glob("*.py")}
    cases = (tmp_path / "cases.csv").read_bytes()
    assert "kgen update --force" not in kgen("check", tmp_path).output

    update = kgen("update", tmp_path)
    assert update.exit_code == 0, update.output
    assert kgen("check", *headers).exit_code == 0
    for path, header in headers.items():
        assert_header_is_kept(header, header_of(path))
    assert (tmp_path / "cases.csv").read_bytes() == cases


@for_each_adopted(having="tuned")
def test_its_model_is_adopted_again_without_force_and_keeps_its_tuning(adopted, tmp_path):
    folder = tmp_path / "kernels"
    folder.mkdir()
    adopted.unpack(folder)
    headers = {name: header_of(folder / f"{name}.py") for name in adopted.recipe["tuned"]}
    assert kgen("update", folder).exit_code == 0
    again = adopt(adopted, folder)
    assert again.exit_code == 0, again.output
    for name, header in headers.items():
        assert_header_is_kept(header, header_of(folder / f"{name}.py"))


@for_each_adopted()
def test_its_swap_fuses_the_same_sites(adopted, updated):
    config = transformers.AutoConfig.for_model(**adopted.recipe["config"])
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE, torch.bfloat16)
    report = load(updated(adopted)).swap(model, min_rows=0)
    assert adopted.recipe["swaps"].items() <= report.swapped.items()

    tokens = torch.arange(8, device=DEVICE)[None]
    assert model.train()(input_ids=tokens, labels=tokens).loss.isfinite()
    assert set(adopted.recipe["fuses"]) <= set(report.fused)


@for_each_adopted(having="shim")
def test_a_shim_reads_its_cases(adopted, updated, tmp_path):
    folder = updated(adopted).parent
    use = f"--cases {folder / 'cases.csv'} --gpu h100 --check"
    module = folder / f"{adopted.recipe['shim']}.py"
    assert outcomes_of_shims([(module, use)], tmp_path) == ["exit 1, prints the cache"]


@pytest.mark.parametrize("is_tied", [True, False], ids=["tied", "with a quantised head"])
@for_each_adopted(having="quantises")
def test_the_state_dict_of_its_quantised_model_loads_whole(adopted, updated, tmp_path, is_tied):
    def swapped(path):
        values = adopted.recipe["config"] | {"tie_word_embeddings": is_tied}
        config = transformers.AutoConfig.for_model(**values)
        model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE, torch.bfloat16)
        load(path).swap(model)
        return model

    old, new = swapped(adopted.unpack(tmp_path)), swapped(updated(adopted))
    stored = old.state_dict()
    assert ("lm_head.weight_scale" in stored) != is_tied
    new.load_state_dict(stored)
    torch.testing.assert_close(new.state_dict(), stored, rtol=0, atol=0)
    tokens = torch.arange(8, device=DEVICE)[None]
    torch.testing.assert_close(new(tokens).logits, old(tokens).logits)
