"""Saving a quantised model as a compressed-tensors checkpoint"""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kgen.runtime.swap.layers import _is_model
from kgen.runtime.swap.quantised_layer import _QuantisedLayer

# How compressed-tensors describes each kind: its format, type and number of bits.
_COMPRESSED = {
    "fp8": ("float-quantized", "float", 8),
    "int8": ("pack-quantized", "int", 8),
    "int4": ("pack-quantized", "int", 4),
}


def _scheme(layer: Any) -> tuple | None:
    """Its kind and its group's size, or None if the format cannot hold it."""
    _, scale = layer.stored()
    has_rows = scale.dim() == 2 and len(scale) == layer.out_features
    if not (has_rows and issubclass(type(layer), nn.Linear)):  # It has no Conv1D.
        return None
    groups = scale.shape[1]
    return layer.kind, None if groups == 1 else layer.in_features // groups


def _quantization_config(targets: dict[tuple, list[str]], ignored: list[str]) -> dict:
    groups: dict[str, dict] = {}
    for (kind, group_size), names in targets.items():
        format, number_type, bits = _COMPRESSED[kind]
        weights = {"type": number_type, "num_bits": bits, "symmetric": True}
        weights["strategy"] = "group" if group_size else "channel"
        weights["group_size"] = group_size
        group = {"targets": names, "format": format, "weights": weights}
        groups[f"group_{len(groups)}"] = group
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format,
        "config_groups": groups,
        "ignore": ignored,
    }


def _packed_int8(weight: Tensor) -> Tensor:
    """Four values in each word, each plus 128, as W8A16 has them."""
    padded = F.pad(weight ^ -128, (0, -weight.shape[1] % 4))
    return padded.contiguous().view(torch.int32)


def _compress(model: nn.Module, state: dict) -> dict | None:
    """Rewrites the quantised layers in `state`, and returns the config for them."""
    targets: dict[tuple, list[str]] = {}
    ignored = []
    for name, layer in model.named_modules():
        if not isinstance(layer, _QuantisedLayer):
            if isinstance(layer, nn.Linear):
                ignored.append(name)
        elif (scheme := _scheme(layer)) is None:
            for key in layer._buffers:
                state.pop(f"{name}.{key}", None)
            state[f"{name}.weight"] = layer.widened().cpu()
            ignored.append(name)
        else:
            targets.setdefault(scheme, []).append(name)
            if layer.kind == "int8" and f"{name}.weight" in state:
                weight = state.pop(f"{name}.weight").cpu()
                state[f"{name}.weight_packed"] = _packed_int8(weight)
                state[f"{name}.weight_shape"] = torch.tensor(weight.shape)
    return _quantization_config(targets, ignored) if targets else None


def _save_compressed(model: Any, *args: Any, **kwargs: Any) -> Any:
    """A quantised model's save_pretrained."""
    save = type(model).save_pretrained
    if getattr(model, "_hf_peft_config_loaded", False):  # Only adapters are saved.
        return save(model, *args, **kwargs)
    call = inspect.signature(save).bind(model, *args, **kwargs)
    state = dict(call.arguments.get("state_dict") or model.state_dict())
    call.arguments["state_dict"] = state
    if (config := _compress(model, state)) is None:
        return save(*call.args, **call.kwargs)
    # The config says so only meanwhile, since a wide model may share it.
    model.config.quantization_config = config
    try:
        return save(*call.args, **call.kwargs)
    finally:
        del model.config.quantization_config


def _save_as_compressed(model: nn.Module) -> None:
    """On the instance, where a copy and a pickle keep it."""
    for module in filter(_is_model, model.modules()):
        vars(module)["save_pretrained"] = functools.partial(_save_compressed, module)
