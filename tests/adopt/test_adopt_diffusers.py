"""`kgen adopt` for a config that diffusers has saved."""

import json
from pathlib import Path

import pytest

DIT = {"_class_name": "DiTTransformer2DModel", "num_layers": 2, "sample_size": 4}
DIT |= {"num_attention_heads": 2, "attention_head_dim": 8}

pytest.importorskip("diffusers")


def save(path, config):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(config))


@pytest.mark.parametrize("name", ["pipeline", "pipeline/transformer/config.json"])
def test_a_dit_gets_its_layers_with_their_activations(kgen, name):
    save("pipeline/model_index.json", {"_class_name": "DiTPipeline"})
    save("pipeline/transformer/config.json", DIT)
    output = kgen(f"adopt {name} -o app --no-shim --no-lora --tokens 64")
    assert "linear_gelu_tanh: transformer_blocks.*.ff.net.* (2)" in output
    assert "linear_gelu_tanh,64,64,16," in Path("app/cases.csv").read_text()


@pytest.mark.parametrize(
    ("file", "config", "message"),
    [
        ("config.json", {"_class_name": "DDIMScheduler"}, "has no model 'DDIMScheduler'"),
        ("config.json", DIT | {"norm_type": "none"}, "Cannot build a model from model: "),
        ("model_index.json", {"_class_name": "DiTPipeline"}, "Give one of its models"),
    ],
)
def test_a_config_that_cannot_be_built_writes_nothing(kgen, snapshot, file, config, message):
    save(f"model/{file}", config)
    before = snapshot()
    assert message in kgen("adopt model", 1) and snapshot() == before
