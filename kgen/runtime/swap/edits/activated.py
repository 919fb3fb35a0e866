"""A product and its activation, where a forward spells them out"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kgen.runtime.swap.blocks.gathering import _layer_flaw
from kgen.runtime.swap.calls import _FEW_ROWS, _has_few_rows, _obstacle
from kgen.runtime.swap.edits.functions import _probe_activation, _probed
from kgen.runtime.swap.edits.serving import _Serving
from kgen.runtime.swap.sites.mlp import _rows_for_one_activation
from kgen.runtime.swap.tracing import _OTHER_ACTIVATION

_OTHER_PRODUCT = "its product is no plain layer with a bias for each column"
_MATRIX_PRODUCTS = torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__


def _as_linear(product: Any, args: tuple, kwargs: dict) -> tuple | None:
    """The input, the weight and the bias with which F.linear gives the same."""
    operands: Any
    if isinstance(product, nn.Module):
        if len(args) != 1 or kwargs or _layer_flaw(product):
            return None
        operands = args[0], product.weight, product.bias
    elif product is F.linear and kwargs.keys() <= {"bias"} and len(args) >= 2:
        operands = (*args, kwargs.get("bias"))[:3]
    elif kwargs or not all(isinstance(x, Tensor) for x in args):
        return None
    elif product is torch.addmm and [x.dim() for x in args] == [1, 2, 2]:
        operands = args[1], args[2].T, args[0]
    elif product in _MATRIX_PRODUCTS and len(args) == 2 and args[1].dim() == 2:
        operands = args[0], args[1].T, None
    else:
        return None
    x, weight, bias = operands
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)) or x.is_nested:
        return None
    fits = weight.dim() == 2 and x.shape[-1:] == weight.shape[1:]
    return (
        operands if fits and (bias is None or bias.shape == weight.shape[:1]) else None
    )


def _run_activated(
    serving: _Serving, product: Any, activation: Callable, args: tuple, kwargs: dict
) -> Any:
    name, operands = _probed(activation, _probe_activation), None
    kind = f"linear_{name}" if name else "linear"
    reason: str | None
    if name is None:
        reason = _OTHER_ACTIVATION
    elif (operands := _as_linear(product, args, kwargs)) is None:
        reason = _OTHER_PRODUCT
    else:
        x = operands[0]
        limit = serving.limit(_rows_for_one_activation(max(x.shape[-1], 1)))
        reason = _FEW_ROWS if _has_few_rows(x, limit) else serving.lacks(kind)
        reason = reason or _obstacle(serving.swap.dtypes, *operands)
    if serving.decide(product, kind, reason) or operands is None:
        return activation(product(*args, **kwargs))
    return serving.swap.kernels[kind](*operands)
