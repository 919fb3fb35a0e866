"""`kgen adopt --math`."""

import json

import pytest

pytest.importorskip("transformers")

LLAMA = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 256, "vocab_size": 64}
LLAMA |= {"num_hidden_layers": 1, "num_attention_heads": 2}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
ADOPT = "adopt config.json -o ops --no-lora --no-shim"


@pytest.fixture(autouse=True)
def config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))


@pytest.mark.slow
def test_it_writes_modules_beside_the_wide_ones_and_keeps_them_current(kgen, tmp_path):
    assert "will multiply in int8" in kgen(f"{ADOPT} --math INT8")
    names = {path.name for path in (tmp_path / "ops").glob("[mq]*.py")}
    assert names == {f"{op}{math}_bf16.py" for op in ("mlp", "qkv") for math in ("", "_math_int8")}
    assert "--math int8" in (tmp_path / "ops/swap.py").read_text().partition("\n")[0]
    (tmp_path / "ops/mlp_math_int8_bf16.py").unlink()
    kgen("check ops", exit_code=1)
    kgen("update ops")
    kgen("check ops")


@pytest.mark.slow
@pytest.mark.parametrize("first, second", [("", "--math fp8"), ("--math int8", "")])
def test_another_models_folder_keeps_its_arithmetic(kgen, snapshot, first, second):
    kgen(f"{ADOPT} {first}")
    before = snapshot()
    assert "this would multiply in" in kgen(f"{ADOPT} {second}", exit_code=1)
    assert snapshot() == before


def test_a_model_that_it_would_not_change_is_refused(kgen, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": NF4}))
    assert "this model has none" in kgen(f"{ADOPT} --math int8", exit_code=1)
    assert not (tmp_path / "ops").exists()


@pytest.mark.parametrize(
    "flags, message",
    [("--math int4", "--math is one of int8, fp8"), ("--math fp8 --weights int4", "Leave one out")],
)
def test_bad_flags(kgen, flags, message):
    assert message in kgen(f"{ADOPT} {flags}", exit_code=2)
