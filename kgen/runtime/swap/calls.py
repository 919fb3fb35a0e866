"""What every call is checked for, and the counts of calls"""

import math
import os
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# These reasons to step aside are expected, so they raise no warning.
_FEW_ROWS = "too few rows to gain"
_NO_LABELS = "the model was given no labels"
_LOGITS_WANTED = "the caller keeps the logits"
_ADAPTED = "its layers have adapters, which are fused instead"
_EXPORTED = "an exported model holds only torch's ops"
_UNDONE = "the swap was undone"
_NOT_YET = "its checkpoint was made before the swap"
_LEFT_TO_COMPILE = "torch.compile fuses it"
_MIXED_DTYPES = "its tensors differ in dtype"
_OTHER_FORMAT = "its weights are stored in another format"
_EXPECTED = (
    _FEW_ROWS, _NO_LABELS, _LOGITS_WANTED, _ADAPTED, _EXPORTED, _NOT_YET,
    _LEFT_TO_COMPILE, _MIXED_DTYPES,
)  # fmt: skip

_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # Kernels then take the CPU.
_CASTABLE = torch.float32, torch.float16, torch.bfloat16


def _untraced(function: Callable) -> Callable:
    """torch.compile then runs it as it traces. Its own decorator imports Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def _counter(counts: dict) -> Callable[[str, str | None], None]:
    @_untraced
    def count(kind: str, reason: str | None) -> None:
        """Notes a fused call, or the reason why one stepped aside."""
        outcome = kind, reason
        counts[outcome] = calls = counts.get(outcome, 0) + 1
        if calls == 1 and reason and reason not in _EXPECTED:
            warnings.warn(f"swap: {kind} stepped aside: {reason}", stacklevel=2)

    return count


class _Swap:
    """What the sites of one call of `swap` have in common."""

    def __init__(self, kernels: dict[str, Any], dtypes: Sequence[torch.dtype]) -> None:
        self.kernels, self.dtypes = kernels, tuple(dtypes)
        self.math: Any = None  # An _EightBits, after `kgen adopt --math`.
        self.is_undone = False
        self.classes: dict[tuple, type] = {}  # Like layers share one, and so a graph.
        self.modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.examined: Any = weakref.WeakKeyDictionary()  # What is known of blocks,
        self.chains: dict[tuple, bool] = {}  # and of backbones.
        self.rows: Counter[str] = Counter()  # Of batches with a mask: all, left out.
        self.pads_kept: Counter[str] = Counter()  # The other such batches, by reason.
        self.notes: set[str] = set()  # For the report.
        self.counts: dict[tuple[str, str | None], int] = {}  # By kind and reason.
        self.count = _counter(self.counts)


def _has_few_rows(x: Any, min_rows: int) -> bool:
    """A dynamic size gives no bool, so it counts as enough and gets no new guard."""
    try:
        shape = x.shape
        return (math.prod(shape) // shape[-1] < min_rows) is True
    except (AttributeError, IndexError, RuntimeError, ValueError, ZeroDivisionError):
        return False  # It has no rows. Asking first would slow each decoding step.


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu"
    is_cast = torch.is_autocast_enabled(device) and x.dtype in _CASTABLE
    return torch.get_autocast_dtype(device) if is_cast else None


def _obstacle(
    dtypes: tuple, x: Any, *weights: Tensor | None, adapters: Sequence[Tensor] = ()
) -> str | None:
    """Why no kernel of these dtypes can take these tensors. It rounds `adapters`."""
    if not isinstance(x, Tensor):
        return "its input is no tensor"
    # In torch 2.11, is_exporting() is true under torch.compile too.
    if torch.compiler._is_exporting_flag or torch.jit.is_tracing():
        return _EXPORTED
    if not (x.is_cuda or (_INTERPRETED and x.is_cpu)):
        return f"its tensors are on the {x.device.type}"
    device, cast = x.device, _autocast_dtype(x)
    if (cast or x.dtype) not in dtypes:
        return f"it runs in {cast or x.dtype}, which was not adopted"
    allowed = _CASTABLE if cast else (x.dtype,)
    for each in x, *weights, *adapters:
        if each is None:
            continue
        if type(each) not in (Tensor, nn.Parameter):
            return f"a tensor is a {type(each).__name__}"
        if each.is_nested or each.layout != torch.strided:
            return "a tensor is nested or sparse"
        if each.device != device:
            return "its tensors are on several devices"
        if each.dtype not in allowed:
            if each.dtype is torch.float32 and any(each is y for y in adapters):
                continue
            return f"a weight is {each.dtype}, and autocast does not cast it"
    return _interception()


def _interception() -> str | None:
    """What changes torch's own ops, and would miss a kernel."""
    is_dual = torch.autograd.forward_ad._current_level >= 0
    if is_dual or torch._C._are_functorch_transforms_active():
        return "torch.func or forward-mode differentiation is on"
    if F.linear is not torch._C._nn.linear:
        return "F.linear was replaced"
    for depth in range(torch._C._len_torch_function_stack()):
        mode = type(torch._C._get_function_stack_at(depth))
        if not mode.__module__.startswith("torch."):  # As a default device's is.
            return f"the mode {mode.__name__} is on"
    return None
