"""A subclass that passes for its base

No name finds it, so a pickle cannot hold it, but a copy keeps it. `__deepcopy__`
would not do for that: peft's wrapper hands the name on, and would copy only the inner
model.
"""

import functools
from typing import Any


class _Blank:
    """Makes the object that a copy fills. A pickle holds another function for it."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls

    def __call__(self) -> Any:
        return object.__new__(self.cls)

    def __reduce__(self) -> Any:
        return functools.partial, self.cls._unpickled_by


def _subclass(base: Any, **members: Any) -> type:
    """It has the name of `base`, which checkpoints and sharding policies go by."""

    def reduce(self: Any, protocol: int) -> Any:
        reduced = base.__reduce_ex__(self, protocol)
        if reduced[1] != (type(self),) or "_unpickled_by" not in vars(type(self)):
            return reduced
        return _Blank(type(self)), (), *reduced[2:]

    usual = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__reduce_ex__": reduce,
        # A function and its arguments, which make the object that a pickle fills.
        "_unpickled_by": vars(base).get("_unpickled_by", (object.__new__, base)),
    }
    return type(base)(base.__name__, (base,), usual | members)
