"""Whether a call trains"""

import torch
from torch import _C, Tensor


def _needs_gradient(*tensors: Tensor | None) -> bool:
    for x in tensors if torch.is_grad_enabled() else ():
        if x is not None and x.requires_grad:
            return torch.compiler.is_compiling() or not torch.is_inference_mode_enabled()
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


def _kept_nothing(function: str) -> RuntimeError:
    """A trace without gradients fixes the choice to keep nothing for backward."""
    return RuntimeError(
        f"{function} was traced without gradients. "
        "To train it, export it again with inputs that require them."
    )


def _has_no_backward(function: str) -> RuntimeError:
    return RuntimeError(
        f"{function} was emitted with --no-backward, but an input needs a "
        "gradient. Call it under torch.no_grad(), or emit it without that flag."
    )
