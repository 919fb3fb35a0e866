"""One decision for each call

A checkpoint runs its calls again in backward, and they must save the same tensors as
the first time. Anything may have changed by then, so each decision is kept with the
checkpoint, and the second run repeats it.
"""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from kgen.runtime.swap.calls import _NOT_YET

_CHECKPOINTS: weakref.WeakSet = weakref.WeakSet()  # Each lives until its backward.


def _decisions(checkpoint: Any) -> dict[Any, list[str | None]]:
    """For each module, why each of its calls stepped aside. None for a fused one."""
    return vars(checkpoint).setdefault("_swap_decisions", defaultdict(list))


def _first_run(checkpoint: Any) -> Callable:
    _CHECKPOINTS.add(checkpoint)
    decisions = _decisions(checkpoint)

    def note(module: Any, reason: str | None) -> str | None:
        decisions[module].append(reason)
        return reason

    return note


def _second_run(checkpoint: Any) -> Callable:
    left = {module: iter(reasons) for module, reasons in _decisions(checkpoint).items()}

    def repeat(module: Any, _: str | None) -> str | None:
        return next(left[module], _NOT_YET) if module in left else _NOT_YET

    return repeat


def _run_of(hook: Any) -> Callable:
    """torch has no other handle on the current checkpoint than the hook that it set."""
    function = inspect.unwrap(hook)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
    if "frame" in cells:
        return _first_run(cells["frame"].cell_contents)
    return _second_run(cells["target_frame_ref"].cell_contents())


def _repeatable(module: Any, reason: str | None) -> str | None:
    """`reason` in a first run, and the first run's reason in a second."""
    if torch.compiler.is_dynamo_compiling():  # It traces a checkpoint only once.
        return reason
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if not hooks or getattr(hooks[0], "__module__", "") != "torch.utils.checkpoint":
        return reason
    hook: Any = hooks[0]  # Each run has a new one.
    if not hasattr(hook, "swap_run"):
        hook.swap_run = _run_of(hook)
    return hook.swap_run(module, reason)


def _pending_checkpoint(modules: Iterable[Any]) -> Any:
    """A checkpoint that may yet call one of these modules again, or None."""
    pending = (x for x in _CHECKPOINTS if not _decisions(x).keys().isdisjoint(modules))
    return next(pending, None)
