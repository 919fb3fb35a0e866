"""The head of TRL's trainers

They give a model a forward that ends in TRL's own function for log-probabilities,
which it finds as a global. A copy of it with other globals changes no other model.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from types import MethodType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from kgen.runtime.swap.blocks.trace import _with_globals
from kgen.runtime.swap.calls import _obstacle, _Swap
from kgen.runtime.swap.layers import (
    _is_defined_in,
    _is_swapped,
    _own_forward,
    _Unfit,
    _variable,
)
from kgen.runtime.swap.padding import _WithoutPads
from kgen.runtime.swap.sites.loss import _SCRATCH_OF_A_FROZEN_HEAD, _SMOOTHED
from kgen.runtime.swap.view import _View

_TRL_FUNCTION = "_ChunkedLogProbFunction"
_TRL_ARGUMENTS = (
    "hidden", "weight", "bias", "targets", "temperature", "chunk_size",
    "final_logit_softcapping", "logit_scale", "outputs", "support_ids", "score_ids",
    "vocab_size",
)  # fmt: skip
_TRL_OUTPUTS = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"


def _is_trls_forward(function: Any) -> bool:
    is_theirs = _is_defined_in(function, "trl.trainer.utils")
    return is_theirs and _TRL_FUNCTION in function.__code__.co_names


def _trls_forward(model: Any) -> tuple[Any, Any]:
    """That forward or what stands for it, and any wrapper that calls it."""
    wrapper, function = None, getattr(vars(model).get("forward"), "__func__", None)
    while function is not None:
        is_ours = getattr(function, "in_place_of_trls", None) is function  # No wrapper.
        if is_ours or _is_trls_forward(function):
            return function, wrapper
        wrapper, function = function, getattr(function, "__wrapped__", None)
    return None, None


def _expect_usual_function(function: Any) -> None:
    """It must take the known arguments, and compute on a probe what the kernels do."""
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    with contextlib.suppress(Exception), torch.device("cpu"), torch.no_grad():
        hidden, weight, bias = random(6, 8), random(12, 8), random(12)
        x = 3 * torch.tanh(0.5 * F.linear(hidden, weight, bias)[:, :10] / 3) / 0.7
        logs, targets = x.log_softmax(1), x.argmax(1) + torch.arange(6) % 2
        targets %= 10
        wanted = (
            logs.gather(1, targets[:, None])[:, 0],
            -(logs.exp() * logs).sum(1),
            (2 * logs).logsumexp(1),
            x.mean(1),
            x.argmax(1) == targets,
        )
        options = 0.7, 8, 3.0, 0.5, _TRL_OUTPUTS, None, None, 10
        *found, scores = function.apply(hidden, weight, bias, targets, *options)
        names = tuple(inspect.signature(function.forward).parameters)[1:]
        pairs = zip(found, wanted, strict=True)
        agrees = all(torch.allclose(*pair, atol=1e-4) for pair in pairs)
        if agrees and scores is None and names == _TRL_ARGUMENTS:
            return
    raise _Unfit("this version of TRL computes its log-probabilities in another way")


class _TrlHead:
    def __init__(self, model: Any) -> None:
        """Changes nothing. Raises _Unfit."""
        self.current, self.wrapper = _trls_forward(model)
        self.forward = getattr(self.current, "trls", self.current)
        self.function = self.forward.__globals__[_TRL_FUNCTION]
        _expect_usual_function(self.function)
        is_capped = _variable(self.forward, "final_logit_softcapping") is not None
        self.kind = "capped_log_probs" if is_capped else "log_probs"
        if self.wrapper is not None and not self.cells():
            raise _Unfit("its forward has a wrapper")

    def cells(self) -> list[Any]:
        """Where the wrapper holds the forward."""
        cells = getattr(self.wrapper, "__closure__", None) or ()
        return [cell for cell in cells if cell.cell_contents is self.current]

    def install(self, model: Any, swap: _Swap) -> None:
        def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
            return self.call(swap, model, args, kwargs)

        signature = inspect.signature(self.forward)
        vars(forward).update(
            in_place_of_trls=forward, trls=self.forward, __signature__=signature
        )
        for cell in self.cells():
            cell.cell_contents = self.wrapper.__wrapped__ = forward
        if self.wrapper is None:
            model.forward = MethodType(forward, model)

    def call(self, swap: _Swap, model: Any, args: tuple, kwargs: dict) -> Any:
        if swap.is_undone or torch.compiler.is_dynamo_compiling():
            return self.forward(model, *args, **kwargs)
        if not kwargs.get("fused_lm_head"):
            if _SMOOTHED.get() and self.passes_over_the_loss(model):
                return type(model).forward(model, *args, **kwargs)
            return self.forward(model, *args, **kwargs)
        if self.forward.__globals__[_TRL_FUNCTION] is not self.function:
            swap.count(self.kind, "TRL's function was replaced")
            return self.forward(model, *args, **kwargs)

        labels = kwargs.get("shift_labels")
        if labels is None:
            labels = F.pad(kwargs["labels"][:, 1:], (0, 1), value=-100)
        backbone = _WithoutPads(swap, model.base_model, labels != -100)
        ours = SimpleNamespace(apply=functools.partial(self.log_probs, swap))
        forward = _with_globals(self.forward, {_TRL_FUNCTION: ours})
        return forward(_View(model, {"base_model": backbone}), *args, **kwargs)

    def passes_over_the_loss(self, model: Any) -> bool:
        """TRL holds on to the forward that the model had before the swap."""
        held = getattr(_variable(self.forward, "original_forward"), "__func__", None)
        return held is _own_forward(model) and _is_swapped(type(model).forward)

    def log_probs(self, swap: _Swap, *args: Any) -> tuple:
        given = SimpleNamespace(**dict(zip(_TRL_ARGUMENTS, args, strict=True)))
        reason = _arguments_flaw(given) or _obstacle(swap.dtypes, *args[:3])
        swap.count(self.kind, reason)
        if reason:
            return self.function.apply(*args)
        found = _in_kernel(swap.kernels[self.kind], given)
        results = (
            found.log_prob, found.entropy, found.log_sum_squares, found.mean_logit,
            found.argmax == given.targets,
        )  # fmt: skip
        wanted = "log_probs", *given.outputs
        named = zip(_TRL_OUTPUTS, results, strict=True)
        return *(x if name in wanted else None for name, x in named), None


def _arguments_flaw(given: SimpleNamespace) -> str | None:
    if given.support_ids is not None or given.score_ids is not None:
        return "it was given support_ids or score_ids"
    if hasattr(given.weight, "ds_id"):  # Its memory would be gone by the backward pass.
        return "ZeRO-3 shards its head"
    if not (0 < given.logit_scale < math.inf and given.temperature > 0):
        return "its logits have an unusual scale"
    return None


def _in_kernel(kernel: Callable, given: SimpleNamespace) -> Any:
    weight, bias, cap = given.weight, given.bias, given.final_logit_softcapping
    if given.vocab_size is not None:
        weight = weight[: given.vocab_size]
        bias = None if bias is None else bias[: given.vocab_size]
    options = {"temperature": given.temperature / given.logit_scale}
    if cap is not None:
        options = {"temperature": given.temperature, "cap": cap}
        options["scale"] = given.logit_scale / cap
    if not (weight.requires_grad and torch.is_grad_enabled()):
        options["max_scratch"] = _SCRATCH_OF_A_FROZEN_HEAD
    return kernel(given.hidden, weight, given.targets, linear_bias=bias, **options)
