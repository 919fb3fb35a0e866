"""Calls that a probe saw, and that a fused block makes again

A block hands most of its arguments on unread, to its cache and its attention
function. The probe gives it a _Token for each, and notes where those arrive.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kgen.runtime.swap.layers import _Unfit
from kgen.runtime.swap.reads import _SIMPLE

_OTHER_KEYWORDS = "the other keywords"  # No parameter can have this name.


class _Token:
    """Stands for a value that the code may pass on, but not look at."""

    def __init__(self, name: str) -> None:
        self.name = name

    def refuse(self, *_: Any) -> Any:
        raise _Unfit(f"it depends on {self.name}")

    __bool__ = __eq__ = __getitem__ = __getattr__ = refuse
    __hash__ = object.__hash__


class _Slot(NamedTuple):
    """Where a real call has the value of this name."""

    name: str


class _Keywords(NamedTuple):
    named: tuple[tuple[str, Any], ...]
    has_others: bool  # Whether the keywords that the block has no names for follow.


def _as_form(value: Any, names: Mapping[int, str]) -> Any:
    """An argument with slots for what differs between calls. `names` is by id."""
    if id(value) in names:
        return _Slot(names[id(value)])
    if type(value) is dict:
        items = [item for item in value.items() if item[0] != _OTHER_KEYWORDS]
        named = tuple((key, _as_form(item, names)) for key, item in items)
        return _Keywords(named, _OTHER_KEYWORDS in value)
    if not isinstance(value, _SIMPLE):
        raise _Unfit("its attention takes more than q, k, v and the block's arguments")
    return value


def _filled(form: Any, values: Mapping[str, Any]) -> Any:
    if type(form) is _Slot:
        return values[form.name]
    if type(form) is _Keywords:
        named = {key: _filled(item, values) for key, item in form.named}
        return named | values[_OTHER_KEYWORDS] if form.has_others else named
    return form


class _Replay(NamedTuple):
    """The arguments of a call, after its leading tensors."""

    args: tuple
    kwargs: _Keywords

    def filled(self, values: Mapping[str, Any]) -> tuple[list, dict]:
        return [_filled(x, values) for x in self.args], _filled(self.kwargs, values)
