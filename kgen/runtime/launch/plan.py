"""Plans

The first call of a layout is checked and planned. Later ones only run its steps.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from kgen.runtime.launch.arguments import _Argument, _ByPointer
from kgen.runtime.launch.machine import _machine
from kgen.runtime.launch.steps import _Allocate, _CopyRows, _Derive, _Launch, _Step
from kgen.runtime.planner.problems import _Problem, _rounded


class _Module(NamedTuple):
    """What the runtime needs to know of a generated module."""

    function: str
    version: str  # A hash of its code.
    name: str
    file: str
    dtypes: tuple[torch.dtype, ...]
    any_dtype: str = ""  # How to get a module that takes every dtype.
    has_backward: bool = True
    is_batched: bool = False
    is_batch_invariant: bool = False
    tuning: Callable | None = None  # Gives a product's tuned schedule, if it has one.


class _Plan:
    def __init__(self, module: _Module, device: torch.device) -> None:
        self.module, self.device = module, device
        self.gpu = _machine.gpu(module.function, device)
        self.steps: list[_Step] = []
        self.problems: list[_Problem] = []  # What the planner was asked.
        self.options = {"enable_fp_fusion": True}  # For Triton's compiler.
        self.has_copies = False  # Of a product's operands.
        self.replays: Any = None  # If it has them, they run its steps.
        self.aliases: dict[str, Any] = {}  # Where the call's values have other names.

    def allocate(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns a meta tensor, to stand for the one that each call allocates."""
        like = torch.empty(shape, dtype=dtype, device="meta")
        self.steps.append(_Allocate(name, like, _machine.allocator(self.device)))
        return like

    def derive(self, name: str, function: Callable[[dict], Any]) -> None:
        self.steps.append(_Derive(name, function))

    def launch(
        self, kernel: Any, programs: int, options: dict, /, **named: Any
    ) -> _Launch:
        """The kernel takes what it needs of `named`. A tensor there gives the layout of
        the call's tensor of that name, which goes by pointer.
        """
        args = []
        for name in kernel.arg_names:
            value = named[name]
            args.append(_ByPointer(name, value) if isinstance(value, Tensor) else value)
            if isinstance(args[-1], _Argument):
                args[-1].rename(self.aliases)
        launch = _Launch(
            kernel, programs, self.options | options, args, self.device.index
        )
        if programs:
            self.steps.append(launch)
        return launch


def _allocate_zeros(plan: _Plan, name: str, shape: Sequence[int]) -> Tensor:
    """In float32, for atomic adds."""
    like, device = torch.empty(shape, dtype=torch.float32, device="meta"), plan.device

    def make(shape: Sequence[int], strides: Sequence, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    plan.steps.append(_Allocate(name, like, make))
    return like


def _may_approximate(plan: _Plan, dtype: torch.dtype) -> bool:
    """NVIDIA's tanh instruction is accurate enough for a half-precision result."""
    return plan.gpu.arch.startswith("sm_") and dtype != torch.float32


def _as_matrix(
    plan: _Plan, name: str, x: Tensor | None, shape: Sequence[int], form: str = "full"
) -> Any:
    """x as kernels read it beside a result of `shape`: as a row, a column or in full.

    Leading dimensions that are no batch become rows, which may take a copy.
    """
    if x is None:
        return None
    if plan.module.is_batched or len(shape) == 2:
        return _in_form(x.expand(shape), form)
    width = x.shape[-1] if x.dim() else 1
    wide, rows = (*shape[:-1], width), (math.prod(shape[:-1]), width)
    view = x.expand(wide).reshape(rows)
    if view.untyped_storage() is not x.untyped_storage():
        plan.steps.append(_CopyRows(name, wide))
    return _in_form(view.expand(rows[0], shape[-1]), form)


def _in_form(matrix: Tensor, form: str) -> Tensor:
    """A "row" has one value for each row, and a "column" one for each column."""
    if form == "row":
        return matrix[..., :1]
    return matrix[..., :1, :] if form == "column" else matrix


def _elementwise_block(width: int) -> tuple[int, int]:
    """What one program of an elementwise kernel takes: 8192 values."""
    cols = min(max(triton.next_power_of_2(width), 16), 128)
    return 8192 // cols, cols


def _launch_over(
    plan: _Plan, kernel: Any, shape: Sequence[int], /, **named: Any
) -> None:
    """Launches an elementwise kernel over `shape`. Masks cut off the extra rows."""
    batch, m, n = shape[:-2], _rounded(shape[-2]), shape[-1]
    rows, cols = _elementwise_block(n)
    programs = math.prod(batch) * triton.cdiv(m, rows) * triton.cdiv(n, cols)
    plan.launch(kernel, programs, {"num_warps": 8}, M=m, N=n, BM=rows, BN=cols, **named)
