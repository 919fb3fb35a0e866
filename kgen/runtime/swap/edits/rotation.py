"""RoPE, in whatever way a function spells it

A rotation is linear, so what it makes of one head of ones and zeros is its tables.
Each call runs the function on that head alone, and the kernel on the real ones. The
first call of a kind checks that this gives what the function does.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kgen.runtime.swap.blocks.reading import _with_rope
from kgen.runtime.swap.calls import _FEW_ROWS, _obstacle
from kgen.runtime.swap.edits.serving import _Serving
from kgen.runtime.swap.reads import _SIMPLE

_NO_ROTATION = "it does more than rotate the heads of one or two tensors"
_MOST_FORMS = 256
_IS_PROBED: ContextVar[bool] = ContextVar("is_probed", default=False)


class _RopeForm(NamedTuple):
    places: tuple[int, ...]  # Of the rotated tensors, among the arguments.
    heads: int  # Their axis: 1 or 2.
    width: int  # The values of a head that are rotated.
    interleaved: bool
    dtypes: tuple[torch.dtype, ...]  # Of the results.
    is_contiguous: bool
    container: type | None  # What holds the results, if it is not one tensor.


@functools.cache
def _first_of_each_pair(
    size: int, width: int, interleaved: bool, device: Any
) -> Tensor:
    with torch.inference_mode(False):
        index = torch.arange(size, device=device)
        return (index % 2 == 0 if interleaved else index < width // 2).float()


def _outline(value: Any) -> Any:
    """What may change the way in which a function rotates."""
    if isinstance(value, Tensor):
        return value.dim(), value.shape[-1:], value.dtype
    if isinstance(value, nn.Module):
        return id(value), *(x for x in vars(value).values() if isinstance(x, _SIMPLE))
    return value if isinstance(value, _SIMPLE) else type(value)


class _RopeCall(NamedTuple):
    function: Callable
    args: tuple
    kwargs: dict

    def on(self, places: Sequence[int], tensors: Sequence[Tensor]) -> Any:
        """The function's result, with these in place of its own tensors."""
        given = dict(zip(places, tensors, strict=True))
        args = [given.get(i, x) for i, x in enumerate(self.args)]
        token = _IS_PROBED.set(True)
        try:
            return self.function(*args, **self.kwargs)
        finally:
            _IS_PROBED.reset(token)

    def tables(self, form: _RopeForm) -> tuple[Tensor, ...]:
        """cos and sin, as the kernel takes them."""
        like = self.args[form.places[0]]
        size, shape = like.shape[3], [*like.shape[:3], 1]
        shape[form.heads] = 1
        head = _first_of_each_pair(size, form.width, form.interleaved, like.device)
        result = self.on(form.places, [head.repeat(shape)] * len(form.places))
        result = result[0] if form.container else result
        result = result.select(form.heads, 0)[..., : form.width]
        if form.interleaved:
            both = result.unflatten(2, (-1, 2)).permute(3, 0, 1, 2)
            return both.repeat_interleave(2, 3).unbind()
        both = result.unflatten(2, (2, -1)).permute(2, 0, 1, 3)
        return both.repeat(1, 1, 1, 2).unbind()

    def examine(self, places: Sequence[int]) -> _RopeForm | None:
        """`places` are the arguments with four axes. The later ones may be tables."""
        first = self.args[places[0]]
        generator = torch.Generator(first.device).manual_seed(0)
        for count in 2, 1:
            with contextlib.suppress(Exception):  # A stand-in can make it raise.
                likes = [self.args[i] for i in places[:count]]
                tensors = [torch.empty_like(x).detach() for x in likes]
                for x in tensors:  # Large values show a clamp or a norm.
                    x.normal_(std=100, generator=generator)
                if form := self.form_for(tuple(places[:count]), tensors):
                    return form
        return None

    def form_for(self, places: tuple, tensors: list[Tensor]) -> _RopeForm | None:
        given = [x.clone() for x in tensors]
        result = self.on(places, given)
        container = type(result) if type(result) in (tuple, list) else None
        results = result if container else [result]
        if [x.shape for x in results] != [x.shape for x in tensors]:
            return None
        if not all(map(torch.equal, given, tensors)):  # It works in place.
            return None
        ends = tuple(x.dtype for x in results), results[0].is_contiguous(), container
        size = tensors[0].shape[3]
        widths = [x for x in (size, size // 2, size // 4) if x and x % 2 == 0]
        for way in itertools.product((1, 2), widths, (False, True)):
            form = _RopeForm(places, *way, *ends)
            with contextlib.suppress(Exception):  # The wrong axis may not broadcast.
                tables = self.tables(form)
                pairs = zip(results, tensors, strict=True)
                if all(_is_rotated(y, x, tables, form) for y, x in pairs):
                    return form
        return None


def _is_rotated(y: Tensor, x: Tensor, tables: tuple, form: _RopeForm) -> bool:
    rounding = 4 * max(torch.finfo(each.dtype).eps for each in (x, y, *tables))
    y, x = (each.transpose(1, form.heads).float() for each in (y, x))
    wanted = _with_rope(x, tables[0], tables[1], form.interleaved)
    return bool((y - wanted).abs().max() <= rounding * wanted.abs().max())


class _Rotator:
    """A function that rotates, with what is known of each kind of call."""

    def __init__(self, function: Callable) -> None:
        self.function = function
        self.forms: dict[tuple, _RopeForm | None] = {}

    def form(self, call: _RopeCall, places: list[int]) -> _RopeForm | None:
        key = *map(_outline, (*call.args, *call.kwargs.values())), *call.kwargs
        if key not in self.forms:
            if len(self.forms) >= _MOST_FORMS:
                del self.forms[next(iter(self.forms))]
            with torch.no_grad():
                self.forms[key] = call.examine(places)
        return self.forms[key]

    def __call__(self, serving: _Serving, args: tuple, kwargs: dict) -> Any:
        if _IS_PROBED.get():  # One such function may call another.
            return self.function(*args, **kwargs)
        call = _RopeCall(self.function, args, kwargs)
        places = [i for i, x in enumerate(args) if type(x) is Tensor and x.dim() == 4]
        form = None
        reason: str | None = _NO_ROTATION
        if places and min(args[places[0]].shape[1:3]) < 2:  # Its axes look alike.
            reason = _FEW_ROWS
        elif places:
            reason = serving.lacks("rope")
            reason = reason or _obstacle(serving.swap.dtypes, args[places[0]])
            form = None if reason else self.form(call, places)
        if form:
            heads = [args[i].transpose(1, form.heads) for i in form.places]
            tables = call.tables(form)
            reason = _heads_flaw(serving, heads, tables)
        if serving.decide(self, "rope", reason or (None if form else _NO_ROTATION)):
            return self.function(*args, **kwargs)
        assert form is not None
        return _rotate(serving, form, heads, tables)


def _heads_flaw(serving: _Serving, heads: list[Tensor], tables: tuple) -> str | None:
    q, k = heads[0], heads[-1]
    if q.shape[0] * q.shape[2] < serving.limit(0):
        return _FEW_ROWS
    if (q.shape[0], q.shape[2:]) != (k.shape[0], k.shape[2:]):
        return "its q and k are unusual"
    if tables[0].requires_grad:
        return "its tables for RoPE are trained"
    return _obstacle(serving.swap.dtypes, q, k)


def _rotate(serving: _Serving, form: _RopeForm, heads: list, tables: tuple) -> Any:
    # The kernel takes two tensors. For one alone, the second is its first head.
    q, k = heads if len(heads) == 2 else (heads[0], heads[0].detach()[:, :1])
    rotated = serving.swap.kernels["rope"](q, k, *tables, interleaved=form.interleaved)
    results = []
    for x, dtype in zip(rotated, form.dtypes, strict=False):
        x = x.transpose(1, form.heads).to(dtype)
        results.append(x.contiguous() if form.is_contiguous else x)
    return form.container(results) if form.container else results[0]
