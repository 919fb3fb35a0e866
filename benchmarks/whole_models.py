"""Times a swapped model against the unchanged one, against that compiled, and against Liger's."""

import copy
import gc
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from runpy import run_path
from typing import Any
from unittest import mock

import torch
import transformers
from click.testing import CliRunner
from model_cases import PADDED_LENGTHS, ModelJob
from torch import Tensor, nn

from kgen.cli import main
from kgen.measure.compiling import pin_triton
from kgen.measure.results import Timing
from kgen.measure.timing import time_eagerly

DEVICE = "cuda"
RANK = 16
ROUNDS, TOKEN_ROUNDS = 8, 40
GENERATION = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
GENERATION |= {"output_logits": True, "return_dict_in_generate": True}
# Each side rounds to bf16 in its own places, through every layer. The tests hold the accuracy.
TOLERANCES = 0.002, 0.1  # Of the loss, and of the gradients or logits.
# Rounding to 8 bits adds up through the blocks. A gradient that is lost or doubled is off by 1.
TOLERANCES_IN_8_BITS = 0.01, 0.8
CALLS_OF_A_BLOCK = 3  # qkv, its projection and the MLP.

_folder = tempfile.TemporaryDirectory(prefix="kgen-adopted-")


class Side:
    """One form of the job's model. All share their parameters, so the peak holds them once."""

    def __init__(self, job: ModelJob, model: nn.Module, name: str) -> None:
        self.job = job
        self.model = copy.deepcopy(model, {id(x): x for x in model.parameters()})
        self.patches: Callable[[], AbstractContextManager] = nullcontext
        if name == "liger" or (name == "kgen" and "liger" in job.choices):
            self.patches = _apply_liger(self.model, with_loss=name == "liger")
        if name == "torchao":
            self.patches = _apply_torchao(self.model, str(job.torchao_recipe))
        is_swapped = name in ("kgen", "unmasked", "wide", "bf16")
        self.report = adopt(job.config, *_flags(job, name))(self.model) if is_swapped else None
        if name == "kgen" and "compiled" in job.choices:
            _compile_blocks(self.model)
        is_compiled = name in ("compile", "torchao")
        self.loss = _compiled(self.model) if is_compiled else partial(_loss, self.model)
        generator = torch.Generator().manual_seed(0)
        shape, vocabulary = (job.case.m, job.case.n), model.config.vocab_size
        self.tokens = torch.randint(vocabulary, shape, generator=generator).to(DEVICE)
        self.mask = None if name == "unmasked" else _mask(job)
        pads = torch.zeros_like(self.tokens) if self.mask is None else 1 - self.mask
        self.labels = self.tokens.masked_fill(pads.bool(), -100)

    def step(self) -> Tensor:
        """The loss, after its backward pass, or else the first new token's logits."""
        if "generate" in self.job.choices:
            return self.model.generate(self.tokens, **GENERATION).logits[0]
        if not self.job.backward:
            with torch.no_grad():
                return self.model(self.tokens).logits
        self.model.zero_grad()
        is_cast = bool({"fp32", "lora"} & set(self.job.choices))
        with self.patches():  # A checkpointed block runs again in backward.
            with torch.autocast(DEVICE, torch.bfloat16, enabled=is_cast):
                loss = self.loss(self.tokens, self.mask, self.labels)
            loss.backward()
        return loss.detach()

    def results(self) -> tuple[Tensor, list[Tensor]]:
        torch.manual_seed(0)  # For dropout.
        result = self.step()
        return result, [x.grad for x in self.model.parameters() if x.grad is not None] or [result]

    def peak_mb(self) -> float:
        self.step()
        self.model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        self.step()
        return torch.cuda.max_memory_allocated() / 1e6


def against_model(job: ModelJob, *, memory: bool = False) -> Iterator[Timing]:
    torch.compiler.reset()  # Or the models' shapes would add up to its limit of recompiles.
    gc.collect()
    model = build(job)
    ours = Side(job, model, "torchao" if job.torchao_recipe else "kgen")
    for name in job.baselines:
        theirs = Side(job, build(job, keep_wide=True) if name == "wide" else model, name)
        check(theirs, ours)
        if job.math:
            require_8_bits(ours.report, job.math, model, steps=1)
        if memory:
            yield Timing(name, theirs.peak_mb(), ours.peak_mb(), whole_call=False, unit="MB")
        else:
            rounds = TOKEN_ROUNDS if job.case.n == 1 else ROUNDS
            yield Timing(name, *time_eagerly(theirs.step, ours.step, rounds), whole_call=False)


def check(theirs: Side, ours: Side) -> None:
    loss_tolerance, vector_tolerance = TOLERANCES
    if ours.job.math or ours.job.torchao_recipe:
        loss_tolerance, vector_tolerance = TOLERANCES_IN_8_BITS
    (their_loss, wanted), (our_loss, found) = theirs.results(), ours.results()
    if ours.job.backward and not abs(our_loss / their_loss - 1) <= loss_tolerance:
        raise AssertionError(f"the loss is {our_loss:.4f}, and theirs {their_loss:.4f}")
    error = _norm([x - y for x, y in zip(found, wanted, strict=True)]) / _norm(wanted)
    if not error <= vector_tolerance:
        raise AssertionError(f"the gradients or logits are off by {error:.3f} of their norm")


def require_8_bits(report: Any, math: str, model: Any, steps: int) -> None:
    """A call that steps aside runs in bf16, and so would pass every check of its result."""
    wanted = CALLS_OF_A_BLOCK * model.config.num_hidden_layers * steps
    found = report.fused[f"math_{math}"]
    if found < wanted:
        raise AssertionError(f"only {found} of {wanted} calls multiplied in {math}\n{report}")


@cache
def adopt(config: Path, *flags: str) -> Callable[..., Any]:
    folder = Path(_folder.name, "".join([config.stem, *flags]))
    result = CliRunner().invoke(main, ["adopt", str(config), "-o", str(folder), *flags])
    if result.exit_code:
        raise RuntimeError(result.output)
    return run_path(str(folder / "swap.py"))["swap"]


def build(job: ModelJob, *, keep_wide: bool = False) -> nn.Module:
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(job.config)
    dtype = torch.float32 if "fp32" in job.choices else torch.bfloat16
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        if "nf4" in job.choices:
            from nf4 import quantise_blocks

            quantise_blocks(model, keep_wide=keep_wide)
        if "checkpointed" in job.choices:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if "lora" in job.choices:
            model = with_adapters(model)
    for name, x in model.named_parameters():
        if "lora_B" in name:  # As zeros, it would leave lora_A no gradient to check.
            nn.init.normal_(x, std=0.01)
    return model.train(job.backward)


def with_adapters(model: nn.Module) -> nn.Module:
    import peft

    adapters = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    return peft.get_peft_model(model, adapters)


def _flags(job: ModelJob, side: str) -> list[str]:
    """Those of `kgen adopt`."""
    flags = []
    if "nf4" in job.choices and side != "wide":
        flags += ["--weights", "nf4"]
    if job.math and side != "bf16":
        flags += ["--math", job.math]
    return flags


def _mask(job: ModelJob) -> Tensor | None:
    batch, length = job.case.m, job.case.n
    if "padded" not in job.choices:
        return torch.ones(batch, length).long().to(DEVICE) if "masked" in job.choices else None
    lengths = torch.tensor(PADDED_LENGTHS * batch)[:batch] * length // max(PADDED_LENGTHS)
    return (torch.arange(length) < lengths[:, None]).long().to(DEVICE)


def _loss(model: nn.Module, tokens: Tensor, mask: Tensor | None, labels: Tensor) -> Tensor:
    return model(input_ids=tokens, attention_mask=mask, labels=labels, use_cache=False).loss


def _compile_blocks(model: Any) -> None:
    """Blocks that are alike share one graph."""
    pin_triton()
    for block in _without_peft(model).model.layers:
        block.compile(dynamic=False)


def _compiled(model: Any) -> Callable[..., Tensor]:
    """Compiles each block, and the head with its loss."""
    _compile_blocks(model)
    llama = _without_peft(model)
    loss = partial(llama.loss_function, vocab_size=llama.config.vocab_size)

    @torch.compile(dynamic=False)
    def head(hidden: Tensor, tokens: Tensor) -> Tensor:
        return loss(llama.lm_head(hidden), tokens)

    def step(tokens: Tensor, mask: Tensor | None, labels: Tensor) -> Tensor:
        return head(llama.model(tokens, mask, use_cache=False).last_hidden_state, labels)

    return step


def _without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _apply_liger(model: Any, with_loss: bool) -> Callable[[], AbstractContextManager]:
    """Liger patches transformers itself too. Returns those patches, for this model's calls."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    llama = _without_peft(model)
    names = vars(modeling_llama)
    before = dict(names)
    apply_liger_kernel_to_llama(fused_linear_cross_entropy=with_loss, model=llama)
    patches = {name: x for name, x in names.items() if x is not before[name]}
    names.update(before)
    return partial(mock.patch.multiple, modeling_llama, **patches)


def _apply_torchao(model: Any, recipe: str) -> Callable[[], AbstractContextManager]:
    """The head stays wide. Returns the settings of Inductor for this model's calls."""
    from torch._inductor import config as inductor
    from torchao import float8

    blocks = model.model.layers
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    float8.convert_to_float8_training(blocks, config=replace(config, emulate=DEVICE == "cpu"))
    if any(type(layer) is nn.Linear for layer in blocks.modules()):
        raise AssertionError("torchao left a layer of a block wide")
    if recipe == "rowwise":  # Without this, it can give NaN after a compiled RMSNorm.
        return partial(inductor.patch, emulate_precision_casts=True)
    return nullcontext


def _norm(tensors: list[Tensor]) -> float:
    return sum(torch.linalg.vector_norm(x, dtype=torch.float32).item() ** 2 for x in tensors) ** 0.5
