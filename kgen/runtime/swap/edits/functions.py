"""What a norm or an activation computes, be it a module or a function"""

import contextlib
import itertools
import re
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from kgen.runtime.swap.blocks.trace import _OF_A_NORM, _NormKind
from kgen.runtime.swap.layers import _Unfit, _watcher
from kgen.runtime.swap.reads import _change, _op_name, _Probe, _probing, _Reads
from kgen.runtime.swap.tracing import _activation, _probe_values, _Trace

# rms_norm's default eps follows the dtype that it sums in, which is wider in a probe.
_DEFAULT_EPS = {torch.finfo(torch.float64).eps: torch.finfo(torch.float32).eps}


class _Verdict(NamedTuple):
    found: Any  # None if it is not what was looked for.
    reads: _Reads


_VERDICTS: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()


def _probed(function: Any, probe: Callable, *arguments: Any) -> Any:
    """What `probe` finds in a function. It looks again if the function has changed."""
    holder: Any = SimpleNamespace(function=function)
    try:
        known = _VERDICTS.setdefault(function, {})
    except TypeError:  # It takes no weak reference, as a method of Tensor does not.
        return None
    if isinstance(function, nn.Module) and _watcher(function):
        return None
    verdict = known.get((probe, arguments))
    if verdict is None or _change(holder, verdict.reads):
        with _probing():
            verdict = known[probe, arguments] = probe(holder, *arguments)
        if _change(holder, verdict.reads):  # As a hook on one of its children does.
            return None
    return verdict.found


def _probe_activation(holder: Any) -> _Verdict:
    trace, found = _Trace(holder, getattr(holder.function, "training", True)), None
    with contextlib.suppress(Exception):  # A stand-in can make it raise anything.
        function, x = trace.record.read("function"), _probe_values(0)
        with trace:
            result = function(x)
        if all(event.step is None for event in trace.events):
            found = _activation(result, _probe_values(0))
    return _Verdict(found, trace.record.finished())


class _KnownNorm(NamedTuple):
    kind: _NormKind
    vectors: tuple[str, ...]  # The names of its weight and its bias, if it has them.


class _NormTrace(_Probe):
    """Notes the numbers that a norm uses, one of which is its eps.

    Unlike _BlockTrace.norm, it also knows a plain function, a norm with no weight or
    with other names for its vectors, and an eps that is no attribute.
    """

    def __init__(self, holder: Any) -> None:
        super().__init__(holder, getattr(holder.function, "training", True))
        self.numbers = [*_DEFAULT_EPS, *_DEFAULT_EPS.values()]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not re.fullmatch(f"{_OF_A_NORM}|size|var", _op_name(func)):
            raise _Unfit(f"it uses {_op_name(func)}")
        self.expect_usual_modes()
        self.numbers += [x for x in tree_leaves((args, kwargs)) if type(x) is float]
        return func(*args, **(kwargs or {}))

    def norm(self, width: int) -> _KnownNorm | None:
        """It runs on rows of many sizes, with more axes than any real input."""
        generator = torch.Generator("cpu").manual_seed(0)
        options: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
        values = torch.randn(15, width, generator=generator, **options)
        x = (values[2:] + 1) * torch.logspace(-8, 4, 13, **options)[:, None]
        x = x[None, None, None, None]

        function, vectors = self.record.read("function"), {}
        if isinstance(module := self.record.target.function, nn.Module):
            held = dict(module.named_parameters(recurse=False))
            if any(each.shape != (width,) for each in held.values()):
                return None
            vectors = dict(zip(held, values[: len(held)], strict=True))
            self.record.objects["function"].stand_ins |= vectors
        given = x.clone()
        with self:
            result = function(given)
        if len(vectors) > 2 or not torch.equal(given, x):
            return None
        kind = self.kind_of(result, x, *vectors.values())
        return kind and _KnownNorm(kind, tuple(vectors))

    def kind_of(
        self, result: Tensor, x: Tensor, weight: Any = 1.0, bias: Any = None
    ) -> _NormKind | None:
        if result.shape != x.shape:
            return None
        for eps, offset, centered in itertools.product(self.numbers, (0, 1), (0, 1)):
            rows = x - x.mean(-1, keepdim=True) * centered
            rows = rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt()
            wanted = rows * (weight + offset) + (0 if bias is None else bias)
            error = (result - wanted).abs().amax(-1)  # It may work in float32.
            if (error <= 1e-5 * wanted.abs().amax(-1)).all():
                eps = _DEFAULT_EPS.get(eps, eps)
                return _NormKind(eps, float(offset), bool(centered), bias is not None)
        return None


def _probe_norm(holder: Any, width: int) -> _Verdict:
    trace, found = _NormTrace(holder), None
    with contextlib.suppress(Exception):  # A stand-in can make it raise anything.
        found = trace.norm(width)
    return _Verdict(found, trace.record.finished())
