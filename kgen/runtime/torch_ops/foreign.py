"""Tensors that the kernels cannot read"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.launch.machine import _PLAIN
from kgen.runtime.torch_ops.checks import _expect_dense


def _owns_its_ops(x: Tensor) -> bool:
    """Whether only torch's ops can read x, as with a quantised weight."""
    kind = type(getattr(x, "_local_tensor", x))  # Look inside a DTensor.
    if kind.__name__ in ("FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor"):
        return False  # These pass any op on.
    own = [base for base in kind.__mro__ if base not in torch.nn.Parameter.__mro__]
    hooks = "__torch_dispatch__", "__torch_function__"
    return x.is_nested or any(hook in vars(base) for base in own for hook in hooks)


def _is_foreign(*tensors: Any) -> bool:
    for x in tensors:
        readable = type(x) in _PLAIN or (isinstance(x, Tensor) and not _owns_its_ops(x))
        if not readable or x.is_nested or x.layout != torch.strided:
            return True
    return torch.overrides.has_torch_function(tensors)


def _hand_over(function: Callable, in_torch: Callable, /, **arguments: Any) -> Any:
    """Gives a foreign call to whoever owns it, or says which argument is wrong."""
    values = tuple(arguments.values())
    if any(isinstance(x, Tensor) and _owns_its_ops(x) for x in values):
        return in_torch(**arguments)
    if torch.overrides.has_torch_function(values):  # As under torch.fx.
        return torch.overrides.handle_torch_function(function, values, **arguments)
    for name, x in arguments.items():
        kind = function.__annotations__[name]
        if kind is Tensor or (kind == Tensor | None and x is not None):
            _expect_dense(function.__name__, **{name: x})


def _hand_over_rows(function: Callable, in_torch: Callable, /, **arguments: Any) -> Any:
    """A jagged input is just its rows, if each other input is like it or has none."""
    first = next(iter(arguments.values()))
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    jagged = isinstance(first, Tensor) and first.layout == torch.jagged
    if not (jagged and first.dim() > 2) or any(
        x.shape[:-1] != first.shape[:-1] if x.is_nested else x.dim() > 2
        for x in tensors.values()
    ):
        return _hand_over(function, in_torch, **arguments)
    rows = {name: x.values() for name, x in tensors.items() if x.is_nested}
    # The ragged size is the one that values() lacks. The lengths only save time.
    sizes = zip(first.shape[1:], first.values().shape, strict=True)
    ragged = 1 + [size == plain for size, plain in sizes].index(False)
    shortest = getattr(first, "_maybe_min_seqlen", None)
    longest = getattr(first, "_maybe_max_seqlen", None)
    return torch.nested.nested_tensor_from_jagged(
        function(**arguments | rows), first.offsets(), first.lengths(), ragged,
        shortest, longest,
    )  # fmt: skip
