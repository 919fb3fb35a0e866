"""A head whose loss is computed elsewhere

The head gives a tensor with no values yet. It follows a scale, a soft cap, a slice
and a change of shape, and F.cross_entropy then runs the fused loss. Any other op
first computes the real logits. The call holds its own copies of the input and the
weight, so those are the values at the call, whatever has changed since.
"""

import contextlib
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from kgen.runtime.swap.calls import (
    _CASTABLE,
    _FEW_ROWS,
    _LOGITS_WANTED,
    _autocast_dtype,
    _has_few_rows,
    _obstacle,
)
from kgen.runtime.swap.edits.activated import _as_linear
from kgen.runtime.swap.edits.serving import _Serving
from kgen.runtime.swap.layers import _Unfit
from kgen.runtime.swap.logits import _AfterHead, _rows_for_a_loss
from kgen.runtime.swap.reads import _op_name

_WITHOUT_VALUES = (
    "shape", "size", "dim", "ndim", "len", "numel", "dtype", "device", "is_cuda",
    "is_floating_point", "requires_grad",
)  # fmt: skip
_RESHAPES = "view", "reshape", "flatten", "squeeze", "unsqueeze"
_OTHER_SPELLINGS = {"truediv": "div", "idiv": "div", "itruediv": "div", "imul": "mul"}


class _LogitsFormula(NamedTuple):
    """after(hidden @ weight[:classes].T), and -inf in any further columns."""

    hidden: Tensor
    classes: int
    columns: int
    dtype: torch.dtype
    after: _AfterHead = _AfterHead()
    is_turned: bool = False  # Whether the classes are on axis 1, of three.

    @property
    def like(self) -> Tensor:
        shape = *self.hidden.shape[:-1], self.columns
        like = torch.empty(shape, dtype=self.dtype, device="meta")
        return like.mT if self.is_turned else like

    def then(self, func: Any, args: tuple, kwargs: dict) -> "_LogitsFormula":
        """Raises _Unfit for an op that needs the values."""
        op = _OTHER_SPELLINGS.get(_op_name(func), _op_name(func))
        if op in ("contiguous", "clone"):
            return self
        if op in ("float", "to", "type_as"):
            dtype = func(self.hidden.new_empty(0, dtype=self.dtype), *args, **kwargs)
            if dtype.dtype in _CASTABLE and dtype.device == self.hidden.device:
                return self._replace(dtype=dtype.dtype)
        elif self.is_turned:
            pass
        elif op in _RESHAPES:
            like = func(self.like, *args, **kwargs)
            if like.shape[-1:] == (self.columns,) and like.dtype == self.dtype:
                return self._replace(hidden=self.rows(like.shape[:-1]))
        elif op in ("transpose", "permute", "mT"):
            axes = torch.empty(2, 3, 4, device="meta")
            if self.hidden.dim() == 3 and func(axes, *args, **kwargs).shape == (
                2,
                4,
                3,
            ):
                return self._replace(is_turned=True)
        elif op == "getitem":
            return self.sliced(args[0])
        elif op == "setitem":
            return self.masked(*args)
        elif not kwargs and self.classes == self.columns:
            return self._replace(after=_after_op(self.after, op, args))
        raise _Unfit(op)

    def rows(self, shape: tuple) -> Tensor:
        return self.hidden.reshape(*shape, self.hidden.shape[-1])

    def parts_of(self, index: Any) -> tuple[tuple, range]:
        """What an index picks of the rows, and of the columns."""
        index, axes = index if isinstance(index, tuple) else (index,), self.hidden.dim()
        if index[:1] and index[0] is Ellipsis:
            index = *[slice(None)] * (axes - len(index) + 1), *index[1:]
        if len(index) > axes or any(type(x) not in (int, slice) for x in index):
            raise _Unfit("an index")
        last = index[-1] if len(index) == axes else slice(None)
        if type(last) is not slice or last.step not in (None, 1):
            raise _Unfit("an index")
        return index[: axes - 1], range(self.columns)[last]

    def sliced(self, index: Any) -> "_LogitsFormula":
        if type(index) is Tensor and index.dtype == torch.bool:
            if index.dim() < self.hidden.dim():
                return self._replace(hidden=self.hidden[index])
            raise _Unfit("an index")
        rows, columns = self.parts_of(index)
        if columns.start or not columns:
            raise _Unfit("an index")
        sizes = min(self.classes, len(columns)), len(columns)
        return _LogitsFormula(self.hidden[rows], *sizes, self.dtype, self.after)

    def masked(self, index: Any, value: Any) -> "_LogitsFormula":
        """Some models hide a padded vocabulary's last columns."""
        rows, columns = self.parts_of(index)
        is_hidden = type(value) is float and value == -math.inf
        is_end = columns.start > 0 and columns.stop == self.columns
        if not (is_hidden and is_end and all(x == slice(None) for x in rows)):
            raise _Unfit("an assignment")
        return self._replace(classes=min(self.classes, columns.start))


def _after_op(after: _AfterHead, op: str, others: tuple) -> _AfterHead:
    """It leaves out a number that is added to every logit, as the softmax does."""
    if op == "sigmoid" and after.cap is None:
        return _AfterHead(after.scale / 2, 0.5)
    is_number = [type(x) for x in others] in ([int], [float])
    if op in ("add", "sub") and is_number and after.cap is not None:
        return after
    if op in ("mul", "rmul", "div", "tanh"):
        with contextlib.suppress(_Unfit, ZeroDivisionError):
            return after.then(op, others)
    raise _Unfit(op)


class _LogitsValue:
    """What one tensor of a call stands for."""

    def __init__(self, formula: _LogitsFormula | None, step: int) -> None:
        self.formula, self.step = formula, step
        self.real: Any = None


def _has_saving_hooks() -> bool:
    """As in a checkpoint, whose second run must save what its first did."""
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(True))


class _HeadCall:
    """A call of a head, and the ops that have followed it."""

    def __init__(self, serving: _Serving, *operands: Any) -> None:
        dtype = _autocast_dtype(operands[0]) or operands[0].dtype
        self.serving = serving
        copies = (x if x is None else x.to(dtype, copy=True) for x in operands)
        self.operands: list[Any] = [*copies]
        self.steps: list[tuple] = []  # An op, its source's number, its arguments.
        self.values: weakref.WeakSet[_LogitsValue] = weakref.WeakSet()
        self.is_counted = False

    def logits(self, formula: _LogitsFormula) -> Tensor:
        value = _LogitsValue(formula, len(self.steps))
        self.values.add(value)
        return _LinkedLogits.apply(self, value, *self.operands)

    def follow(self, func: Any, logits: Any, args: tuple, kwargs: dict) -> Any:
        formula = logits.value.formula.then(func, args, kwargs)
        rest = tree_map_only(Tensor, lambda x: _as_it_is_now(func, x), (args, kwargs))
        self.steps.append((func, logits.value.step, *rest))
        name = func.__name__
        if not (name.startswith(("__i", "__set")) or name == f"{_op_name(func)}_"):
            return self.logits(formula)
        for value in self.values:  # Any of them may be a view of the changed one.
            value.formula = None
        logits.value.formula = formula
        return logits

    def real(self, value: _LogitsValue, reason: str) -> Tensor:
        """All the call's tensors get their values at once, so views stay views."""
        if value.real is None:
            self.count("loss", reason)
            with _as_in_a_forward(self.operands[0].device.type):
                results = [F.linear(*self.operands)]
                for func, source, args, kwargs in self.steps:
                    results.append(func(results[source], *args, **kwargs))
            for each in self.values:
                each.formula, each.real = None, results[each.step]
        return value.real

    def count(self, kind: str, reason: str | None) -> None:
        if not self.is_counted:
            self.serving.swap.count(kind, reason)
        self.is_counted = True

    def loss(self, formula: _LogitsFormula, target: Any, **options: Any) -> Tensor:
        old_options = [options.pop(name, None) for name in ("size_average", "reduce")]
        is_plain = type(target) is Tensor and target.dtype == torch.int64
        has_classes_second = formula.is_turned or formula.hidden.dim() == 2
        if not (is_plain and has_classes_second) or old_options != [None, None]:
            raise _Unfit("a cross entropy that the kernel does not compute")
        is_weighted = options.get("weight") is not None or options.get(
            "label_smoothing"
        )
        is_masked = formula.classes < formula.columns
        if target.shape != formula.hidden.shape[:-1] or (is_masked and is_weighted):
            raise _Unfit("a cross entropy that the kernel does not compute")
        after, (_, weight, bias) = formula.after, self.operands
        if reason := self.serving.lacks(after.kind):
            self.count(after.kind, reason)
            raise _Unfit(reason)
        if formula.classes < len(weight):
            weight = weight[: formula.classes]
            bias = None if bias is None else bias[: formula.classes]
        self.count(after.kind, None)
        kernel, options = self.serving.swap.kernels[after.kind], options | after.inputs
        with torch.autocast(weight.device.type, enabled=False):
            loss = kernel(formula.hidden, weight, target, linear_bias=bias, **options)
        return loss if _autocast_dtype(weight) else loss.to(formula.dtype)


def _as_it_is_now(func: Any, x: Tensor) -> Tensor:
    """A mask is copied. Any other tensor only gives a dtype."""
    return x.clone() if _op_name(func) == "getitem" else x.new_empty(0)


@contextlib.contextmanager
def _as_in_a_forward(device: str) -> Any:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device, enabled=False))
        if _has_saving_hooks():
            hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
            stack.enter_context(hooks)
        yield


class _Logits(Tensor):
    call: _HeadCall
    value: _LogitsValue

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # A loss that is compiled by itself.
            return torch.compiler.disable(cls.run)(func, args, kwargs or {})
        return cls.run(func, args, kwargs or {})

    @classmethod
    def run(cls, func: Any, args: tuple, kwargs: dict) -> Any:
        op = _op_name(func)
        first = args[0] if args and isinstance(args[0], cls) else None
        if first is not None and first.value.real is None and op in _WITHOUT_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        is_alone = not any(isinstance(x, cls) for x in tree_leaves((args[1:], kwargs)))
        is_usual = torch.is_grad_enabled() and not _has_saving_hooks()
        if first is not None and first.value.formula and is_alone and is_usual:
            try:
                if func is F.cross_entropy:
                    return first.call.loss(first.value.formula, *args[1:], **kwargs)
                return first.call.follow(func, first, args[1:], kwargs)
            except _Unfit as error:
                op = str(error)
        args, kwargs = _with_values(op, (args, kwargs), lambda x: x)
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For a caller in C++. Its gradient goes through _LinkedLogits."""
        args, kwargs = _with_values(func.__name__, (args, kwargs or {}), Tensor.detach)
        return func(*args, **kwargs)


def _with_values(op: str, arguments: tuple, then: Callable) -> Any:
    reason = f"its logits also go to {op}"
    return tree_map_only(
        _Logits, lambda x: then(x.call.real(x.value, reason)), arguments
    )


class _LinkedLogits(torch.autograd.Function):
    """Makes the tensor, with a gradient for whatever takes it without a torch op."""

    @staticmethod
    def forward(ctx: Any, call: _HeadCall, value: Any, *operands: Any) -> Tensor:
        like = value.formula.like
        options = {"dtype": like.dtype, "device": operands[0].device}
        logits: Any = Tensor._make_wrapper_subclass(_Logits, like.shape, **options)
        logits.call, logits.value = ctx.call, ctx.value = call, value
        ctx.set_materialize_grads(False)
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple:
        needs = ctx.needs_input_grad[2:]
        if grad is None:
            return (None,) * (2 + len(needs))
        real = ctx.call.real(ctx.value, "its logits also go to an autograd.Function")
        trained = [x for x, need in zip(ctx.call.operands, needs, strict=True) if need]
        options: Any = {"retain_graph": True, "create_graph": torch.is_grad_enabled()}
        grads = iter(torch.autograd.grad(real, trained, grad, **options))
        return None, None, *(next(grads) if need else None for need in needs)


def _logits_of(
    serving: _Serving, x: Tensor, weight: Tensor, bias: Any
) -> Tensor | None:
    """None if the head must be called as it is."""
    is_trained = x.requires_grad or weight.requires_grad
    reason: str | None
    if not (torch.is_grad_enabled() and is_trained and serving.has_loss):
        reason = _LOGITS_WANTED
    elif _has_few_rows(x, serving.limit(_rows_for_a_loss(len(weight), x.shape[-1]))):
        reason = _FEW_ROWS
    elif _has_saving_hooks() or torch._C._current_graph_task_id() != -1:
        reason = "its head is in a checkpoint"
    else:
        reason = _obstacle(serving.swap.dtypes, x, weight, bias)
    if reason:
        serving.swap.count("loss", reason)
        return None
    call = _HeadCall(serving, x, weight, bias)
    hidden = call.operands[0]
    return call.logits(_LogitsFormula(hidden, len(weight), len(weight), hidden.dtype))


class _AtTheProduct(torch.overrides.TorchFunctionMode):
    """For a head that has a forward of its own, or a hook."""

    def __init__(self, serving: _Serving) -> None:
        super().__init__()
        self.serving = serving

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operands = _as_linear(func, args, kwargs or {})
        logits = operands and _logits_of(self.serving, *operands)
        return func(*args, **(kwargs or {})) if logits is None else logits


def _run_head(serving: _Serving, head: Any, args: tuple, kwargs: dict) -> Any:
    if serving.swap.is_undone:
        return head(*args, **kwargs)
    operands = _as_linear(head, args, kwargs)
    if operands is None and isinstance(head, nn.Module):
        with _AtTheProduct(serving):
            return head(*args, **kwargs)
    logits = operands and _logits_of(serving, *operands)
    return head(*args, **kwargs) if logits is None else logits
