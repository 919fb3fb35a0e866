"""Prints what `quantize` costs a small pretrained model in perplexity. It needs no GPU."""

import copy
import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import click
import torch
from suites import Modules
from transformers import AutoModelForCausalLM, AutoTokenizer

from kgen.measure.contenders import load_module

WINDOW = 1024
FORMATS = [("fp8", None), ("int8", None), ("int4", 32), ("int4", 64)]


def quantized(model: Any, layer: Any, group: int | None) -> Any:
    """A copy, in which every linear layer but the head is quantised."""
    model, options = copy.deepcopy(model), {"group_size": group} if group else {}
    for name, module in [*model.model.named_modules()]:
        if isinstance(module, torch.nn.Linear):
            model.model.set_submodule(name, layer.from_linear(module, **options))
    return model


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    losses = [model(each, labels=each).loss.item() for each in windows.split(1)]
    return math.exp(sum(losses) / len(losses))


@click.command(help=__doc__)
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M")
@click.option("--windows", "count", default=8, help=f"Of {WINDOW} tokens of Python's help topics.")
def main(name: str, count: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = "\n".join(topics[key] for key in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids
    windows = tokens[0, : count * WINDOW].view(count, WINDOW)
    click.echo(f"unchanged: {perplexity(model, windows):.2f}")
    with tempfile.TemporaryDirectory() as folder:
        for kind, group in FORMATS:
            target = Modules(Path(folder)).target(
                f"linear --weights {kind} --dtype fp32 --cpu torch"
            )
            layer = getattr(load_module(target.path), str(target.spec.layer))
            found = perplexity(quantized(model, layer, group), windows)
            click.echo(f"{kind}, a scale for each {group or 'row'}: {found:.2f}")


if __name__ == "__main__":
    main()
