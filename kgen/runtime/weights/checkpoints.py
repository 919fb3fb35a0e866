"""Loading a quantised layer from a checkpoint"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.weights.kind import _scale_block, _Weights

# Activations and caches stay wide, so what would quantise them is left out.
_UNUSED_KEYS = (
    "input_scale", "input_zero_point", "input_scale_ub", "activation_scale",
    "act_scale", "output_scale", "output_zero_point", "k_scale", "v_scale", "kv_scale",
)  # fmt: skip
_MAY_BE_ROTATED = "Other layers may share that rotation, so no more are loaded"


def _as_dict(config: Any) -> dict:
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, dict):
        wanted = "what config.json holds, as a dict or as transformers' config"
        raise TypeError(f"config must be {wanted}, got {type(config)}")
    return config


def _stated(config: Any, key: str) -> Iterator:
    """Each value that a config gives this key, at any depth."""
    if isinstance(config, dict):
        if config.get(key):
            yield config[key]
        config = list(config.values())
    for part in config if isinstance(config, list) else ():
        yield from _stated(part, key)


def _refuse_rotations(layer: str, config: dict) -> None:
    """A rotation that has been multiplied into the weights alone needs nothing more."""
    for place in _stated(list(_stated(config, "transform_config")), "location"):
        if place in ("input", "output"):
            raise RuntimeError(
                f"{layer}: the checkpoint's transform_config rotates each {place} at "
                "run time, which this layer cannot. Load it with transformers or vLLM"
            )


def _expect_keys(found: dict[str, Tensor], *own: str) -> None:
    known = *own, "weight_scale", "bias"
    if unknown := [key for key in found if key not in known]:
        reason = f"it has {', '.join(unknown)}, which this layer cannot apply"
        if any(key.endswith(("_input.weight", "_output.weight")) for key in unknown):
            raise RuntimeError(f"{reason}. {_MAY_BE_ROTATED}")
        raise RuntimeError(f"{reason}. It takes only {', '.join(known)}")


def _expect_stored(found: dict, key: str, dtype: torch.dtype, shape: tuple) -> None:
    if (x := found.get(key)) is not None and (x.dtype, x.shape) != (dtype, shape):
        got = f"{x.dtype} of {tuple(x.shape)}"
        raise RuntimeError(f"{key} must be {dtype} of {shape}, got {got}")


def _expect_shape_stated(stated: Tensor | None, n: int, k: int) -> None:
    if stated is not None and not stated.is_meta and stated.tolist() != [n, k]:
        raise RuntimeError(f"weight_shape must be {[n, k]}, got {stated.tolist()}")


def _read_scale(weights: _Weights, layer: Any, found: dict[str, Tensor]) -> None:
    if (scale := found.get("weight_scale")) is None:
        return
    if not scale.is_floating_point():
        raise RuntimeError(f"weight_scale must be of floats, got {scale.dtype}")
    found["weight_scale"] = scale = torch.atleast_1d(scale)
    sizes = layer.out_features, layer.in_features
    _scale_block(weights, f"{type(layer).__name__}: ", scale.shape, *sizes)


def _own_state(
    layer: Any,
    read: Callable,
    dtypes: tuple,
    state: dict,
    prefix: str,
    errors: list[str],
) -> dict | None:
    """The layer's part of `state`, by its own names. It makes room for the scale.

    A refusal goes into `errors`, which load_state_dict raises, strict or not.
    """
    if any(_MAY_BE_ROTATED in error for error in errors):
        return None
    found = {
        key[len(prefix) :]: x for key, x in state.items() if key.startswith(prefix)
    }
    found = {key: x for key, x in found.items() if key not in _UNUSED_KEYS}
    try:
        read(layer, found)
    except RuntimeError as error:
        errors.append(f"{prefix[:-1] or type(layer).__name__}: {error}")
        return None
    if "weight_scale" in found:
        old, new = layer.weight_scale, found["weight_scale"]
        found["weight_scale"] = new = new if new.dtype in dtypes else new.float()
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            with torch.inference_mode(False):  # Backward could not save it.
                layer.weight_scale = old.new_empty(new.shape, dtype=new.dtype)
    return {prefix + key: x for key, x in found.items()}
