"""Fine-tunes one model in bf16, int8 and fp8, and compares their losses on held-out text.

By default, a small Llama first learns the standard library's sources, byte by byte. Each run then
tunes it on torch's sources, with full weights or with LoRA. The exit code is 1 if a run in 8 bits
ends more than 1% above bf16, or if any run does not improve on the base model.
"""

import json
import multiprocessing
import sysconfig
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import cycle
from math import ceil
from pathlib import Path
from random import Random
from time import perf_counter
from typing import Any, NamedTuple

import click
import torch
import transformers
import triton
from matplotlib.figure import Figure
from torch import Tensor, nn
from whole_models import adopt, require_8_bits, with_adapters

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MOST_EXCESS = 0.01  # Of a final loss over that of bf16.
BASE_RATE = 1e-3
RATES = {"full": 2e-4, "lora": 1e-3}
WARM_UP_SHARE = 0.1
HEAD_SIZE = 64
FILES_FOR_EACH_HELD_OUT = 10
CHARACTERS_OF_A_FILE = 40_000  # So that a few huge tables do not stand for the whole text.
SMOOTHING_SHARE = 0.05


@dataclass(frozen=True)
class Settings:
    model: str | None
    width: int
    blocks: int
    base_steps: int
    steps: int
    batch: int
    length: int
    held_out_batches: int


class Run(NamedTuple):
    weights: str  # A key of RATES.
    math: str
    seed: int = 0  # Draws the order of the data, and the adapters' first values.

    @property
    def reference(self) -> "Run":
        return Run(self.weights, "bf16")

    @property
    def label(self) -> str:
        return f"{self.math}, seed {self.seed}"


RUNS = [
    Run(weights, math, seed)
    for weights in RATES
    for math, seed in (("bf16", 0), ("bf16", 1), ("int8", 0), ("fp8", 0))
]


class Outcome(NamedTuple):
    base_loss: float  # On the held-out text, as the final one is.
    final_loss: float
    calls_in_8_bits: int
    training_losses: list[float]


@dataclass(frozen=True)
class Experiment:
    """What the processes share. The folder holds the config, the tokens and the base model."""

    settings: Settings
    folder: Path

    @property
    def config(self) -> Path:
        return self.folder / "config.json"

    @property
    def text(self) -> Path:
        return self.folder / "text.pt"

    @property
    def base(self) -> str:
        return self.settings.model or str(self.folder / "base")


def standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    files = [*root.glob("*.py"), *root.glob("*/*.py")]
    return sorted(file for file in files if file.parent.name not in ("site-packages", "test"))


def split_torchs_sources() -> tuple[list[Path], list[Path]]:
    """The files to train on, and those that are held out."""
    files = sorted(Path(torch.__file__).parent.rglob("*.py"))
    Random(0).shuffle(files)
    count = len(files) // FILES_FOR_EACH_HELD_OUT
    return files[count:], files[:count]


def read_windows(files: Iterable[Path], tokenizer: Any, length: int) -> Tensor:
    """The files' tokens, in rows of this length. With no tokenizer, a token is a byte."""
    texts = [file.read_text("utf-8", "replace")[:CHARACTERS_OF_A_FILE] for file in files]
    if tokenizer is None:
        tokens = torch.frombuffer(bytearray("".join(texts), "utf-8"), dtype=torch.uint8)
    else:
        of_files = tokenizer(texts, verbose=False).input_ids
        tokens = torch.cat([torch.tensor(each, dtype=torch.int32) for each in of_files])
    return tokens.unfold(0, length, length)


def draw_batches(windows: Tensor, count: int, batch: int, seed: int) -> Tensor:
    """No window comes again before all the others have come."""
    generator, rows = torch.Generator().manual_seed(seed), count * batch
    epochs = range(ceil(rows / len(windows)))
    order = torch.cat([torch.randperm(len(windows), generator=generator) for _ in epochs])
    return windows[order[:rows]].view(count, batch, -1).to(DEVICE).long()


def write_config_and_text(experiment: Experiment) -> None:
    settings = experiment.settings
    if settings.model:
        config = transformers.AutoConfig.from_pretrained(settings.model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
    else:
        config, tokenizer = small_llama(settings), None
    config.dtype = torch.bfloat16  # `kgen adopt` takes the products' dtype from here.
    config.save_pretrained(experiment.folder)
    text = [read_windows(files, tokenizer, settings.length) for files in split_torchs_sources()]
    torch.save(text, experiment.text)


def small_llama(settings: Settings) -> Any:
    return transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=settings.width,
        intermediate_size=4 * settings.width,
        num_hidden_layers=settings.blocks,
        num_attention_heads=max(1, settings.width // HEAD_SIZE),
        max_position_embeddings=settings.length,
    )


def random_model(experiment: Experiment) -> nn.Module:
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(experiment.config)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def made_trainable(model: nn.Module, run: Run) -> nn.Module:
    """What trains is kept in float32, since bf16 would round small updates away."""
    torch.manual_seed(run.seed)
    if run.weights == "lora":
        return with_adapters(model.to(DEVICE, torch.bfloat16))
    return model.to(DEVICE, torch.float32)


def swap(experiment: Experiment, model: nn.Module, math: str) -> Any:
    flags = () if math == "bf16" else ("--math", math)
    return adopt(experiment.config, *flags)(model, min_rows=0)


def loss_of(model: nn.Module, tokens: Tensor) -> Tensor:
    with torch.autocast(DEVICE, torch.bfloat16):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def train(model: nn.Module, batches: Tensor, rate: float) -> list[float]:
    """The rate falls to zero, so that the last few batches add little noise to the final loss."""
    parameters = [x for x in model.train().parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(parameters, rate, betas=(0.9, 0.95), fused=True)
    warm_up_steps = int(WARM_UP_SHARE * len(batches))
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, warm_up_steps, len(batches))
    losses = []
    for tokens in batches:
        loss = loss_of(model, tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


@torch.no_grad()
def evaluate(model: nn.Module, batches: Tensor) -> float:
    model.eval()
    return torch.stack([loss_of(model, tokens) for tokens in batches]).mean().item()


def train_base(experiment: Experiment) -> None:
    settings = experiment.settings
    windows = read_windows(standard_library(), None, settings.length)
    batches = draw_batches(windows, settings.base_steps, settings.batch, seed=0)
    model = random_model(experiment)
    report = swap(experiment, model, "bf16")
    losses = train(model, batches, BASE_RATE)
    report.undo()
    model.save_pretrained(experiment.base)
    click.echo(f"The base model's training loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")


def compile_kernels(experiment: Experiment, run: Run) -> None:
    """Takes one of the run's steps on random weights."""
    settings = experiment.settings
    model = made_trainable(random_model(experiment), run)
    swap(experiment, model, run.math)
    tokens = torch.zeros(settings.batch, settings.length, dtype=torch.long, device=DEVICE)
    loss_of(model.train(), tokens).backward()


def fine_tune(experiment: Experiment, run: Run) -> Outcome:
    settings = experiment.settings
    training_windows, held_out_windows = torch.load(experiment.text)
    batches = draw_batches(training_windows, settings.steps, settings.batch, run.seed)
    held_out = draw_batches(held_out_windows, settings.held_out_batches, settings.batch, seed=0)
    transformers.logging.disable_progress_bar()
    base = transformers.AutoModelForCausalLM.from_pretrained(experiment.base)
    model = made_trainable(base, run)
    base_loss = evaluate(model, held_out)

    report = swap(experiment, model, run.math)
    losses = train(model, batches, RATES[run.weights])
    if run.math != "bf16":
        require_8_bits(report, run.math, model, settings.steps)
    report.undo()
    final_loss = evaluate(model, held_out)
    return Outcome(base_loss, final_loss, report.fused[f"math_{run.math}"], losses)


def new_workers(count: int) -> Sequence[Executor]:
    """A pool for each process, so that a run goes to the one that has loaded its kernels."""
    if count == 0:
        return [ThreadPoolExecutor(1)]
    return [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(count)]


def run_all(experiment: Experiment, processes: int) -> dict[Run, Outcome]:
    """Compiling and short steps are both bound by the host, so processes share the GPU well."""
    write_config_and_text(experiment)
    with ExitStack() as stack:
        workers = [stack.enter_context(worker) for worker in new_workers(processes)]
        places = list(zip(RUNS, cycle(workers)))
        if not experiment.settings.model:
            if processes:  # They would be idle until there is a base. A fault recurs in its run.
                for run, worker in places:
                    worker.submit(compile_kernels, experiment, run)
            train_base(experiment)
        futures = {run: worker.submit(fine_tune, experiment, run) for run, worker in places}
        return {run: future.result() for run, future in futures.items()}


def excess(outcomes: dict[Run, Outcome], run: Run) -> float:
    return outcomes[run].final_loss / outcomes[run.reference].final_loss - 1


def find_faults(outcomes: dict[Run, Outcome]) -> list[str]:
    faults = []
    for run, outcome in outcomes.items():
        name = f"{run.weights} in {run.label}"
        if not outcome.final_loss < outcome.base_loss:  # A NaN fails too.
            faults.append(f"{name} did not improve on the base model")
        elif run.math != "bf16" and excess(outcomes, run) > MOST_EXCESS:
            faults.append(f"{name} ended {excess(outcomes, run):.2%} above bf16")
    return faults


def print_table(outcomes: dict[Run, Outcome]) -> None:
    click.echo(f"{'held-out loss':20}{'base':>8}{'final':>8}{'over bf16':>11}")
    for run, outcome in outcomes.items():
        losses = f"{outcome.base_loss:8.4f}{outcome.final_loss:8.4f}"
        click.echo(f"{run.weights:6}{run.label:14}{losses}{excess(outcomes, run):+11.2%}")


def write_json(outcomes: dict[Run, Outcome], settings: Settings, path: Path) -> None:
    content = {
        "gpu": torch.cuda.get_device_name() if DEVICE == "cuda" else None,
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "settings": asdict(settings),
        "runs": [
            run._asdict() | {"over_bf16": excess(outcomes, run)} | outcome._asdict()
            for run, outcome in outcomes.items()
        ],
    }
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def smoothed(losses: list[float]) -> tuple[range, Tensor]:
    """Each mean of the last few losses, and the step that it ends at."""
    span = ceil(SMOOTHING_SHARE * len(losses))
    return range(span, len(losses) + 1), torch.tensor(losses).unfold(0, span, 1).mean(dim=1)


def plot(outcomes: dict[Run, Outcome], path: Path) -> None:
    """The curves lie close together, so a second row shows their gaps."""
    figure = Figure(figsize=(10, 6), layout="constrained")
    columns = figure.subplots(2, len(RATES), sharex=True, height_ratios=(2, 1)).T
    panels = dict(zip(RATES, columns, strict=True))
    for run, outcome in outcomes.items():
        curves, gaps = panels[run.weights]
        steps, losses = smoothed(outcome.training_losses)
        label = f"{run.label}: {outcome.final_loss:.4f}"
        (line,) = curves.plot(steps, losses, linewidth=1, label=label)
        if run.seed == run.reference.seed:  # Another seed's gap is that between its batches.
            _, reference = smoothed(outcomes[run.reference].training_losses)
            gaps.plot(steps, 100 * (losses / reference - 1), linewidth=1, color=line.get_color())
    for weights, (curves, gaps) in panels.items():
        curves.set(title="LoRA" if weights == "lora" else "Full weights", ylabel="training loss")
        curves.legend(title="Final held-out loss")
        gaps.set(xlabel="step", ylabel="% over bf16")
    figure.savefig(path, dpi=130)


POSITIVE = click.IntRange(min=1)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", metavar="NAME_OR_FOLDER", help="Tune this pretrained model instead.")
@click.option("--width", type=POSITIVE, default=512, help="Of the small Llama.")
@click.option("--blocks", type=POSITIVE, default=6, help="Of the small Llama.")
@click.option("--base-steps", type=POSITIVE, default=1000, help="That train the small Llama.")
@click.option("--steps", type=POSITIVE, default=300, help="Of each run.")
@click.option("--batch", type=POSITIVE, default=32, help="The sequences in a step.")
@click.option("--length", type=click.IntRange(min=2), default=512, help="Of a sequence.")
@click.option("--held-out-batches", type=POSITIVE, default=32, help="That a loss is the mean of.")
@click.option(
    "--processes",
    type=click.IntRange(0, len(RUNS)),
    default=len(RUNS),
    help="That share the runs and the GPU's memory. With 0, the runs take turns in this one.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="build",
    help="The folder for math_training.json and math_training.png.",
)
def main(processes: int, output: Path, **options: Any) -> None:
    if DEVICE == "cpu" and not triton.knobs.runtime.interpret:
        raise click.ClickException("torch finds no GPU")
    start, settings = perf_counter(), Settings(**options)
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="kgen-training-") as folder:
        outcomes = run_all(Experiment(settings, Path(folder)), processes)
    print_table(outcomes)
    write_json(outcomes, settings, output / "math_training.json")
    plot(outcomes, output / "math_training.png")
    click.echo(f"Wrote math_training.json and .png to {output}, in {perf_counter() - start:.0f} s.")
    if faults := find_faults(outcomes):
        raise click.ClickException("; ".join(faults))


if __name__ == "__main__":
    main()
