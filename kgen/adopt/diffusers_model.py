"""Builds a diffusers model from its config alone, with no memory behind its weights."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from kgen.errors import Refusal
from kgen.measure import machine

CONFIG, PIPELINE = "config.json", "model_index.json"
DENOISERS = "transformer", "unet"  # The part of a pipeline that does most of its work.


def config_of(name: str) -> dict[str, Any] | None:
    """None for anything else than a file or a folder that diffusers has saved."""
    path = Path(name)
    if path.name == PIPELINE or (path / PIPELINE).is_file():
        folder = path.parent if path.name == PIPELINE else path
        parts = [folder / part for part in DENOISERS if (folder / part / CONFIG).is_file()]
        if not parts:
            raise Refusal(f"{name} is a pipeline with no transformer. Give one of its models.")
        path = parts[0]
    with suppress(OSError, ValueError):  # transformers' reader then says what is wrong.
        config = json.loads((path / CONFIG if path.is_dir() else path).read_text("utf-8-sig"))
        if isinstance(config, dict) and "_class_name" in config:
            return config
    return None


def build(config: dict[str, Any], name: str) -> torch.nn.Module:
    machine.require_packages("adopting a diffusers model", ["diffusers"], extra="diffusers")
    import diffusers

    cls: Any = getattr(diffusers, str(config["_class_name"]), None)
    if not (isinstance(cls, type) and issubclass(cls, torch.nn.Module)):
        raise Refusal(f"diffusers {diffusers.__version__} has no model {config['_class_name']!r}.")
    try:
        with torch.device("meta"):
            return cls.from_config(config)  # type: ignore[attr-defined]
    except Exception as error:  # A model's constructor may raise anything at a bad config.
        raise Refusal(f"Cannot build a model from {name}: {error}") from None
