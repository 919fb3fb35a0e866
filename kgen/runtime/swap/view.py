"""A model with some attributes replaced, for one call

The model's own forward gets a _View for `self`. The model itself does not change, so
hooks, other threads and other calls never meet what the view holds.
"""

from collections.abc import Callable
from typing import Any

from kgen.runtime.swap.layers import _own_forward


class _View:
    def __init__(self, module: Any, replaced: dict, call: Callable | None = None):
        self._module, self._replaced, self._call = module, replaced, call

    def __getattr__(self, name: str) -> Any:
        if name in self._replaced:
            return self._replaced[name]
        return getattr(self._module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._call is not None:
            return self._call(*args, **kwargs)
        return _own_forward(self._module)(self, *args, **kwargs)


def _view(module: Any, path: tuple[str, ...], call: Callable, **replaced: Any) -> _View:
    """In this view of the module, calling the descendant at `path` runs `call`."""
    if not path:
        return _View(module, replaced, call)
    child = _view(getattr(module, path[0]), path[1:], call)
    return _View(module, {path[0]: child, **replaced})
