"""How a model's config says that it is quantised."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from kgen.errors import Refusal
from kgen.runtime.swap.formats import _Scheme
from kgen.spec.weights import WEIGHTS, Weights

_ANY_SIZE = 1024  # Every group and block that is served divides it.


class Stored(NamedTuple):
    served: list[Weights]
    skipped: list[str]  # The names of other schemes.


def stored_weights(config: Any, asked: Weights | None) -> Stored:
    """`asked` is --weights, which names a format that the model gets only as it loads."""
    described = _described(config)
    if described is None:
        return Stored([asked] if asked and not asked.has_layer else [], [])
    found = [*dict.fromkeys(_schemes(described))]
    served = [WEIGHTS[name] for name in found if name in WEIGHTS]
    skipped = [name for name in found if name not in WEIGHTS]
    if asked and (asked.has_layer or asked not in served):
        schemes = ", ".join(found)
        raise Refusal(f"The model is quantised already, in {schemes}. Leave out --weights.")
    # compressed-tensors widens every layer, unless `swap` serves them all.
    return Stored([] if skipped else served, skipped)


def _described(config: Any) -> dict[str, Any] | None:
    """A multimodal model may keep it with its text model's config."""
    for each in config, getattr(config, "text_config", None):
        if described := getattr(each, "quantization_config", None):
            return described if isinstance(described, dict) else described.to_dict()
    return None


def _schemes(described: dict[str, Any]) -> Iterator[str]:
    """Each as --weights names it, or in words if it is not served."""
    method = described.get("quant_method", "bitsandbytes")  # Its oldest configs name none.
    method = getattr(method, "value", method)
    if method == "bitsandbytes":
        is_4bit = described.get("load_in_4bit")
        kind = described.get("bnb_4bit_quant_type", "fp4") if is_4bit else "int8"
        yield kind if kind == "nf4" else f"bitsandbytes' {kind}"
    elif method == "fp8":
        block = tuple(described.get("weight_block_size") or (128, 128))
        yield "fp8" if block == (128, 128) else f"FP8 in blocks of {block}"
    elif method == "compressed-tensors":
        yield from _compressed_schemes(described)
    else:
        yield str(method)


def _compressed_schemes(described: dict[str, Any]) -> Iterator[str]:
    if described.get("kv_cache_scheme"):
        yield "a quantised key-value cache"
    for name, group in (described.get("config_groups") or {}).items():
        try:
            scheme = _Scheme.of(group["weights"])
        except (KeyError, TypeError):  # Such as a preset's name with a list of layers.
            yield f"compressed-tensors' {name}"
        else:
            yield scheme.kind if scheme.scale_shapes(_ANY_SIZE, _ANY_SIZE) else str(scheme)
