"""Saving a quantised model as a compressed-tensors checkpoint

A layer that the format or transformers' loader cannot take is saved wide, with the
values that it stands for. So the checkpoint always gives this model's results.
"""

import copy
import functools
import inspect
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kgen.runtime.swap.install import _install, _owner_of, _unswapped_class
from kgen.runtime.swap.layers import _is_model, _loaded
from kgen.runtime.swap.quantised_layer import _is_quantised
from kgen.runtime.swap.subclass import _subclass

# How compressed-tensors describes each kind: its format, type and number of bits.
_COMPRESSED = {
    "fp8": ("float-quantized", "float", 8),
    "int8": ("pack-quantized", "int", 8),
    "int4": ("pack-quantized", "int", 4),
}


def _fits_format(layer: Any) -> bool:
    """It has no Conv1D. Scales of another shape can only come from a state dict."""
    _, scale = layer.stored()
    has_rows = scale.dim() == 2 and len(scale) == layer.out_features
    return has_rows and isinstance(layer, nn.Linear)


def _converters(model: Any) -> list[Any]:
    """transformers' rules for the tensors that it joins or reshapes as it loads."""
    mapping = _loaded("transformers.conversion_mapping", "get_model_conversion_mapping")
    converter = _loaded("transformers.core_model_loading", "WeightConverter")
    return [step for step in mapping(model) if isinstance(step, converter)]


def _can_load_compressed(model: Any) -> bool:
    patches = _loaded(
        "transformers.quantizers.base", "MODULES_TO_PATCH_FOR_QUANTIZATION"
    )
    for module in model.modules():  # It expects Llama 4's experts in another layout.
        rule = (patches or {}).get(type(module).__name__, {})
        if "compressed-tensors" in rule.get("quantization_methods", ()):
            return False
    # It takes each weight that it converts for a compressed one.
    keys = [
        f"{name}.weight" for name, x in model.named_modules() if hasattr(x, "weight")
    ]
    patterns = [each for step in _converters(model) for each in step.source_patterns]
    return not any(re.search(each, key) for each in patterns for key in keys)


def _loadable(model: Any, names: list[str]) -> list[str]:
    """The layers that transformers can load in compressed form."""
    if not _can_load_compressed(model):
        return []
    try:
        with torch.device("meta"):
            skeleton = type(model)(copy.deepcopy(model.config))
    except Exception:  # noqa: BLE001  A user's class may need more than a config.
        return []
    # It initialises even what it has loaded, and some families then ask for a weight.
    layers = {x: name for name, x in skeleton.named_modules() if name in names}
    weights = {layer: layer._parameters.pop("weight") for layer in layers}
    while True:
        try:
            skeleton.initialize_weights()
            return list(layers.values())
        except AttributeError as error:
            layer: Any = error.obj
            if layers.pop(layer, None) is None:
                return []
            layer.weight = weights[layer]


def _targets(model: Any, names: list[str]) -> list[str]:
    """A pattern finds these layers in the base model too, whose names are shorter."""
    if model.config.sub_configs:  # vLLM renames such a model's layers, but no pattern.
        return names
    prefix = f"{model.base_model_prefix}."
    inner = "|".join(re.escape(name.removeprefix(prefix)) for name in names)
    return [f"re:({re.escape(prefix)})?({inner})$"]


def _quantization_config(model: nn.Module, compressed: dict[str, Any]) -> dict:
    groups: dict[str, dict] = {}
    for name, layer in compressed.items():
        format, number_type, bits = _COMPRESSED[layer.kind]
        scales = layer.stored()[1].shape[1]
        size = None if scales == 1 else layer.in_features // scales
        weights = {
            "type": number_type,
            "num_bits": bits,
            "symmetric": True,
            "strategy": "group" if size else "channel",
            "group_size": size,
        }
        group = {"format": format, "weights": weights, "targets": []}
        key = f"{layer.kind}_{size or 'row'}"
        groups.setdefault(key, group)["targets"].append(name)
    for each in groups.values():
        each["targets"] = _targets(model, each["targets"])
    formats = {each["format"] for each in groups.values()}
    linear = [name for name, x in model.named_modules() if isinstance(x, nn.Linear)]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": [name for name in linear if name not in compressed],
    }


def _packed_int8(weight: Tensor) -> Tensor:
    """Four values in each word, each plus 128, as W8A16 has them."""
    padded = F.pad(weight ^ -128, (0, -weight.shape[1] % 4))
    return padded.contiguous().view(torch.int32)


def _compress(model: nn.Module, state: dict) -> dict[str, Any]:
    """Rewrites the quantised layers in `state`, and returns those that stay so."""
    layers = {n: x for n, x in model.named_modules() if _is_quantised(x)}
    fitting = [name for name, layer in layers.items() if _fits_format(layer)]
    compressed = {name: layers[name] for name in _loadable(model, fitting)}
    for name, layer in layers.items():
        if name not in compressed:
            layer.put_wide(state, f"{name}.")
        elif layer.kind == "int8":
            weight = state.pop(f"{name}.weight").cpu()
            state[f"{name}.weight_packed"] = _packed_int8(weight)
            state[f"{name}.weight_shape"] = torch.tensor(weight.shape)
    if wide := len(layers) - len(compressed):
        why = "since transformers could not load them compressed"
        warnings.warn(f"swap: {wide} layers are saved wide, {why}", stacklevel=4)
    return compressed


def _save_compressed(save: Callable, model: Any, args: tuple, kwargs: dict) -> Any:
    """`save` is the save_pretrained that the model's class had."""
    if getattr(model, "_hf_peft_config_loaded", False):  # Only adapters are saved.
        return save(model, *args, **kwargs)
    call = inspect.signature(save).bind(model, *args, **kwargs)
    state = dict(call.arguments.get("state_dict") or model.state_dict())
    call.arguments["state_dict"] = state
    if not (compressed := _compress(model, state)):
        return save(*call.args, **call.kwargs)
    # No tensor is cut up as in the family's first checkpoints, since the loader would
    # take the pieces for compressed ones.
    call.arguments.setdefault("save_original_format", not _converters(model))
    # The config says so only meanwhile, since a wide model may share it.
    model.config.quantization_config = _quantization_config(model, compressed)
    try:
        return save(*call.args, **call.kwargs)
    finally:
        del model.config.quantization_config


@functools.cache
def _saving_class(base: Any) -> type:
    @functools.wraps(base.save_pretrained)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _save_compressed(base.save_pretrained, self, args, kwargs)

    return _subclass(
        base,
        save_pretrained=save_pretrained,
        _saves_compressed=True,
        _unpickled_by=(_empty_model, base),
    )


def _empty_model(base: Any) -> Any:
    return object.__new__(_saving_class(base))


def _save_as_compressed(model: nn.Module) -> None:
    """This class goes under a site's, so that it stays when the site is undone."""
    for module in filter(_is_model, model.modules()):
        if not hasattr(module, "_saves_compressed"):
            owner = _owner_of(module)
            module.__class__ = _saving_class(_unswapped_class(module))
            if owner:
                _install(module, owner)
