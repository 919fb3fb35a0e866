"""Times `generate` on a quantised checkpoint: as transformers loads it, and swapped."""

import gc
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import torch
import transformers
from model_cases import FOLDER
from whole_models import DEVICE, adopt

SCHEMES = {"W4A16": "int4", "FP8": "fp8"}
SIDES, CACHES = ("unchanged", "kgen"), ("dynamic", "static")
PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 32, 64, 3


def save_checkpoint(config: Path, scheme: str, folder: Path) -> None:
    """Random weights, in the format of compressed-tensors, with wide activations."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(config), dtype=torch.bfloat16
        )
    adopt(config, "--weights", SCHEMES[scheme])(model)
    model.save_pretrained(folder)


def load(folder: Path, side: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=DEVICE)
    if side == "kgen":
        adopt(folder)(model)
    return model


def generate(model: Any, cache: str) -> float:
    """Tokens a second. With a static cache, transformers compiles the model into CUDA graphs."""
    prompt = torch.arange(PROMPT_TOKENS, device=DEVICE)[None]
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}
    start = time.perf_counter()
    model.generate(prompt, do_sample=False, cache_implementation=cache, **options).tolist()
    return NEW_TOKENS / (time.perf_counter() - start)


def warm_up(model: Any) -> None:
    for cache in CACHES * 2:
        generate(model, cache)


def measure(model: Any) -> str:
    torch.cuda.reset_peak_memory_stats()
    speeds = [statistics.median(generate(model, x) for _ in range(ROUNDS)) for x in CACHES]
    cells = [f"{cache} {speed:4.0f} tokens/s" for cache, speed in zip(CACHES, speeds, strict=True)]
    return f"{'   '.join(cells)}   {torch.cuda.max_memory_allocated() / 1e9:.2f} GB"


@click.command(help=__doc__)
@click.option("--model", default="Llama-3.2-1B", help="A config in benchmarks/models.")
def main(model: str) -> None:
    click.echo(f"{model} on {torch.cuda.get_device_name()}")
    for scheme in SCHEMES:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name, scheme)
            save_checkpoint(FOLDER / "models" / f"{model}.json", scheme, folder)
            for side in SIDES:
                torch.compiler.reset()
                gc.collect()
                warm_up(loaded := load(folder, side))
                click.echo(f"{scheme:7}{side:10}{measure(loaded)}")
                del loaded


if __name__ == "__main__":
    main()
