"""Fine-tunes a small pretrained model with TRL's SFTTrainer, unchanged and through `swap`."""

import copy
import random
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

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    use_interpreter()  # Before the imports below, which import Triton.
    # NumPy warns where a GPU gives inf in silence, as a sigmoid expects.
    warnings.filterwarnings("ignore", "overflow encountered in exp")

import datasets  # noqa: E402
import transformers  # noqa: E402
import trl  # noqa: E402

FOLDER = ROOT / "build/example"
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
WARM_UP_STEPS = 3
LOSS_TOLERANCE = 0.01

Conversations = list[list[int]]


def adopt(name: str) -> Callable[..., Any]:
    shutil.rmtree(FOLDER, ignore_errors=True)  # It may be of another version.
    command = ["kgen", "adopt", name, "-o", str(FOLDER)]
    print(f"$ {' '.join(command)}", flush=True)
    if subprocess.run([sys.executable, "-m", *command]).returncode:
        sys.exit("With no network, give --model a config file, and add --from-config.")
    return runpy.run_path(str(FOLDER / "swap.py"))["swap"]


def load(name: str, from_config: bool) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    models = transformers.AutoModelForCausalLM
    if from_config:
        print(f"\n{name} with random weights, and bytes for tokens.")
        model = models.from_config(transformers.AutoConfig.from_pretrained(name))
        return model.float(), transformers.ByT5Tokenizer()
    print(f"\n{name} with its pretrained weights.")
    model = models.from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def conversations(tokenizer: Any, count: int, length: int) -> Conversations:
    """Questions that Python's built-in help answers. Most are short, and a few are long."""
    draw, found = random.Random(0), []
    tokenizer.chat_template = tokenizer.chat_template or CHAT_TEMPLATE
    for topic, answer in draw.choices(sorted(topics.items()), k=count):
        question = {"role": "user", "content": f"Explain {topic} in Python."}
        messages = [question, {"role": "assistant", "content": answer[: 8 * length]}]
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        size = round(length * 2 ** draw.uniform(-2.5, 0))
        found.append(tokenizer.encode(text, verbose=False)[: max(size, 2)])
    return found


def shrink(model: Any, rows: Conversations) -> Conversations:
    """The interpreter is slow, so it gets one block and the words in use. Renumbers them."""
    used = sorted({0, 1, 2}.union(*rows))  # The first few are special, as the pad is.
    print(f"Keeping the first block, and {len(used)} of {model.config.vocab_size} words.")
    for layer in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
        layer.data[: len(used)] = layer.data[used]
    model.resize_token_embeddings(len(used))
    del model.base_model.layers[1:]
    model.config.num_hidden_layers = 1
    return [[used.index(token) for token in row] for row in rows]


class Run(transformers.TrainerCallback):
    """One trainer's losses, the times of its steps, and its peak memory."""

    def __init__(self, trainer: Any) -> None:
        self.ends: list[float] = []
        self.losses: list[float] = []
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(self)
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        trainer.train()
        self.peak_gb = torch.cuda.max_memory_allocated() / 1e9 if ON_GPU else 0.0
        trainer.model.cpu()
        trainer.optimizer.state.clear()

    def on_log(self, *_: Any, logs: dict, **__: Any) -> None:
        if "loss" in logs:  # To log it, the trainer has waited for the GPU.
            self.losses.append(logs["loss"])
            self.ends.append(time.perf_counter())

    @property
    def step_ms(self) -> float:
        ends = self.ends[WARM_UP_STEPS - 1 :]
        return 1000 * statistics.median(b - a for a, b in zip(ends, ends[1:], strict=False))


def rehearse(side: str, trainer: Any) -> None:
    """A first run compiles kernels and plans attention all along, which a long one would not."""
    start = time.perf_counter()
    Run(trainer)
    print(f"A first run with {side}, to warm up, took {time.perf_counter() - start:.0f} s.")


def compare(theirs: Run, ours: Run) -> None:
    print("\nstep  torch loss  kgen loss")
    for step, (torch_loss, kgen_loss) in enumerate(zip(theirs.losses, ours.losses, strict=True), 1):
        print(f"{step:4}{torch_loss:12.4f}{kgen_loss:11.4f}")
        if not abs(kgen_loss / torch_loss - 1) <= LOSS_TOLERANCE:
            sys.exit(f"The losses disagree by more than {LOSS_TOLERANCE:.0%} at step {step}.")
    print(f"The losses agree within {LOSS_TOLERANCE:.0%} at every step.")
    if not ON_GPU:
        return
    print(f"Peak memory: torch {theirs.peak_gb:.1f} GB, kgen {ours.peak_gb:.1f} GB.")
    if len(ours.losses) <= WARM_UP_STEPS:
        print(f"No step times: the first {WARM_UP_STEPS} steps are warm-up. Raise --steps.")
        return
    print(
        f"Median step: torch {theirs.step_ms:.1f} ms, kgen {ours.step_ms:.1f} ms, "
        f"a speed-up of {theirs.step_ms / ours.step_ms:.2f}."
    )


COUNT = click.IntRange(1)
RATE = click.FloatRange(0, min_open=True)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M", help="A name or a folder.")
@click.option("--from-config", is_flag=True, help="Use random weights. --model may be a config.")
@click.option("--batch", type=COUNT, default=32 if ON_GPU else 3, help="Conversations in a step.")
@click.option(
    "--length",
    type=click.IntRange(2),
    default=1024 if ON_GPU else 48,
    help="The most tokens of one.",
)
@click.option("--steps", type=COUNT, default=20 if ON_GPU else 3, help="Steps of fine-tuning.")
@click.option("--learning-rate", type=RATE, default=1e-4, help="AdamW's learning rate.")
def main(
    name: str, from_config: bool, batch: int, length: int, steps: int, learning_rate: float
) -> None:
    swap = adopt(name)
    torch.manual_seed(0)
    model, tokenizer = load(name, from_config)
    rows = conversations(tokenizer, steps * batch, length)
    place = torch.cuda.get_device_name() if ON_GPU else "Triton's interpreter: there is no GPU"
    print(f"Running {batch} conversations of up to {length} tokens a step on {place}.")
    if not ON_GPU:
        rows = shrink(model, rows)

    def new_trainer() -> Any:
        config = trl.SFTConfig(
            str(FOLDER / "runs"),
            per_device_train_batch_size=batch,
            max_steps=steps,
            max_length=length,
            learning_rate=learning_rate,
            pad_to_multiple_of=max(length // 16, 1),  # Each new length costs attention a new plan.
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=not ON_GPU,
        )
        data = datasets.Dataset.from_dict({"input_ids": rows})
        options = {"train_dataset": data, "processing_class": tokenizer}
        return trl.SFTTrainer(copy.deepcopy(model), config, **options)

    if ON_GPU:
        rehearse("torch", new_trainer())
        swap(trainer := new_trainer())
        rehearse("kgen", trainer)
    unchanged = Run(new_trainer())
    trainer = new_trainer()
    report = swap(trainer)
    swapped = Run(trainer)
    print(f"\n{report}")
    if not report.fused:
        sys.exit("No call was fused, so the comparison shows nothing.")
    compare(unchanged, swapped)


if __name__ == "__main__":
    main()
