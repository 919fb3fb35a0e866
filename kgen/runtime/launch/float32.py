"""Planning a product in float32"""

import math

import torch
import triton
from torch import Tensor

from kgen.runtime.launch.arguments import (
    _ByPointer,
    _is_transposed,
    _Operand,
    _tma_can_load,
)
from kgen.runtime.launch.plan import _launch_over
from kgen.runtime.launch.product import _Product
from kgen.runtime.launch.tiling import _Kernels
from kgen.runtime.planner.problems import _Problem
from kgen.runtime.planner.tiles import _FLOAT32_TILES, _TF32_TILES

_MOST_PADDING = 17 / 16  # Of a copy, over what its operand holds.


def _in_float32(problem: _Problem, tf32: bool) -> _Problem:
    """Picks the arithmetic."""
    if tf32 and not problem.gpu.is_amd:
        return problem._replace(math="tf32", itemsize=4, passes=2)
    if problem.gpu.card.prefers_tma:  # Only there do six passes pay.
        return problem._replace(math="planes", itemsize=6, passes=6)
    return problem._replace(math="ieee", itemsize=4, passes=16)


def _use_float32(product: _Product, tf32: bool) -> None:
    """If the operands are in float32, changes the product's tiles and its copies."""
    a, b = product.a, product.b
    product.arguments |= {"raw_a": None, "raw_b": None}
    if a.view.dtype != torch.float32:
        return
    problem, tiles = _in_float32(product.problem, tf32), _FLOAT32_TILES
    if problem.math == "tf32":  # It is fast only along K.
        copies = not _tma_can_load(a.view), not _tma_can_load(b.view.mT)
        problem, tiles = problem._replace(copies=copies), _TF32_TILES
    elif problem.math == "planes":
        problem = problem._replace(copies=(True, True))
        product.arguments |= {"raw_a": _ByPointer(*a), "raw_b": _ByPointer(*b)}

    # Padding, or a stride of 0, could make the copies many times their operands' size.
    held = _values_held(a.view) + _values_held(b.view)
    copied = [
        x for x, is_copied in zip((a, b), problem.copies, strict=True) if is_copied
    ]
    if sum(math.prod(_copy_shape(problem, x)) for x in copied) > held * _MOST_PADDING:
        tiles = tuple(tile for tile in tiles if not tile.tma)
    product.problem, product.tiles, product.realign = problem, tiles, _realign_float32


def _values_held(x: Tensor) -> int:
    steps = zip(x.shape, x.stride(), strict=True)
    return min(x.numel(), 1 + sum((size - 1) * step for size, step in steps))


def _is_copied_flipped(problem: _Problem, operand: _Operand) -> bool:
    if problem.math == "tf32":
        return operand.name == "b"
    return _is_transposed(operand.view)


def _copy_shape(problem: _Problem, operand: _Operand) -> tuple[int, ...]:
    x = operand.view.mT if _is_copied_flipped(problem, operand) else operand.view
    *batch, rows, width = x.shape
    if batch and x.stride(0) == 0:  # It is expanded, and so is copied once.
        batch = [1]
    lines, least = triton.cdiv(width, 64) * 64, triton.cdiv(width, 8) * 8
    return *batch, rows, lines if lines <= width * _MOST_PADDING else least


def _realign_float32(
    product: _Product, kernels: _Kernels, operand: _Operand
) -> _Operand:
    """Copies an operand for TMA, whole or as three planes for each of its matrices."""
    plan, problem, name = product.plan, product.problem, f"copy of {operand.name}"
    flip, shape = _is_copied_flipped(problem, operand), _copy_shape(problem, operand)
    if problem.math == "planes":
        planes = 3 * math.prod(shape[:-2]), *shape[-2:]
        kernel, view = kernels.planes, plan.allocate(name, planes, torch.bfloat16)
    else:
        kernel, view = kernels.copy, plan.allocate(name, shape, torch.float32)
        view = view.expand(*operand.view.shape[:-2], -1, -1)
    source, copy = operand.mT if flip else operand, _Operand(name, view)
    _launch_over(
        plan, kernel, shape, source=_ByPointer(*source), target=_ByPointer(*copy)
    )
    return copy.mT if flip else copy
