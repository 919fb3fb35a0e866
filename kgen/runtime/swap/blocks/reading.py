"""Reading a probe's steps as the two halves of a block"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.runtime.swap.blocks.slots import _OTHER_KEYWORDS, _as_form, _Replay
from kgen.runtime.swap.blocks.trace import (
    _PROBED_TOKENS,
    _BlockTrace,
    _NormKind,
    _ProbedStep,
)
from kgen.runtime.swap.calls import _CASTABLE
from kgen.runtime.swap.layers import _Unfit
from kgen.runtime.swap.reads import _Reads, _without_layers

_UNUSUAL = "it is not the usual decoder block"


class _NormAt(NamedTuple):
    name: str
    kind: _NormKind


class _FirstHalf(NamedTuple):
    """The first two names are of the block's children, and the rest of attention's."""

    attention: str
    norms: tuple[_NormAt, _NormAt | None]  # Before it and after it.
    layers: tuple[str, ...]  # For q, k and v, or one for all three.
    heights: tuple[int, ...]  # Of q, k and v.
    head_norms: tuple[_NormAt | None, ...]
    head_dim: int
    rotated: int  # The width of RoPE's tables, or 0 without RoPE.
    cache: str  # Its name among the block's parameters.
    update: _Replay
    eager_attention: Callable
    attend: _Replay
    projection: str


class _SecondHalf(NamedTuple):
    mlp: str
    norms: tuple[_NormAt, _NormAt | None]


class _Halves(NamedTuple):
    first: _FirstHalf
    second: _SecondHalf
    reads: _Reads


def _is_same(one: Any, other: Tensor) -> bool:
    is_alike = isinstance(one, Tensor) and one.shape == other.shape
    return is_alike and torch.allclose(one, other, rtol=1e-9, atol=1e-9)


def _expect_usual(condition: Any) -> None:
    if not condition:
        raise _Unfit(_UNUSUAL)


def _with_rope(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    pairs, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if interleaved:
        turned = torch.stack([-pairs[..., 1::2], pairs[..., ::2]], -1).flatten(-2)
    else:
        first, second = pairs.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    return torch.cat([pairs * cos[:, None] + turned * sin[:, None], rest], -1)


def _fit_for_rope(tables: tuple, shape: tuple[int, ...], device: torch.device) -> bool:
    """`shape` is (B, S, R). A table may serve the whole batch."""
    return all(
        type(table) is Tensor
        and table.shape in (shape, (1, *shape[1:]))
        and table.shape == tables[0].shape
        and table.device == device
        and table.dtype in _CASTABLE
        and not table.requires_grad
        for table in tables
    )


class _Reader:
    """Takes the steps in their order, and checks what each was given."""

    def __init__(self, trace: _BlockTrace) -> None:
        self.trace, self.steps = trace, deque(trace.steps)

    def take(self, what: str, input: Tensor | None = None) -> _ProbedStep:
        _expect_usual(self.steps and self.steps[0].what == what)
        step = self.steps.popleft()
        if input is not None:
            _expect_usual(_is_same(step.inputs[0], input) and not step.kwargs)
        return step

    def norm(self, x: Tensor, among: int = 1) -> tuple[_NormAt | None, Tensor]:
        """The norm of x, if one of the next `among` steps is that, and its result."""
        for i, step in enumerate([*self.steps][:among]):
            is_norm = isinstance(step.what, _NormKind) and not step.kwargs
            if is_norm and _is_same(step.inputs[0], x):
                del self.steps[i]
                return _NormAt(step.name, step.what), step.output
        return None, x

    def first_norm(self, x: Tensor) -> tuple[_NormAt, Tensor]:
        norm, normed = self.norm(x)
        if norm is None:
            raise _Unfit(_UNUSUAL)
        return norm, normed

    def head_norm(self, heads: Tensor) -> tuple[_NormAt | None, Tensor]:
        """It may come before the heads' axis is moved, or after."""
        norm, normed = self.norm(heads, among=2)
        if norm is None:
            norm, normed = self.norm(heads.transpose(1, 2), among=2)
            normed = normed.transpose(1, 2)
        return norm, normed

    def replay(self, step: _ProbedStep, tensors: int) -> _Replay:
        names = self.trace.names
        if step.what != "cache":  # A real call has that number only for its cache.
            names = {key: name for key, name in names.items() if name != "layer_idx"}
        args = tuple(_as_form(x, names) for x in step.inputs[tensors:])
        return _Replay(args, _as_form(step.kwargs, names))

    def first_half(self, x: Tensor, tables: tuple) -> tuple[_FirstHalf, Tensor]:
        norm, normed = self.first_norm(x)
        attention = next((x for x in self.steps if x.what == "attention"), None)
        if attention is None:
            raise _Unfit(_UNUSUAL)
        layers = [
            step
            for step in self.steps
            if step.what == "layer" and _is_same(step.inputs[0], normed)
        ]
        self.steps = deque(x for x in self.steps if all(x is not y for y in layers))
        size = attention.inputs[0].shape[3]
        heights = [heads.shape[1] * size for heads in attention.inputs[:3]]
        widths = [step.output.shape[2] for step in layers]
        _expect_usual(widths in (heights, [sum(heights)]) and heights[1] == heights[2])
        parts = torch.cat([step.output for step in layers], 2).split(heights, 2)
        q, k, v = (part.unflatten(2, (-1, size)).transpose(1, 2) for part in parts)

        (q_norm, q), (k_norm, k) = self.head_norm(q), self.head_norm(k)
        has_rope = not _is_same(attention.inputs[0], q)
        if has_rope:
            q, k = _with_rope(q, *tables), _with_rope(k, *tables)
        cache, update = "", _Replay((), _as_form({}, {}))
        if self.steps[0].what == "cache":
            step = self.take("cache")
            _expect_usual(all(map(_is_same, step.inputs[:2], (k, v))))
            cache, update, (k, v) = step.name, self.replay(step, 2), step.output
        _expect_usual(all(map(_is_same, self.take("attention").inputs[:3], (q, k, v))))
        projection = self.take("layer", attention.output.flatten(2))
        last_norm, result = self.norm(projection.output)
        half = _FirstHalf(
            attention=attention.name,
            norms=(norm, last_norm),
            layers=tuple(step.name for step in layers),
            heights=tuple(heights),
            head_norms=(q_norm, k_norm),
            head_dim=size,
            rotated=tables[0].shape[2] if has_rope else 0,
            cache=cache,
            update=update,
            eager_attention=self.trace.eager_attention,
            attend=self.replay(attention, 3),
            projection=projection.name,
        )
        return half, x + result

    def second_half(self, x: Tensor) -> tuple[_SecondHalf, Tensor]:
        norm, normed = self.first_norm(x)
        mlp = self.take("module", normed)
        last_norm, result = self.norm(mlp.output)
        return _SecondHalf(mlp.name, (norm, last_norm)), x + result


def _table_width(attention: Any) -> int:
    """A guess, which each real call's tables must then match."""
    rope = getattr(attention.config, "rope_parameters", None) or {}
    kinds = getattr(attention.config, "layer_types", None)
    if kinds and isinstance(getattr(attention, "layer_idx", None), int):
        rope = rope.get(kinds[attention.layer_idx]) or rope
    return int(attention.head_dim * rope.get("partial_rotary_factor", 1))


def _read_block(block: Any, attention: Any, training: bool, tokens: bool) -> _Halves:
    trace = _BlockTrace(block, training)
    x = trace.random(*_PROBED_TOKENS, attention.config.hidden_size)
    tables = tuple(trace.random(*_PROBED_TOKENS, _table_width(attention)) for _ in "cs")
    result = trace.run(x, tables, tokens)
    reader = _Reader(trace)
    first, x = reader.first_half(x, tables)
    second, x = reader.second_half(x)
    _expect_usual(_is_same(result, x) and not reader.steps)
    reads = trace.record.finished()
    objects, layers = dict(reads.objects), (*first.layers, first.projection)
    objects[first.attention] = _without_layers(objects[first.attention], layers)
    return _Halves(first, second, reads._replace(objects=tuple(objects.items())))


def _halves(block: Any, attention: Any, training: bool) -> _Halves:
    """It must do the same if its arguments are None, but for updating a cache."""
    found = _read_block(block, attention, training, tokens=True)
    first, bare = found.first, _read_block(block, attention, training, tokens=False)
    values = _Nothing({_OTHER_KEYWORDS: {}})
    _expect_usual(first.attend.filled(values) == bare.first.attend.filled(values))
    own = {name: getattr(first, name) for name in ("cache", "update", "attend")}
    _expect_usual((bare.first._replace(**own), bare.second) == found[:2])
    _expect_alike_norms(found)
    return found


class _Nothing(dict):
    def __missing__(self, name: str) -> None:
        return None


def _expect_alike_norms(halves: _Halves) -> None:
    """The norms of one op share their options, and those of heads are plain ones."""
    first = halves.first.norms[0].kind
    for norm in filter(None, halves.first.head_norms):
        if norm.kind != first._replace(centered=False, has_bias=False):
            raise _Unfit("its norms differ")
    before, after = halves.second.norms
    if after and after.kind[:3] != before.kind[:3]:
        raise _Unfit("its norms differ")
