"""The tensors that a job's function takes."""

import zlib
from dataclasses import dataclass
from math import ceil, prod

import torch
from torch import Tensor

from kgen.cases.jobs import Job
from kgen.measure import blocks, scaled
from kgen.measure.groups import ADAPTER_AXES, draw_choices, draw_offsets
from kgen.measure.quantised import quantised
from kgen.spec.ops import INDICES
from kgen.spec.variant import DTYPES

Tensors = dict[str, Tensor]  # By the names that the public function gives them.

SCALAR = 1.5  # The value of each `--input NAME:scalar`.
RANK = 16  # Of an adapter.
ROTATION_BYTES = 150_000_000  # Three times an H100's L2.
MAX_SETS = 64


@dataclass(frozen=True)
class Operand:
    name: str
    # A letter for each dimension: b, m, n, k, t (top), w (2n), r (rank), or 1. For qkv also
    # d (a head's size) and v (the height of k's and v's weights).
    axes: str
    transposed: bool = False


def result_axes(job: Job) -> str:
    if job.spec.op.is_block:
        return blocks.result_axes(job)
    if job.spec.op.is_head:  # Log-probabilities are timed as their mean.
        return ""
    if job.spec.op.grouped:
        return "mk" if job.spec.op.gated else "mn"
    return job.spec.op.result.replace("*", "M").lower()


def operands(job: Job) -> list[Operand]:
    op, epilogue, layout = job.spec.op, job.spec.epilogue, job.case.layout or "NN"
    if op.is_block:
        return [Operand(*each) for each in blocks.operand_axes(job).items()]
    if op.family == "experts":
        axes = "mk", "bwk", "bkn", "mt", "mt"
        found = [Operand(*each) for each in zip(op.operands, axes, strict=True)]
        return found + [Operand(*each) for each in ADAPTER_AXES.items() if job.spec.lora]
    if op.grouped:
        mat_b = Operand("mat_b", "bkn", layout[1] == "T")
        return [Operand("mat_a", "mk", layout[0] == "T"), mat_b, Operand("offs", "b")]
    batch = "b" if op.batched else ""
    forms = {"row": "m1", "column": "n", "full": result_axes(job)}
    first, *seconds = (name for name in op.operands if name not in INDICES)
    found = [Operand(first, batch + ("mk" if op.product else "mn"), layout[0] == "T")]
    if op.weighted:
        found += [Operand(name, "nk", layout[1] == "N") for name in seconds]
    else:
        found += [Operand(name, batch + "kn", layout[1] == "T") for name in seconds]
    if op.takes_8_bits:
        found += [Operand(*each) for each in scaled.SCALE_AXES.items()]
    if job.spec.lora:
        found += [Operand("lora_a", "rk"), Operand("lora_b", "nr")]
    found += [Operand(name, "m") for name in op.operands if name in INDICES]
    if op.bias and job.case.bias in forms:
        found.append(Operand(op.bias, forms[job.case.bias]))
    if epilogue and not op.gated:
        if op.expression:
            forms["row"] = "m"  # mul_relu takes a plain vector.
        found += [Operand(i.name, forms[i.form]) for i in epilogue.inputs if i.form in forms]
    return found


def scalars(job: Job) -> dict[str, float]:
    if job.spec.op.name == "qkv":
        return {"head_dim": blocks.head_dim(job)}
    inputs = job.spec.epilogue.inputs if job.spec.epilogue else ()
    return {each.name: SCALAR for each in inputs if each.form == "scalar"}


def shape_of(job: Job, axes: str) -> list[int]:
    case = job.case
    sizes = {"b": case.batch, "m": case.m, "n": case.n, "k": case.k}
    sizes |= {"t": case.top, "w": 2 * case.n, "r": RANK}
    sizes |= {"d": blocks.head_dim(job), "v": blocks.key_rows(job)}
    return [sizes.get(axis) or 1 for axis in axes]


def dtype_of(job: Job) -> torch.dtype:
    return getattr(torch, DTYPES[str(job.case.dtype)])


def input_bytes(job: Job) -> int:
    return _bytes_of(job, operands(job))


def _bytes_of(job: Job, chosen: list[Operand]) -> int:
    bits = {each.name: dtype_of(job).itemsize * 8 for each in chosen}
    if job.spec.weights:
        bits |= dict.fromkeys(job.spec.op.operands[1:], job.spec.weights.bits)
    if job.spec.op.takes_8_bits:
        bits |= dict.fromkeys(scaled.OPERANDS, 8) | dict.fromkeys(scaled.SCALE_AXES, 32)
    return sum(prod(shape_of(job, each.axes)) * bits[each.name] for each in chosen) // 8


def moved_bytes(job: Job) -> int:
    """The least traffic: each tensor once, and with backward each gradient once too."""
    forward = input_bytes(job) + prod(shape_of(job, result_axes(job))) * dtype_of(job).itemsize
    if not job.backward:
        return forward
    if job.spec.op.takes_8_bits:
        untrained = [each for each in operands(job) if each.name in scaled.UNTRAINED]
        return 2 * forward - _bytes_of(job, untrained)
    return 2 * forward


def flops(job: Job) -> int:
    op, passes = job.spec.op, _passes(job)
    if op.is_block:
        return 2 * prod(shape_of(job, "mk")) * blocks.weight_rows(job) * passes
    products = op.product + op.gated + (op.family == "experts")
    return 2 * prod(shape_of(job, "tmnk" if op.grouped else "bmnk")) * products * passes


def _passes(job: Job) -> int:
    """The forward product, and one for each operand that gets a gradient."""
    if not job.backward or job.spec.op.takes_8_bits:
        return 1
    return 2 if job.spec.weights or job.spec.lora else 3


def make_inputs(job: Job, seed: int | None = 0) -> Tensors:
    """Random normal, or uninitialised for a seed of None."""
    tensors = {each.name: _make(job, each, seed) for each in operands(job)}
    if job.spec.weights:
        generator = torch.Generator(tensors["input"].device).manual_seed(seed or 0)
        for name in job.spec.op.operands[1:]:
            tensors |= quantised(job.spec.weights, name, tensors[name], generator)
    return tensors


def make_grad(job: Job, seed: int | None = 0) -> Tensor | None:
    """The gradient of the result, for a job with backward."""
    return _make(job, Operand("grad", result_axes(job)), seed) if job.backward else None


def make_sets(job: Job) -> list[tuple[Tensors, Tensor | None]]:
    """Enough inputs and gradients that a call finds none of them left in L2."""
    count = min(MAX_SETS, ceil(ROTATION_BYTES / input_bytes(job)))
    return [(make_inputs(job, seed), make_grad(job, seed)) for seed in range(count)]


def _make(job: Job, operand: Operand, seed: int | None) -> Tensor:
    shape = shape_of(job, operand.axes)
    if operand.transposed:
        shape[-2:] = shape[-1], shape[-2]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # Not torch's own generator, which a failed capture leaves unusable.
    generator = torch.Generator(device).manual_seed(zlib.crc32(operand.name.encode(), seed or 0))
    if operand.name in INDICES:
        return _make_indices(job, operand.name, generator)
    if job.spec.math and job.spec.op.takes_8_bits and operand.name in scaled.UNTRAINED:
        tensor = scaled.draw(job.spec.math, operand.name, shape, job.case.k or 1, generator)
        return tensor.mT if operand.transposed else tensor
    tensor = torch.empty(shape, dtype=dtype_of(job), device=device)
    if seed is not None:
        # A product near 1 stays in fp16's range, and hides neither a bias nor an activation.
        axes = operand.axes.replace("w", "n").replace("v", "n")
        is_second_factor = {"k", "n"} <= set(axes)
        depth = job.case.n if operand.name == "down_weight" else job.case.k or 1
        std = shape[-1] ** -0.5 if "r" in axes else 1
        tensor.normal_(std=depth**-0.5 if is_second_factor else std, generator=generator)
        tensor = tensor.softmax(1) if operand.name == "top_k_weights" else tensor
    return tensor.mT if operand.transposed else tensor


def _make_indices(job: Job, name: str, generator: torch.Generator) -> Tensor:
    groups, rows, n, top = shape_of(job, "bmnt")
    if name == "target":
        return torch.randint(n, (rows,), generator=generator, device=generator.device)
    if name == "offs":
        return draw_offsets(rows, groups, generator)
    return draw_choices(rows, groups, top, generator)
