"""Tiny checkpoints that the real libraries write, and the wide models that they stand for."""

import copy
import json
from unittest import mock

import pytest
import torch
import transformers
from families import tiny_model
from support import DEVICE, ON_GPU

SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 1, "vocab_size": 104}


def load(folder, dtype=torch.float32, **options):
    models = transformers.AutoModelForCausalLM
    return models.from_pretrained(folder, dtype=dtype, device_map=DEVICE, **options)


def by_bitsandbytes(folder, family="llama", dtype=torch.float32, sizes=None, **options):
    """Quantised as it loads."""
    pytest.importorskip("bitsandbytes")
    tiny_model(family, **SIZES | (sizes or {})).save_pretrained(folder)
    usual = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": dtype}
    named = {f"bnb_4bit_{name}": x for name, x in (usual | options).items()}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **named)
    model = load(folder, dtype, quantization_config=config)
    for layer in model.modules():  # On such a CPU, evaluation repacks a weight for good.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model


def by_compressed_tensors(folder, scheme, family="llama", ignore=(), **changes):
    """Saves one with a preset scheme, whose weights' arguments get `changes`."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model = tiny_model(family, **SIZES)
    scheme = quantization.preset_name_to_scheme(scheme, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    groups = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head", *ignore]}
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(**groups))
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            rows, groups = (*layer.weight_scale.shape, 1)[:2]
            blocks = layer.weight.detach().unflatten(0, (rows, -1)).unflatten(2, (groups, -1))
            ends = blocks.amin((1, 3)), blocks.amax((1, 3))
            for key, x in zip(
                ("scale", "zero_point"), calculate_qparams(*ends, scheme.weights), strict=True
            ):
                if (held := getattr(layer, f"weight_{key}", None)) is not None:
                    held.data.copy_(x.view_as(held))
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.05)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def with_wide_activations(folder, dtype=torch.float32):
    """The checkpoint as compressed-tensors widens it."""
    model = load(folder, dtype)
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            layer.quantization_enabled = False
    return model


def in_block_fp8(folder, block=(128, 128), family="llama"):
    """Saves one as DeepSeek and Qwen do. Gives it loaded by transformers, and its wide form."""
    wide = tiny_model(family, **SIZES | {"num_key_value_heads": 4})
    state = copy.deepcopy(wide.state_dict())
    for name, layer in wide.model.layers.named_modules(prefix="model.layers"):
        if isinstance(layer, torch.nn.Linear):
            blocks = layer.weight.data.unflatten(0, (-1, block[0])).unflatten(2, (-1, block[1]))
            scale = blocks.abs().amax((1, 3), keepdim=True) / 448
            stored = (blocks / scale).to(torch.float8_e4m3fn)
            blocks.copy_(stored.float() * scale)
            state[f"{name}.weight"] = stored.view(layer.weight.shape)
            state[f"{name}.weight_scale_inv"] = scale[:, 0, :, 0].contiguous()
    wide.save_pretrained(folder, state_dict=state)
    config = json.loads((folder / "config.json").read_text())
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": method}))
    if ON_GPU:
        return load(folder), wide.to(DEVICE)
    # With no GPU, transformers would widen it as it loads.
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    with mock.patch.object(quantizer, "validate_environment"):
        return load(folder), wide
