"""Whether a call trains"""

from typing import Any

import torch
from torch import _C, Tensor

from kgen.runtime.launch.plan import _Module


def _needs_gradient(*tensors: Tensor | None) -> bool:
    for x in tensors if torch.is_grad_enabled() else ():
        if x is not None and x.requires_grad:
            is_compiling = torch.compiler.is_compiling()
            return is_compiling or not torch.is_inference_mode_enabled()
    return False


def _may_train(*tensors: Tensor | None) -> bool:
    if _C._are_functorch_transforms_active():  # vmap hides requires_grad.
        return torch.is_grad_enabled()
    return _needs_gradient(*tensors)


def _lacks(function: str, derivative: str) -> NotImplementedError:
    return NotImplementedError(
        f"{function} has no {derivative} derivative. Use torch's own ops for that "
        "call. If swap put it in a model, call report.undo() on swap's report first"
    )


def _refuse_training(module: _Module, *_: Any) -> None:
    if module.has_backward:  # Such a trace fixes the choice to keep nothing for it.
        raise RuntimeError(
            f"{module.function} was traced without gradients. "
            "To train it, export it again with inputs that require them."
        )
    raise RuntimeError(
        f"{module.function} was emitted with --no-backward, but an input needs a "
        "gradient. Call it under torch.no_grad(), or emit it without that flag."
    )
