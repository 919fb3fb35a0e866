"""Telling quickly that a block is as it was

Checking each of a block's children would take the host longer than all its launches.
Those checks read only classes, the modules' own attributes, and what a probe
recorded. So their verdict holds for as long as these compare equal, which Python
finds in C.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from kgen.runtime.swap.calls import _Swap
from kgen.runtime.swap.layers import _EVERY_MODULE, _is_idle, _variable
from kgen.runtime.swap.reads import _Mark, _Reads, _snapshot

_HOOKS = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def _identity(owner: Any, name: str, default: Any) -> int:
    return id(getattr(owner, name, default))


def _each_read(owner: Any, reads: _Reads) -> Iterator[tuple[Callable, Any, str]]:
    """How to read each value again. A module is not kept alive by that."""
    held = weakref.proxy(owner) if isinstance(owner, nn.Module) else owner
    for name, _ in reads.values:
        if name != "_modules":
            yield getattr, held, name
    for function, name, _ in reads.variables:
        yield _variable, function, name
    for name, inner in reads.objects:
        child = getattr(owner, name, None)
        if not isinstance(child, nn.Module):  # Such as a config, which may be replaced.
            yield _identity, held, name
        yield from _each_read(child, inner)


class _Watch:
    """It holds no module, and `forget` is called if one of the parts is dropped."""

    def __init__(
        self, block: Any, parts: Sequence[Any], reads: Sequence[tuple[Any, _Reads]],
        forget: Callable,
    ) -> None:  # fmt: skip
        self.signals = [weakref.ref(part, forget) for part in parts]
        self.children = [x._modules.values() for x in (block, *parts) if x._modules]
        self.parameters = [x._parameters.values() for x in parts if x._parameters]

        hooks = [vars(part)[name] for part in parts for name in _HOOKS]
        hooks += [getattr(_EVERY_MODULE, f"_global{name}") for name in _HOOKS]
        self.no_hooks = [each for each in hooks if not each]
        self.hooks = [hook for each in hooks for hook in each.values()]
        self.settings: list[Any] = [*map(vars, parts), *filter(None, hooks)]
        for part in parts:  # Such as the scalings of peft's layer.
            own = [x for name, x in vars(part).items() if name not in _OF_EVERY_MODULE]
            self.settings += [x for x in own if type(x) in (dict, list)]
        self.copies = [each.copy() for each in self.settings]

        classes = {cls for part in parts for cls in type(part).__mro__}
        methods = itertools.product(classes, ("forward", "__call__"))
        self.methods = [(cls, name) for cls, name in methods if name in vars(cls)]
        self.reads = [each for owner, read in reads for each in _each_read(owner, read)]
        self.seen = self.now()

    @property
    def is_reliable(self) -> bool:
        """Tensors do not compare as other values do. A hook may hold the model, and so
        may a module that is kept in a plain attribute.
        """
        for each in self.settings:
            values = each.values() if isinstance(each, dict) else each
            if any(isinstance(x, Tensor | nn.Module) for x in values):
                return False
        return all(map(_is_idle, self.hooks))

    def now(self) -> tuple:
        parts = [*itertools.chain.from_iterable(self.children)]
        return (
            [*map(id, parts)],
            [*map(type, parts)],
            [x is None for x in itertools.chain.from_iterable(self.parameters)],
            [*itertools.starmap(getattr, self.methods)],
            [_snapshot(read(x, name, _Mark.MISSING)) for read, x, name in self.reads],
        )

    def finds_no_change(self) -> bool:
        try:
            if any(self.no_hooks) or self.settings != self.copies:
                return False
        except (RuntimeError, ValueError):  # A setting has become a tensor.
            return False
        return all(map(_is_idle, self.hooks)) and self.now() == self.seen


def _recall_gathered(swap: _Swap, module: Any, key: Any) -> Any:
    """What was kept under this key, or None if the module has changed since."""
    for earlier_key, watch, calls in swap.examined.get(module, ()):
        if earlier_key == key and watch.finds_no_change():
            return calls
    return None


def _keep_gathered(
    swap: _Swap, module: Any, key: Any, calls: Any, parts: Sequence[Any],
    reads: Sequence[tuple[Any, _Reads]],
) -> None:  # fmt: skip
    """`calls` depend on these parts and reads, and must not hold the module."""
    watch = _Watch(module, parts, reads, forget=lambda _: swap.examined.clear())
    if watch.is_reliable:  # A trainer may turn its adapters off in each step.
        earlier = swap.examined.get(module, ())
        swap.examined[module] = (key, watch, calls), *earlier[:2]
