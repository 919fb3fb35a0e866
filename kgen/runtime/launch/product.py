"""Describing a product, and choosing its schedule"""

import math
from collections.abc import Callable
from typing import Any

import triton
from torch import Tensor

from kgen.runtime.launch.arguments import (
    _ByPointer,
    _is_transposed,
    _Operand,
    _tma_can_load,
    _tma_can_store,
)
from kgen.runtime.launch.ending import _Ending
from kgen.runtime.launch.machine import _machine
from kgen.runtime.launch.plan import _launch_over, _Plan
from kgen.runtime.planner.costs import _cheapest, _cost
from kgen.runtime.planner.problems import _Problem, _rounded, _Schedule
from kgen.runtime.planner.tiles import _TILES, _Tile


class _Product:
    """a @ b and its ending, while they are planned."""

    def __init__(
        self, ending: _Ending, problem: _Problem, a: Tensor, b: Tensor
    ) -> None:
        self.plan, self.problem = ending.plan, problem
        self.plan.problems.append(problem)
        self.a, self.b = _Operand("a", a), _Operand("b", b)
        self.ends = ending.matrices  # TMA may take these,
        self.arguments = ending.others  # and kernels get these as they are.
        self.tiles: tuple[_Tile, ...] = _TILES
        self.cost: Callable = _cost
        self.realign: Callable = _realign
        self.is_tunable = True
        # Arguments of its own that depend on the tile.
        self.for_tile: Callable[[_Tile], dict] = lambda tile: {}
        # Two thin matrices whose product the K loop adds.
        self.adapter: tuple[_Operand, _Operand] | None = None

    @property
    def layout(self) -> str:
        """N for a row-major operand, and T for a transposed one."""
        return "".join("T" if _is_transposed(x.view) else "N" for x in (self.a, self.b))


def _is_worth_tma(x: Tensor) -> bool:
    """For a result. A matrix of few rows does not repay a descriptor."""
    return x.shape[-2] > (1 if x.dim() == 3 else 64) and _tma_can_store(x)


def _cache_lines(x: Tensor, is_copied: bool) -> str:
    """For an operand whose last axis is K."""
    if max(x.stride()[-2:]) % 32 and not is_copied:
        return "straddled"
    return "across k" if _is_transposed(x) else "along k"


def _problem_of(ending: _Ending, a: Tensor, b: Tensor) -> _Problem:
    sizes = a.shape[-2], b.shape[-1], a.shape[-1]
    if max(sizes) > 2**31 - 2**12:  # A tile's far edge must fit in 32 bits.
        raise RuntimeError(f"a product's size exceeds 2**31 - 2**12 in {sizes}")
    batch, (m, n, k) = _rounded(math.prod(a.shape[:-2]), 1), map(_rounded, sizes)
    copies = tuple(not _tma_can_load(x.mT if _is_transposed(x) else x) for x in (a, b))
    # Triton knows of a stride only whether it is 1 or a multiple of 16.
    aligned = not any(copies) and all(s % 16 < 2 for s in a.stride() + b.stride())
    # If the rows of both straddle cache lines, a copy of the smaller gains a quarter.
    straddle = _cache_lines(a, False) == _cache_lines(b.mT, False) == "straddled"
    if straddle and not any(copies) and max(m, n) >= 4096 and min(m, n) >= 1024:
        copies = m < n, m >= n
    lines = tuple(map(_cache_lines, (a, b.mT), copies))
    out, plan = ending.matrices["out"], ending.plan
    stored = out.itemsize * (1 if _is_worth_tma(out) else 2)  # Pointers take more.
    staged = stored + ending.kept + ending.loaded
    return _Problem(
        plan.gpu, batch, m, n, k, copies, aligned, staged, ending.loaded > 0,
        may_split=not plan.module.is_batch_invariant, lines=lines,
    )  # fmt: skip


def _describe(a: Tensor, b: Tensor, ending: _Ending) -> _Product:
    if ending.plan.module.is_batch_invariant:
        # Which operations the compiler fuses would depend on the tile, and so on M.
        ending.plan.options["enable_fp_fusion"] = False
    product = _Product(ending, _problem_of(ending, a, b), a, b)
    product.arguments["K"] = a.shape[-1]
    return product


def _tuned(product: _Product) -> _Schedule | None:
    tuning = product.plan.module.tuning
    return tuning(product) if tuning and product.is_tunable else None


def _choose(product: _Product, cheapest: Callable = _cheapest) -> _Schedule:
    planned = _tuned(product) or cheapest(product.problem, product.tiles)
    return _machine.choose(product, planned)


def _aligned_copy(plan: _Plan, kernel: Any, operand: _Operand, flip: bool) -> _Operand:
    """Its rows start on cache lines. With `flip`, those are the operand's columns."""
    name, source = operand.mT if flip else operand
    shape = (*source.shape[:-1], triton.cdiv(source.shape[-1], 64) * 64)
    target = f"copy of {name}"
    copy = _Operand(target, plan.allocate(target, shape, source.dtype))
    ends = {"source": _ByPointer(name, source), "target": _ByPointer(*copy)}
    _launch_over(plan, kernel, shape, **ends)
    return copy.mT if flip else copy


def _realign(product: _Product, kernels: Any, operand: _Operand) -> _Operand:
    """Copies an operand so that TMA can read it."""
    return _aligned_copy(
        product.plan, kernels.copy, operand, _is_transposed(operand.view)
    )
