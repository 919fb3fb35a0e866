"""Checking the arguments of a loss"""

import math
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.launch.plan import _Module
from kgen.runtime.launch.private import _private
from kgen.runtime.torch_ops.checks import (
    _FLOATS,
    _expect,
    _expect_own_dtype,
    _expect_shape,
)

_assert_on_gpu = _private("_assert_async")


def _check_loss(
    module: _Module, input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor,
    class_weight: Tensor | None,
) -> None:  # fmt: skip
    function, classes, device = module.function, weight.shape[:-1], input.device
    if not classes or 0 in classes or input.shape[-1:] != weight.shape[-1:]:
        wanted = "input and linear_weight must be (..., K) and (N, K) with N > 0"
        got = f"got {tuple(input.shape)} and {tuple(weight.shape)}"
        raise RuntimeError(f"{function}: {wanted}, {got}")
    _expect_own_dtype(module, "input", input)
    _expect(f"{function}: linear_weight", weight, (input.dtype,), device)
    if bias is not None:
        label = f"{function}: linear_bias"
        _expect(label, bias, (input.dtype, torch.float32), device)
        _expect_shape(label, bias, classes)
    if class_weight is not None:
        label = f"{function}: weight"
        _expect(label, class_weight, (*_FLOATS, torch.float64), device)
        _expect_shape(label, class_weight, classes[:1])

    if target.is_floating_point():
        label, each = f"{function}: as probabilities, target", classes
        _expect(label, target, (*_FLOATS, torch.float64), device)
    else:
        label, each = f"{function}: target", classes[1:]
        _expect(label, target, (torch.int64, torch.uint8), device)
    tokens: tuple = input.shape[:-1]
    if len(tokens) > 1 and target.dim() == 1 + len(each):  # It is flat.
        tokens = (math.prod(tokens),)
    _expect_shape(label, target, (*tokens, *each))


def _check_log_probs(
    module: _Module, input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor,
    temperature: float,
) -> None:  # fmt: skip
    function = module.function
    # float32 must hold the number of each word.
    if weight.dim() != 2 or weight.shape[0] > 2**24:
        wanted = "linear_weight must be (N, K) with N at most 2**24"
        raise RuntimeError(f"{function}: {wanted}, got {tuple(weight.shape)}")
    _expect(f"{function}: target", target, (torch.int64,), input.device)
    _check_loss(module, input, weight, bias, target, None)
    if not 0 < temperature < math.inf:
        raise ValueError(f"{function}: temperature must be above 0, got {temperature}")


def _check_loss_options(function: str, own: Any, options: Any) -> None:
    """`own` are the call's _LossOptions, and `options` is torch's argument."""
    _, smoothing, ignore_index, reduction, max_scratch, *_ = own

    def refuse(name: str, wanted: str, got: Any) -> None:
        raise ValueError(f"{function}: {name} must be {wanted}, got {got!r}")

    if not 0 <= smoothing <= 1:
        refuse("label_smoothing", "from 0 to 1", smoothing)
    if reduction not in ("mean", "sum", "none"):
        refuse("reduction", "mean, sum or none", reduction)
    if not isinstance(ignore_index, int):
        refuse("ignore_index", "an int or None", ignore_index)
    if not isinstance(max_scratch, int) or max_scratch < 1:
        refuse("max_scratch", "an int from 1 up", max_scratch)
    # They say how torch takes chunks, which max_scratch does here.
    if options is not None and type(options).__name__ != "LinearCrossEntropyOptions":
        refuse("options", "None or torch's LinearCrossEntropyOptions", options)


def _expect_words(
    function: str, target: Tensor, ignored: Tensor, vocabulary: int
) -> None:
    """As in torch, a GPU checks by itself, so the host need not wait for it."""
    fine = ignored | (target.clamp(0, vocabulary - 1) == target)
    wanted = f"{function}: a target must be ignore_index, or 0 to {vocabulary - 1}"
    if target.is_cuda:
        _assert_on_gpu(fine.all(), wanted)
    elif target.is_cpu and not fine.all():
        raise IndexError(f"{wanted}. Target {int(target[~fine][0])} is out of bounds")
