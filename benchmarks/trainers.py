"""Times whole runs of TRL's trainers, with their optimiser: unchanged, with Liger, and swapped."""

import gc
import importlib.util
import random
import tempfile
import time
from typing import Any

import click
import datasets
import torch
import transformers
import trl
from model_cases import FOLDER, PADDED_LENGTHS
from whole_models import DEVICE, adopt

RUNS = "sft", "packed", "dpo"
SIDES = "unchanged", "kgen", "liger"  # Liger's patches of transformers stay, so it comes last.
BATCH, WARM_UP_STEPS, STEPS = 8, 20, 20


class Clock(transformers.TrainerCallback):
    """For each step, when it ended and how many tokens had been seen."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.readings: list[tuple[float, float]] = []

    def on_log(self, *_: Any, logs: dict, **__: Any) -> None:
        if "loss" in logs:
            self.readings.append((time.perf_counter(), logs["num_tokens"]))

    @property
    def warm_up_seconds(self) -> float:
        return self.readings[WARM_UP_STEPS - 1][0] - self.start

    @property
    def tokens_a_second(self) -> float:
        (start, before), (end, after) = self.readings[WARM_UP_STEPS - 1], self.readings[-1]
        return (after - before) / (end - start)


def texts(count: int) -> list[str]:
    """A byte is a token. Each batch has the longest length, and the others vary by a tenth."""
    draw, lengths = random.Random(0), PADDED_LENGTHS * (count // BATCH)
    longest = max(lengths)
    sizes = [x if x == longest else round(x * draw.uniform(0.9, 1.1)) for x in lengths]
    return ["".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=size)) for size in sizes]


def new_trainer(config: Any, run: str, side: str, folder: str) -> Any:
    def model() -> Any:
        torch.manual_seed(0)
        with torch.device(DEVICE):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    steps = WARM_UP_STEPS + STEPS
    settings = {"max_steps": steps, "logging_steps": 1, "save_strategy": "no"}
    settings |= {"use_liger_kernel": side == "liger", "train_sampling_strategy": "sequential"}
    settings |= {"disable_tqdm": True, "max_length": max(PADDED_LENGTHS)}
    options = {"processing_class": transformers.ByT5Tokenizer()}
    if run == "dpo":
        answers = texts(BATCH * steps)
        pairs = {"chosen": answers[::2], "rejected": answers[1::2]}
        data = datasets.Dataset.from_dict(pairs | {"prompt": ["Say. "] * (len(answers) // 2)})
        arguments = trl.DPOConfig(folder, per_device_train_batch_size=BATCH // 2, **settings)
        return trl.DPOTrainer(model(), model(), arguments, train_dataset=data, **options)
    data = datasets.Dataset.from_dict({"text": texts(3 * BATCH * steps)})
    settings |= {"per_device_train_batch_size": BATCH, "packing": run == "packed"}
    return trl.SFTTrainer(model(), trl.SFTConfig(folder, **settings), train_dataset=data, **options)


def measure(model: str, side: str, runs: tuple[str, ...]) -> None:
    path = FOLDER / "models" / f"{model}.json"
    datasets.disable_progress_bars()
    for run in runs:
        with tempfile.TemporaryDirectory() as folder:
            trainer = new_trainer(transformers.AutoConfig.from_pretrained(path), run, side, folder)
            if side == "kgen":
                adopt(path)(trainer)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.add_callback(clock := Clock())
            torch.cuda.reset_peak_memory_stats()
            loss = trainer.train().training_loss
        speed, peak = clock.tokens_a_second, torch.cuda.max_memory_allocated() / 1e9
        figures = f"{speed:9,.0f} tokens/s{peak:7.1f} GB   mean loss {loss:.4f}"
        start = f"first {WARM_UP_STEPS} steps {clock.warm_up_seconds:.1f} s"
        click.echo(f"{run:7}{side:10}{figures}   {start}")
        del trainer
        gc.collect()


@click.command(help=__doc__)
@click.option("--model", default="Llama-3.2-1B", help="A config in benchmarks/models.")
@click.option("--run", "runs", type=click.Choice(RUNS), multiple=True, default=RUNS)
@click.option("--side", "sides", type=click.Choice(SIDES), multiple=True, default=SIDES)
def main(model: str, runs: tuple[str, ...], sides: tuple[str, ...]) -> None:
    click.echo(f"{model} on {torch.cuda.get_device_name()}")
    for side in sorted(sides, key=SIDES.index):
        if side != "liger" or importlib.util.find_spec("liger_kernel"):
            measure(model, side, runs)


if __name__ == "__main__":
    main()
