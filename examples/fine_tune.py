"""Fine-tunes a small pretrained model through `swap` beside the unchanged one."""

import copy
import runpy
import shutil
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import click
import torch
from demo import ROOT, use_interpreter
from torch import Tensor

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    use_interpreter()  # Before the import below, which imports Triton.
    # NumPy warns where a GPU gives inf in silence, as a sigmoid expects.
    warnings.filterwarnings("ignore", "overflow encountered in exp")

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer  # noqa: E402

FOLDER = ROOT / "build/example"
DEVICE = "cuda" if ON_GPU else "cpu"
INTERPRETED_BLOCKS = 1
WARM_UP_STEPS = 3
LOSS_TOLERANCE = 0.01


def adopt(name: str) -> Callable[..., Any]:
    shutil.rmtree(FOLDER, ignore_errors=True)  # It may be of another version.
    command = ["kgen", "adopt", name, "-o", str(FOLDER)]
    print(f"$ {' '.join(command)}", flush=True)
    if subprocess.run([sys.executable, "-m", *command]).returncode:
        sys.exit("With no network, give --model a config file, and add --from-config.")
    return runpy.run_path(str(FOLDER / "swap.py"))["swap"]


def load(name: str, from_config: bool) -> tuple[Any, Tensor]:
    """The model, and the text of Python's built-in help as its tokens."""
    text = "".join(topics.values())
    if from_config:
        print(f"\n{name} with random weights, and bytes for tokens.")
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
        return model.float(), torch.tensor(list(text.encode()))
    print(f"\n{name} with its pretrained weights.")
    tokens = AutoTokenizer.from_pretrained(name).encode(text, verbose=False)
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), torch.tensor(tokens)


def keep_tokens_in_use(model: Any, batches: Tensor) -> Tensor:
    """Shrinks the vocabulary for the interpreter, and returns the batches renumbered."""
    used, batches = batches.unique(return_inverse=True)
    print(f"Keeping the {len(used)} of {model.config.vocab_size} tokens that are in use.")
    for layer in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
        layer.data[: len(used)] = layer.data[used]
    model.resize_token_embeddings(len(used))
    return batches


def is_interpreted(name: str, module: torch.nn.Module) -> bool:
    """The interpreter is slow, so it gets the loss and only the first block."""
    return all(int(part) < INTERPRETED_BLOCKS for part in name.split(".") if part.isdigit())


def take_step(model: Any, optimizer: torch.optim.Optimizer, batch: Tensor) -> tuple[float, float]:
    """The loss, and the step's time in ms."""
    torch.manual_seed(0)  # Both models get the same dropout.
    start = time.perf_counter()
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    value = loss.item()  # Waits for the GPU to finish the whole step.
    return value, 1000 * (time.perf_counter() - start)


def fine_tune(
    unchanged: Any, swapped: Any, batches: Tensor, learning_rate: float
) -> list[tuple[float, float]]:
    """Returns both models' times for each step. They take turns, so both see the same clocks."""
    torch_optimizer = torch.optim.AdamW(unchanged.parameters(), learning_rate, fused=True)
    kgen_optimizer = torch.optim.AdamW(swapped.parameters(), learning_rate, fused=True)
    times = []
    print("\nstep  torch loss  kgen loss")
    for step, batch in enumerate(batches, 1):
        torch_loss, torch_ms = take_step(unchanged, torch_optimizer, batch)
        kgen_loss, kgen_ms = take_step(swapped, kgen_optimizer, batch)
        times.append((torch_ms, kgen_ms))
        print(f"{step:4}{torch_loss:12.4f}{kgen_loss:11.4f}", flush=True)
        if not abs(kgen_loss / torch_loss - 1) <= LOSS_TOLERANCE:
            sys.exit(f"The losses disagree by more than {LOSS_TOLERANCE:.0%} at step {step}.")
    return times


def describe_times(times: list[tuple[float, float]]) -> str:
    timed = times[WARM_UP_STEPS:]
    if not timed:
        return f"No step times: the first {WARM_UP_STEPS} steps are warm-up. Raise --steps."
    torch_ms, kgen_ms = map(statistics.median, zip(*timed, strict=True))
    return (
        f"Median of {len(timed)} steps: torch {torch_ms:.1f} ms, kgen {kgen_ms:.1f} ms, "
        f"a speed-up of {torch_ms / kgen_ms:.2f}."
    )


COUNT = click.IntRange(1)
RATE = click.FloatRange(0, min_open=True)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M", help="A name or a folder.")
@click.option("--from-config", is_flag=True, help="Use random weights. --model may be a config.")
@click.option("--batch", type=COUNT, default=32 if ON_GPU else 1, help="Sequences in a step.")
@click.option(
    "--length", type=click.IntRange(2), default=1024 if ON_GPU else 64, help="A sequence's tokens."
)
@click.option("--steps", type=COUNT, default=20 if ON_GPU else 3, help="Steps of fine-tuning.")
@click.option("--learning-rate", type=RATE, default=1e-4, help="AdamW's learning rate.")
def main(
    name: str, from_config: bool, batch: int, length: int, steps: int, learning_rate: float
) -> None:
    swap = adopt(name)
    torch.manual_seed(0)
    unchanged, tokens = load(name, from_config)
    windows = tokens.unfold(0, length, 1)
    batches = windows[torch.randint(len(windows), (steps, batch))].contiguous()
    if ON_GPU:
        print(f"Running {batch}x{length} tokens a step on {torch.cuda.get_device_name()}.")
    else:
        print(f"Running {batch}x{length} tokens a step in Triton's interpreter: there is no GPU.")
        batches = keep_tokens_in_use(unchanged, batches)

    swapped = copy.deepcopy(unchanged.to(DEVICE).train())
    report = swap(swapped, min_rows=0, where=None if ON_GPU else is_interpreted)
    times = fine_tune(unchanged, swapped, batches.to(DEVICE), learning_rate)
    print(f"\n{report}\n")
    if not report.fused:
        sys.exit("No call was fused, so the comparison shows nothing.")
    print(f"The losses agree within {LOSS_TOLERANCE:.0%} at every step.")
    if ON_GPU:
        print(describe_times(times))


if __name__ == "__main__":
    main()
