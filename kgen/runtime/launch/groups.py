"""The launches of a product whose rows lie in groups

The host never reads a group's size. It plans for groups of the mean size, and leaves
room for the most tiles that any sizes could need.
"""

from typing import Any

import torch
import triton
from torch import Tensor

from kgen.runtime.kernels.groups import _table_kernel
from kgen.runtime.launch.arguments import (
    _Argument,
    _ByPointer,
    _ByTma,
    _in_blocks,
    _is_transposed,
    _Operand,
    _tma_can_load,
    _tma_can_store,
)
from kgen.runtime.launch.ending import _Ending
from kgen.runtime.launch.float32 import _in_float32
from kgen.runtime.launch.plan import _Plan
from kgen.runtime.launch.product import _problem_of, _Product
from kgen.runtime.launch.tiling import _tile_constants
from kgen.runtime.planner.problems import _coarse, _GroupedProblem
from kgen.runtime.planner.tiles import _FLOAT32_TILES, _GROUP_TILES, _Tile


def _in_rows(x: Tensor) -> Tensor:
    """TMA can cut only rows short, and pointers are slow across them."""
    return x if x.stride(1) == 1 and x.stride(0) else x.contiguous()


def _by_groups(name: str, x: Tensor, rows: int, cols: int) -> _Argument:
    """A descriptor whose last row a kernel can choose, so that TMA stops at a group.

    TMA clips only at a descriptor's bounds, and only the GPU knows a group's end. So
    the rows are bounded at _END, and two more axes move the address: coordinates
    (_END, end) add 2**30 * (2**34 - step) + end * step, which in 64 bits is
    (end - _END) * step. Row _END - 1 is then the group's last.
    """
    shape, step = [2**31 - 1, 2**31 - 1, 2**30, x.shape[1]], x.stride(0)
    return _ByTma(name, shape, (2**34 - step, step, step, 1), [1, 1, rows, cols])


class _Groups:
    """A grouped product, while it is planned. A `b` of two dimensions has groups of
    rows too, and each group's product is then summed along them.
    """

    def __init__(self, plan: _Plan, a: Tensor, b: Tensor, offs: Tensor, rows: int):
        if rows > 2**30:
            function = plan.module.function
            raise RuntimeError(f"{function}: {rows} rows exceed the limit, 2**30")
        self.plan, self.a, self.b, self.offs, self.rows = plan, a, b, offs, rows
        self.along_k = b.dim() == 2
        self.m, self.n = a.shape[1], b.shape[-1]

    @property
    def is_empty(self) -> bool:
        return not self.n or not (
            self.m * len(self.offs) if self.along_k else self.rows
        )

    def describe(self, ends: dict[str, Any], itemsize: int) -> _Product:
        """`ends` are the matrices that TMA may take, of `itemsize` bytes a value."""
        rows = _coarse(self.rows)
        groups = max(min(_coarse(len(self.offs), 1), rows), 1)

        def of_mean_size(x: Tensor) -> Tensor:
            shape = groups, triton.cdiv(rows, groups), x.shape[1]
            strides = 0, *x.stride()
            return torch.empty_strided(shape, strides, dtype=x.dtype, device="meta")

        a, b = of_mean_size(self.a), self.b
        if self.along_k:
            a, b = a.mT, of_mean_size(b)
        rows_of_b = self.b.mT if not self.along_k and _is_transposed(b) else self.b
        copies = tuple(not (len(x) and _tma_can_load(x)) for x in (self.a, rows_of_b))
        # A store by pointers takes twice the shared memory.
        by_tma = any(x is not None and _tma_can_store(x) for x in ends.values())
        stored = itemsize * (1 if by_tma else 2)

        ending = _Ending(self.plan, self.a)
        problem = _problem_of(ending, a, b)._replace(
            copies=copies, epilogue_bytes=stored
        )
        product = _Product(ending, _GroupedProblem(*problem), a, b)
        product.tiles, product.ends = _GROUP_TILES, ends
        return product

    def operands(self, tile: _Tile) -> dict[str, _Argument]:
        a, b = self.a, self.b
        if not tile.tma:
            return {"left": _ByPointer("a", a), "right": _ByPointer("b", b)}
        if self.along_k:
            left = _by_groups("a", a, tile.k, tile.m)
            return {"left": left, "right": _by_groups("b", b, tile.k, tile.n)}
        right = _in_blocks(_Operand("b", b), tile.k, tile.n, tma=True)
        return {"left": _by_groups("a", a, tile.m, tile.k), "right": right}

    def launch(self, product: _Product, tile: _Tile, kernel: Any, **own: Any) -> None:
        """`own` are the kernel's further arguments, and any that replace the usual."""
        plan, groups, card = self.plan, len(self.offs), self.plan.gpu.card
        named: dict[str, Any] = {"M": self.m, "N": self.n, "K": self.m, "blank": None}
        named |= {"WIDTH": tile.n, "STRIP": product.problem.strip(tile)}
        named |= self.operands(tile) | {
            "table": _Argument("table"),
            "PDL": card.has_pdl,
        }
        named |= own
        for name, x in product.ends.items():
            if x is None or not (tile.tma and _tma_can_store(x)):
                named[name] = x
            elif self.along_k:
                named[name] = _in_blocks(
                    _Operand(name, x), tile.m, named["STRIP"], True
                )
            else:
                named[name] = _by_groups(name, x, tile.m, named["STRIP"])

        if self.along_k:
            entries, entry_rows = groups, 0
            tiles = entries * triton.cdiv(self.m, tile.m)
        else:
            rows = _coarse(self.rows)
            entries = min(rows, rows // tile.m + groups) + 1
            entry_rows, tiles = tile.m, entries
        plan.allocate("table", (1 + 3 * entries,), torch.int32)
        table = {"offs": self.offs[None], "G": groups, "rows": self.rows}
        options = dict(card.options, num_warps=1)
        plan.launch(_table_kernel, entries, options, ROWS=entry_rows, **table, **named)

        tiles *= triton.cdiv(named["N"], named["WIDTH"])
        programs = min(tiles, plan.gpu.sms * tile.per_sm) if tile.persistent else tiles
        left_t = tile.tma and self.along_k
        right_t = tile.tma and not self.along_k and _is_transposed(self.b)
        named["TILE"] = _tile_constants(product, tile, left_t, right_t)
        options = dict(card.options, num_warps=tile.warps, num_stages=tile.stages)
        plan.launch(kernel, programs, options, **named)


def _use_float32_in_groups(product: _Product, tf32: bool) -> None:
    """Pointers read such operands, so that none is copied."""
    if product.a.view.dtype == torch.float32:
        problem = _in_float32(product.problem, tf32)
        product.problem = problem._replace(itemsize=4, copies=(True, True))
        product.tiles = tuple(tile for tile in _FLOAT32_TILES if not tile.tma)
