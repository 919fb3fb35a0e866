"""Times a training step of users' own models, and of a ViT, a BERT and a DiT, after `kgen adopt`.

    python benchmarks/own_models.py [JOB]...    # on a GPU
    python benchmarks/own_models.py --tiny      # a rehearsal, which also runs on the CPU

A step is forward and backward in eager mode, by the wall clock. Each job is a process of its own.
They compile side by side, and then take turns at the GPU. A ratio is the unchanged time over the
job's, from turns that alternate. A small batch may wait for the host, so a large one follows.
"""

import argparse
import copy
import importlib.util
import json
import multiprocessing
import re
import shutil
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from runpy import run_path
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kgen.measure.compiling import pin_triton
from kgen.measure.timing import time_eagerly

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROGRAMS = Path(__file__).parents[1] / "tests/adopt/programs"
JOBS = "gpt", "gpt-compile", "llama", "llama-compile", "vit", "bert", "dit"
# A usual batch, and one that fills an H100. A job that compiles takes the same as the other.
BATCHES = {"gpt": (12, 32), "llama": (12, 24), "vit": (64, 192), "bert": (32, 96), "dit": (64, 256)}
FLOORS = {"gpt": 1.25, "llama": 1.25, "vit": 1.0, "bert": 1.0, "dit": 1.0}
ROUNDS = 10
STEPS_THAT_FIT = 3  # In 80 GB at once.
# Each side rounds to bf16 in its own places, through every layer. The tests hold the accuracy.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 0.005, 0.1

TINY_PROGRAM = "--vocabulary 200 --length 8 --width 32 --heads 4 --layers 1 --batch 2"
TINY_ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
TINY_ENCODER |= {"num_hidden_layers": 1}
# ViT-B/16, BERT-base and DiT-B/2, each with what makes it tiny.
CONFIGS = {
    "vit": ({"model_type": "vit", "architectures": ["ViTForImageClassification"]}, TINY_ENCODER),
    "bert": ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, TINY_ENCODER),
    "dit": (
        {"_class_name": "DiTTransformer2DModel", "num_layers": 12}
        | {"num_attention_heads": 12, "attention_head_dim": 64},
        {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8},
    ),
}


class Side(NamedTuple):
    model: nn.Module
    loss: Callable[[], Tensor]

    def step(self) -> None:
        """It leaves no gradient, whose memory would move the other side's in each turn."""
        self.loss().backward()
        self.model.zero_grad()

    def results(self) -> tuple[float, Tensor]:
        torch.manual_seed(0)  # For dropout.
        loss = self.loss()
        loss.backward()
        grads = [x.grad.flatten().float() for x in self.model.parameters() if x.grad is not None]
        self.model.zero_grad()
        return loss.item(), torch.cat(grads)

    def peak_gb(self) -> float:
        """Of what a step allocates."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.step()
        return (torch.cuda.max_memory_allocated() - before) / 1e9


Pairs = tuple[list[Side], list[Side], Any]  # Theirs and ours for each batch, and swap's report.


def kgen(folder: Path, words: str) -> None:
    command = [sys.executable, "-m", "kgen", *words.split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)


def apply(patch: Path, folder: Path) -> None:
    """As `git apply` does, on a machine that may have no git."""
    for name, hunks in re.findall(r"(?ms)^\+\+\+ b/(.*?)\n(.*?)(?=^--- a/|\Z)", patch.read_text()):
        text = (folder / name).read_text()
        for hunk in re.split(r"(?m)^@@.*\n", hunks)[1:]:
            lines = hunk.splitlines(keepends=True)
            old, new = ("".join(x[1:] for x in lines if x[0] != mark) for mark in "+-")
            text = text.replace(old, new, 1)
        (folder / name).write_text(text)


def program_sides(
    folder: Path, words: str, batches: Sequence[int], prepare: Callable[[Callable], Callable]
) -> list[Side]:
    sys.path.insert(0, str(folder))
    sys.modules.pop("gpt_model", None)  # The other side has a file of that name too.
    program = run_path(str(folder / "train.py"))
    each_run = [program["parse"]([*words.split(), f"--batch={batch}"]) for batch in batches]
    model, loss_of = program["build"](each_run[0]), prepare(program["loss_of"])
    return [Side(model, partial(loss_of, model, *program["next_batch"](x))) for x in each_run]


def program_pairs(job: str, folder: Path, batches: Sequence[int], is_tiny: bool) -> Pairs:
    name, words = job.removesuffix("-compile"), TINY_PROGRAM if is_tiny else ""
    theirs = program_sides(PROGRAMS / name, words, batches, lambda loss: loss)
    if job != name:
        pin_triton()
        backend = "aot_eager" if is_tiny else "inductor"
        compiled = partial(torch.compile, backend=backend, dynamic=False)
        return theirs, program_sides(PROGRAMS / name, words, batches, compiled), None
    shutil.copytree(PROGRAMS / name, folder, dirs_exist_ok=True)
    # The patch and the modules hold no sizes, and a tiny run on the CPU compiles nothing.
    kgen(folder, f"adopt --script train.py -o ops --no-shim -- {TINY_PROGRAM} --device cpu")
    apply(folder / "ops/adopt.patch", folder)
    ours = program_sides(folder, words, batches, lambda loss: loss)
    return theirs, ours, importlib.import_module("ops.swap").swap(ours[0].model)


def library_loss(job: str, batch: int) -> Callable[[nn.Module], Tensor]:
    with torch.device(DEVICE):
        images, latents = torch.randn(batch, 3, 224, 224), torch.randn(batch, 4, 32, 32)
        classes, tokens = torch.randint(2, (batch,)), torch.randint(30000, (batch, 512))
        labels = tokens.masked_fill(torch.rand(tokens.shape) > 0.15, -100)

    def loss(model: nn.Module) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16):
            if job == "vit":
                return model(pixel_values=images, labels=classes).loss
            if job == "bert":
                return model(input_ids=tokens, labels=labels).loss
            return nn.functional.mse_loss(model(latents, classes, classes).sample, latents)

    return loss


def library_pairs(job: str, folder: Path, batches: Sequence[int], is_tiny: bool) -> Pairs:
    usual, tiny = CONFIGS[job]
    config = usual | tiny if is_tiny else usual
    (folder / "config.json").write_text(json.dumps(config))
    kgen(folder, "adopt config.json -o ops --no-shim --no-lora")
    torch.manual_seed(0)
    if job == "dit":
        import diffusers

        model = diffusers.DiTTransformer2DModel.from_config(config)
    else:
        import transformers

        cls = getattr(transformers, config["architectures"][0])
        model = cls(transformers.AutoConfig.from_pretrained(folder))
    models = model.to(DEVICE).train(), copy.deepcopy(model)
    report = run_path(str(folder / "ops/swap.py"))["swap"](models[1])
    losses = [library_loss(job, batch) for batch in batches]
    theirs, ours = ([Side(each, partial(loss, each)) for loss in losses] for each in models)
    return theirs, ours, report


def check(theirs: Side, ours: Side) -> float:
    (their_loss, wanted), (our_loss, found) = theirs.results(), ours.results()
    error = ((found - wanted).norm() / wanted.norm()).item()
    if not (abs(our_loss / their_loss - 1) <= LOSS_TOLERANCE and error <= GRADIENT_TOLERANCE):
        raise AssertionError(
            f"the loss is {our_loss} for {their_loss}, the gradients off by {error}"
        )
    return error


def time_on_the_cpu(*steps: Callable[[], object], rounds: int) -> list[float]:
    return [1e6 * min(timeit.repeat(step, number=1, repeat=rounds)) for step in steps]


def compare(label: str, theirs: Side, ours: Side) -> float:
    """Prints a line, and gives the ratio."""
    error = check(theirs, ours)
    timer = time_eagerly if DEVICE == "cuda" else time_on_the_cpu
    before, after = timer(theirs.step, ours.step, rounds=ROUNDS)
    line = f"{label}: {before / after:.2f} ({before / 1e3:.1f} to {after / 1e3:.1f} ms"
    if DEVICE == "cuda":
        line += f", {theirs.peak_gb():.1f} to {ours.peak_gb():.1f} GB"
    print(f"{line}), gradients within {error:.1%}", flush=True)
    torch.cuda.empty_cache()
    return before / after


def measure(job: str, is_tiny: bool, all_ready: Any, room: Any, turn: Any) -> bool:
    """Prints the job's lines, and gives whether they keep its floor."""
    batches = (2,) if is_tiny else BATCHES[job.removesuffix("-compile")]
    with tempfile.TemporaryDirectory(prefix="kgen-own-") as folder:
        try:
            pairs = library_pairs if job in CONFIGS else program_pairs
            theirs, ours, report = pairs(job, Path(folder), batches, is_tiny)
            for side in ours:
                with room:
                    side.step()  # Compiles.
                    torch.cuda.empty_cache()
        finally:
            all_ready.wait()
        with turn:
            labels = [f"{job}, batch {batch}" for batch in batches]
            ratios = list(map(compare, labels, theirs, ours))
            if report:
                print(f"  fused {sorted(report.fused)}, aside {sorted(report.stepped_aside)}")
    return is_tiny or min(ratios) >= FLOORS.get(job, 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(JOBS)}")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, and no floors")
    args = parser.parse_args()
    jobs = args.jobs or list(JOBS)
    if unknown := set(jobs) - set(JOBS):
        parser.error(f"there is no job {min(unknown)}")
    if DEVICE == "cpu" and not args.tiny:
        parser.error("there is no GPU, so add --tiny")
    if "dit" in jobs and not importlib.util.find_spec("diffusers"):
        print("dit: not run, since diffusers is not installed")
        jobs.remove("dit")

    start, context, has_passed = perf_counter(), multiprocessing.get_context("spawn"), True
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        room = manager.Semaphore(STEPS_THAT_FIT)
        shared = args.tiny, manager.Barrier(len(jobs)), room, manager.Lock()
        for job, future in [(job, pool.submit(measure, job, *shared)) for job in jobs]:
            if error := future.exception():
                print(f"{job} failed: {error.__cause__ or error}")
            elif not future.result():
                print(f"{job} is under its floor of {FLOORS[job]}")
            has_passed = has_passed and not error and future.result()
    print(f"That took {perf_counter() - start:.0f} s.")
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
