"""The launches of grouped products with a thin side"""

from typing import Any

import triton
from torch import Tensor

from kgen.runtime.kernels.thin_groups import _thin_rows_kernel, _thin_sums_kernel
from kgen.runtime.launch.arguments import _Argument
from kgen.runtime.launch.plan import _Module, _Plan
from kgen.runtime.launch.running import _run_plan
from kgen.runtime.planner.problems import _rounded

# A thin side that is a multiple of this lets pointers load 16 bytes at a time.
_THIN_GRAIN = 16


def _thin_tile(a: Tensor, width: int) -> dict[str, int]:
    """Each step takes a cache line from each of the tile's rows."""
    cols = min(max(triton.next_power_of_2(width), _THIN_GRAIN), 64)
    return {"BM": 256 // a.itemsize, "BN": cols, "BK": 128 // a.itemsize}


def _plan_thin_rows(
    a: Tensor, b: Tensor, offs: Tensor, sources: Any, slots: Any, out: Tensor,
    module: _Module,
) -> _Plan:  # fmt: skip
    plan, (rows, width) = _Plan(module, a.device), out.shape
    tile = _thin_tile(a, width)
    entries = _rounded(rows) // tile["BM"] + len(offs) if rows and len(offs) else 0
    plan.launch(
        _thin_rows_kernel, entries * triton.cdiv(width, tile["BN"]), {}, a=a, b=b,
        offs=offs[None], sources=sources, slots=slots, out=out,
        scaling=_Argument("scaling"), G=len(offs), K=a.shape[1], **tile,
    )  # fmt: skip
    return plan


def _thin_rows(
    module: _Module, a: Tensor, b: Tensor, offs: Tensor, out: Tensor,
    sources: Tensor | None, slots: Tensor | None = None, scaling: float = 1.0,
) -> Tensor:  # fmt: skip
    """Sorted row i is a[sources[i]], and its product goes to out[slots[i]]."""
    tensors = {"a": a, "b": b, "offs": offs, "sources": sources, "slots": slots}
    _run_plan(_plan_thin_rows, tensors | {"out": out}, (module,), {"scaling": scaling})
    return out


def _plan_thin_sums(
    a: Tensor, b: Tensor, offs: Tensor, sources: Any, out: Tensor, module: _Module
) -> _Plan:
    plan, (groups, height, width) = _Plan(module, a.device), out.shape
    tile = _thin_tile(a, width)
    tiles = triton.cdiv(height, tile["BM"]) * triton.cdiv(width, tile["BN"])
    plan.launch(
        _thin_sums_kernel, groups * tiles, {}, a=a, b=b, offs=offs[None],
        sources=sources, out=out, **tile,
    )  # fmt: skip
    return plan


def _thin_sums(
    module: _Module, a: Tensor, b: Tensor, offs: Tensor, out: Tensor,
    sources: Tensor | None,
) -> None:  # fmt: skip
    """Sorted row i is a[sources[i]] and b[i]. A group with no rows gets zeros."""
    tensors = {"a": a, "b": b, "offs": offs, "sources": sources, "out": out}
    _run_plan(_plan_thin_sums, tensors, (module,), {})
