"""`kgen adopt` on the config of a model that is quantised."""

import json
from pathlib import Path

import pytest

pytest.importorskip("transformers")

from kgen.adopt.model import build  # noqa: E402
from kgen.adopt.quantised import stored_weights  # noqa: E402

LLAMA = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 256, "vocab_size": 64}
LLAMA |= {"num_hidden_layers": 1, "num_attention_heads": 2}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def compressed(*groups, **others):
    usual = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
    described = {f"group_{i}": {"weights": usual | each} for i, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": described, **others}


def write(folder, described):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(LLAMA | ({"quantization_config": described} if described else {})))
    return str(path)


FP8_ROWS = {"type": "float", "num_bits": 8, "strategy": "channel", "group_size": None}


@pytest.mark.parametrize(
    "described, served, skipped",
    [
        (NF4, ["nf4"], []),
        (NF4 | {"bnb_4bit_quant_type": "fp4"}, [], ["bitsandbytes' fp4"]),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, [], ["bitsandbytes' int8"]),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, ["fp8"], []),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, [], ["FP8 in blocks of (1, 32)"]),
        (compressed({}), ["int4"], []),
        (compressed({"num_bits": 8}, FP8_ROWS), ["int8", "fp8"], []),
        (compressed({}, {"symmetric": False}), [], ["asymmetric int4 by group of 128"]),
        (compressed({"num_bits": 3}), [], ["int3 by group of 128"]),
        (compressed({}, kv_cache_scheme=FP8_ROWS), [], ["a quantised key-value cache"]),
        ({"quant_method": "awq", "bits": 4}, [], ["awq"]),
    ],
)
def test_each_scheme_is_served_or_named(tmp_path, described, served, skipped):
    found = stored_weights(build(write(tmp_path, described)).config, None)
    assert ([each.name for each in found.served], found.skipped) == (served, skipped)


@pytest.mark.parametrize("described, flags", [(NF4, ""), (None, "--weights nf4")])
def test_it_writes_the_block_for_stored_weights_and_quantises_nothing(kgen, described, flags):
    output = kgen(f"adopt {write('.', described)} {flags} --no-shim -o app")
    assert "block_nf4: model.layers.0" in output and "will quantise" not in output
    swap = Path("app/swap.py").read_text()
    for kind in "stored_nf4", "lora_nf4", "block_nf4_lora", "projection_nf4", "mlp_silu_nf4_lora":
        assert f'"{kind}"' in swap
    kgen("check app")


def test_a_scheme_that_is_not_served_is_named(kgen):
    output = kgen(f"adopt {write('.', {'quant_method': 'gptq'})} --no-shim --no-lora -o app")
    assert "The model is quantised in gptq, which swap does not serve." in output


def test_a_quantised_model_is_not_quantised_again(kgen):
    output = kgen(f"adopt {write('.', NF4)} --weights int4 -o app", exit_code=1)
    assert "quantised already, in nf4. Leave out --weights" in output
    assert not Path("app").exists()
