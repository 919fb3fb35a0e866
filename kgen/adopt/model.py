"""Builds a transformers model from its config alone, with no memory behind its weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from kgen.errors import Refusal


def build(name: str) -> torch.nn.Module:
    """`name` is a folder, a config file or a name on the hub."""
    config = _config(name)
    try:
        with torch.device("meta"):
            return _model(config)
    except Refusal:
        raise
    except Exception as error:  # A model's constructor may raise anything at a bad config.
        problem = _unknown_value(config, error) or _summary(error)
        raise Refusal(f"Cannot build a model from {name}: {problem}") from None


def _config(name: str) -> Any:
    path = Path(name)
    if path.is_dir() and not (path / "config.json").is_file():
        is_adapter = (path / "adapter_config.json").exists()
        hint = " For a peft adapter, give its base model." if is_adapter else ""
        raise Refusal(f"{name} holds no config.json.{hint}")
    if not path.exists() and (name.startswith((".", "/")) or path.suffix == ".json"):
        raise Refusal(f"There is no file or folder {name}.")
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub, JSON and each config's validation have their own.
        if "trust_remote_code" in str(error):
            raise Refusal(f"{name} needs code of its own, and kgen runs none.") from None
        where = "" if path.exists() else ", which is no file or folder here,"
        raise Refusal(f"Cannot read a config from {name}{where}: {_summary(error)}") from None


def _model(config: Any) -> torch.nn.Module:
    if config.architectures:
        cls: Any = getattr(transformers, str(config.architectures[0]), None)
        if not hasattr(cls, "_from_config"):
            version = transformers.__version__
            raise Refusal(f"transformers {version} has no model {config.architectures[0]!r}.")
        return cls._from_config(config)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    return auto.from_config(config, trust_remote_code=False)


def _unknown_value(config: Any, error: Exception) -> str | None:
    """transformers looks a field's value up in a table, and its KeyError names no field."""
    if not isinstance(error, KeyError) or not error.args:
        return None
    names = [name for name, value in _fields(config.to_dict()) if value == error.args[0]]
    if not names:
        return None
    return (
        f"its {' and '.join(names)} is {error.args[0]!r}, which transformers "
        f"{transformers.__version__} does not know. Correct it, or upgrade transformers."
    )


def _fields(values: dict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _fields(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def usual_dtype(model: Any, is_quantised: bool) -> str:
    """That of the products, in a model that `from_pretrained` loads with its defaults."""
    if model.config.dtype == torch.float16:
        return "fp16"
    # A model in float32 trains under autocast, but a quantised one runs as it is.
    return "fp32" if is_quantised and model.config.dtype == torch.float32 else "bf16"


def _summary(error: Exception) -> str:
    """With its cause, which is where transformers leaves what is wrong with a file."""
    cause = error.__context__ if isinstance(error.__context__, ValueError) else None
    text = " ".join(f"{error} {cause or ''}".split()) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:400]}..."
