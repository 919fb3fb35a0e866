"""One decision for each call

A checkpoint runs its calls again in backward, and they must save the same tensors as
the first time. Anything may have changed by then, so each decision is kept with the
checkpoint, and the second run repeats it.
"""

import inspect
from collections import Counter
from typing import Any

import torch

from kgen.runtime.swap.calls import _NOT_YET, _Swap


def _closed_over(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function)
    cells = zip(function.__code__.co_freevars, function.__closure__, strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _repeatable(swap: _Swap, module: Any, reason: str | None) -> str | None:
    """`reason` in a first run, and the first run's reason in a second. None fuses."""
    if torch.compiler.is_compiling():  # The compiler traces a checkpoint only once.
        return reason
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if not hooks or getattr(hooks[0], "__module__", "") != "torch.utils.checkpoint":
        return reason

    # torch has no other handle on the current checkpoint than the hook that it set.
    pack = hooks[0]
    variables = _closed_over(pack)
    if "frame" in variables:
        checkpoint = variables["frame"]
        decisions = vars(checkpoint).setdefault("_swap_decisions", {})
        decisions.setdefault(module, []).append(reason)
        swap.checkpoints.add(checkpoint)
        return reason

    checkpoint = variables["target_frame_ref"]()
    decided = vars(checkpoint).get("_swap_decisions", {}).get(module, [])
    turns = vars(pack).setdefault("_swap_turns", Counter())  # Each run has a new hook.
    turn = turns[module]
    turns[module] += 1
    return decided[turn] if turn < len(decided) else _NOT_YET
