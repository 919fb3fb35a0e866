"""Fine-tunes GPT-2 with generated layers beside the unchanged model, and compares the two."""

import copy
import statistics
import sys
import time
import warnings
from pydoc_data.topics import topics

import click
import torch
from demo import ROOT, use_interpreter
from torch import Tensor

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    use_interpreter()  # Before the imports below, which import Triton.
    # NumPy warns where a GPU gives inf in silence, as the sigmoid in GELU expects.
    warnings.filterwarnings("ignore", "overflow encountered in exp")
sys.path.insert(0, str(ROOT))

from gpt2_layers import count_swapped, swap_layers  # noqa: E402
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel  # noqa: E402

PRETRAINED = "openai-community/gpt2"
DEVICE = "cuda" if ON_GPU else "cpu"
INTERPRETED_BLOCKS = 2
WARM_UP_STEPS = 3
LOSS_TOLERANCE = 0.01


def load(from_config: bool) -> tuple[GPT2LMHeadModel, Tensor]:
    """The model, and the text of Python's built-in help as its tokens."""
    text = "".join(topics.values())
    if from_config:
        print("GPT-2 with random weights, and bytes for tokens.")
        with torch.device(DEVICE):
            return GPT2LMHeadModel(GPT2Config()), torch.tensor(list(text.encode()), device="cpu")
    print(f"GPT-2 with the pretrained weights of {PRETRAINED}.")
    try:
        model = GPT2LMHeadModel.from_pretrained(PRETRAINED)
        tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
    except OSError as error:
        sys.exit(f"{error}\nCannot load {PRETRAINED}. --from-config needs no download.")
    return model, torch.tensor(tokenizer.encode(text, verbose=False))


def cut_down(model: GPT2LMHeadModel, batches: Tensor) -> Tensor:
    """Keeps the first blocks and the tokens in use, and returns the batches renumbered."""
    used, batches = batches.unique(return_inverse=True)
    print(
        f"Cut down to {INTERPRETED_BLOCKS} of {model.config.n_layer} blocks and to the {len(used)} "
        f"of {model.config.vocab_size} tokens in use. --whole keeps all."
    )
    del model.transformer.h[INTERPRETED_BLOCKS:]
    model.config.n_layer = INTERPRETED_BLOCKS
    embedding = model.transformer.wte.weight.detach()
    embedding[: len(used)] = embedding[used]
    model.resize_token_embeddings(len(used))
    return batches


@torch.no_grad()
def check_logits(unchanged: GPT2LMHeadModel, swapped: GPT2LMHeadModel, batch: Tensor) -> None:
    """Both models round to bf16, at different places, so fp32 is the judge."""
    exact = unchanged(batch, use_cache=False).logits
    errors = []
    for model in (unchanged, swapped):
        with torch.autocast(DEVICE, torch.bfloat16):
            logits = model(batch, use_cache=False).logits
        errors.append((logits - exact).abs_().mean().item())
    print(f"Mean error of the logits against fp32: torch {errors[0]:.4g}, kgen {errors[1]:.4g}")
    if not errors[1] <= 2 * errors[0]:
        sys.exit("The logits disagree: kgen's error is more than twice torch's.")


def take_step(
    model: GPT2LMHeadModel, optimizer: torch.optim.Optimizer, batch: Tensor
) -> tuple[float, float]:
    """The loss, and the step's time in ms."""
    start = time.perf_counter()
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = model(batch, labels=batch, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    value = loss.item()  # Waits for the GPU to finish the whole step.
    return value, 1000 * (time.perf_counter() - start)


def fine_tune(
    unchanged: GPT2LMHeadModel, swapped: GPT2LMHeadModel, batches: Tensor, learning_rate: float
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
    print(f"The losses agree within {LOSS_TOLERANCE:.0%} at every step.")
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
@click.option("--from-config", is_flag=True, help="Use random weights, and download nothing.")
@click.option("--whole", is_flag=True, help="Keep the whole model even without a GPU. Slow.")
@click.option("--batch", type=COUNT, default=16 if ON_GPU else 1, help="Sequences in a step.")
@click.option(
    "--length",
    type=click.IntRange(2, GPT2Config().n_positions),
    default=1024 if ON_GPU else 128,
    help="Tokens in a sequence.",
)
@click.option("--steps", type=COUNT, default=20 if ON_GPU else 4, help="Steps of fine-tuning.")
@click.option("--learning-rate", type=RATE, default=1e-4, help="AdamW's learning rate.")
def main(
    from_config: bool, whole: bool, batch: int, length: int, steps: int, learning_rate: float
) -> None:
    torch.manual_seed(0)
    original, tokens = load(from_config)
    windows = tokens.unfold(0, length, 1)
    batches = windows[torch.randint(len(windows), (steps, batch))].contiguous()
    if ON_GPU:
        print(f"Running {batch}x{length} tokens a step on {torch.cuda.get_device_name()}.")
    else:
        print(f"Running {batch}x{length} tokens a step in Triton's interpreter: there is no GPU.")
    if not (ON_GPU or whole):
        batches = cut_down(original, batches)
    batches = batches.to(DEVICE)
    original.to(DEVICE).eval()  # Dropout would give each model other noise.

    unchanged, swapped = copy.deepcopy(original), copy.deepcopy(original)
    swap_layers(swapped)
    print(f"\nSwapped all {count_swapped(swapped)} layers.", flush=True)
    check_logits(unchanged, swapped, batches[0])

    times = fine_tune(unchanged, swapped, batches, learning_rate)
    if ON_GPU:
        print(describe_times(times))

    original.load_state_dict(swapped.state_dict())
    print("\nLoaded the tuned state dict into an unchanged GPT-2.", flush=True)
    check_logits(original, swapped, batches[0])
    print("kgen agrees with torch.")


if __name__ == "__main__":
    main()
