"""What a patched program calls

Each method gives a function that computes what the line did before the patch. It runs
the program's own code until the model is swapped, and whenever it cannot fuse a call.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kgen.runtime.swap.edits.activated import _run_activated
from kgen.runtime.swap.edits.head import _run_head
from kgen.runtime.swap.edits.missed import _missed_loss, _own_methods, _reads_global
from kgen.runtime.swap.edits.residual import _HalfBlock
from kgen.runtime.swap.edits.rotation import _Rotator
from kgen.runtime.swap.edits.serving import _Serving
from kgen.runtime.swap.report import _Report
from kgen.runtime.swap.trainers import _is_trainer, _models_of


class _Fused:
    def __init__(self) -> None:
        self._by_module: Any = weakref.WeakKeyDictionary()
        self._latest: _Serving | None = None

    def _serve(
        self, report: _Report, model: Any, where: Any, min_rows: int | None, loss: Any
    ) -> _Report:
        """From now on, this model's calls are fused, and its report counts them."""
        self._latest = serving = _Serving(report._swap, where, min_rows, bool(loss))
        model = _models_of(model) if _is_trainer(model) else model
        for name, module in model.named_modules():
            serving.names[module], self._by_module[module] = name, serving
        patched = [x for x in _own_methods(model) if _reads_global(x, self)]
        report._is_patched = bool(patched)
        has_head = any("head" in x.__code__.co_names for x in patched)
        if loss and not has_head and (reason := _missed_loss(model)):
            report.skipped.setdefault("", f"no fused loss: {reason}")
        return report

    def _serving(self, owner: Any) -> _Serving | None:
        """A function belongs to no model, and goes with the latest swap."""
        if torch.compiler.is_dynamo_compiling():  # It fuses such work itself.
            return None
        if not isinstance(owner, nn.Module):
            return self._latest
        serving = self._by_module.get(owner)
        return serving if serving and serving.picks(owner) else None

    def head(self, head: Callable) -> Callable:
        """head(x), whose logits are not computed if they go only to a cross entropy."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if serving := self._serving(head):
                return _run_head(serving, head, args, kwargs)
            return head(*args, **kwargs)

        return call

    def residual(
        self, norm: Callable, branch: Callable, after: Callable | None = None
    ) -> Callable:
        """x + after(branch(norm(x), ...)), for an attention or an MLP."""
        module = getattr(branch, "__self__", branch)  # Some programs call `forward`.
        is_module = isinstance(module, nn.Module) and branch in (module, module.forward)

        def call(x: Any, /, *args: Any, **kwargs: Any) -> Any:
            serving = self._serving(module) if is_module else None
            if serving and type(x) is Tensor and x.dim() and not x.is_nested:
                return _HalfBlock(serving, norm, module, after, x)(branch, args, kwargs)
            result = branch(norm(x), *args, **kwargs)
            return x + (result if after is None else after(result))

        return call

    @staticmethod
    def rms_norm(x: Tensor) -> Tensor:
        """The norm for `residual`, where a line calls F.rms_norm with no weight."""
        return F.rms_norm(x, (x.size(-1),))

    def activated(self, product: Callable, activation: Callable | None) -> Callable:
        """activation(product(...)), for a linear layer, F.linear or torch.addmm."""
        if activation is None:
            return product

        def call(*args: Any, **kwargs: Any) -> Any:
            if serving := self._serving(product):
                return _run_activated(serving, product, activation, args, kwargs)
            return activation(product(*args, **kwargs))

        return call

    def rope(self, function: Callable) -> Callable:
        """Decorates a function that applies RoPE to q or k, or to both."""
        rotator = _Rotator(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if serving := self._serving(function):
                return rotator(serving, args, kwargs)
            return function(*args, **kwargs)

        return call
