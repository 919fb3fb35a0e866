"""The site of an attention's RoPE

transformers' attentions call it as a global of their file. So each call runs a copy
of the attention's forward with globals of its own, and no other model notices.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.runtime.swap.blocks.reading import _fit_for_rope, _with_rope
from kgen.runtime.swap.blocks.trace import (
    _OF_ROPE,
    _BlockTrace,
    _is_attention,
    _note_function,
    _with_globals,
    _without_wrappers,
)
from kgen.runtime.swap.calls import (
    _FEW_ROWS,
    _LEFT_TO_COMPILE,
    _MIXED_DTYPES,
    _autocast_dtype,
    _obstacle,
    _Swap,
)
from kgen.runtime.swap.layers import _own_forward, _Unfit
from kgen.runtime.swap.reads import _change, _probing, _Reads
from kgen.runtime.swap.sites.site import _NEW_FORWARD, _OTHER_ARGUMENTS, _Owner, _Site

_ROPE = "apply_rotary_pos_emb"
_PROBED_WIDTH = 8  # Of the tables.


def _as_it_is(table: Tensor) -> Tensor:
    return table


def _doubled(table: Tensor) -> Tensor:
    return torch.cat([table, table], -1)


def _first_half_paired(table: Tensor) -> Tensor:
    return table[..., : table.shape[-1] // 2].repeat_interleave(2, -1)


class _Rotation(NamedTuple):
    table: Callable[
        [Tensor], Tensor
    ]  # What the kernel gets for the model's cos or sin.
    interleaved: bool


_ROTATIONS = (
    _Rotation(_as_it_is, interleaved=False),  # Llama's,
    _Rotation(_as_it_is, interleaved=True),  # Cohere's,
    _Rotation(_doubled, interleaved=False),  # gpt-oss's,
    _Rotation(_first_half_paired, interleaved=True),  # and GLM's.
)


def _does(function: Callable, rotation: _Rotation, trace: _BlockTrace) -> bool:
    """It is tried on whole heads and on wider ones, and may refuse one of those."""
    cos, sin = (trace.random(2, 3, _PROBED_WIDTH) for _ in "cs")
    tables = rotation.table(cos), rotation.table(sin)
    agreements = []
    for size in tables[0].shape[2], tables[0].shape[2] + 4:
        heads = trace.random(2, 5, 3, size), trace.random(2, 1, 3, size)
        wanted = [_with_rope(x, *tables, rotation.interleaved) for x in heads]
        with contextlib.suppress(RuntimeError, TypeError):
            with trace:
                results = function(*heads, cos, sin)
            pairs = zip(results, wanted, strict=True)  # It may work in float32.
            agreements += [torch.allclose(*pair, atol=1e-5) for pair in pairs]
    return bool(agreements) and all(agreements)


def _keeps_dtype(function: Callable, trace: _BlockTrace) -> bool:
    """Whether q keeps its dtype beside wider tables, as in OLMo."""
    table = trace.random(1, 1, _PROBED_WIDTH)
    q = table[None].float()
    with contextlib.suppress(RuntimeError):
        return function(q, q, table, table)[0].dtype == q.dtype
    return False


@dataclass(frozen=True)
class _Rope(_Site):
    inner: Callable  # The attention's forward without its wrappers,
    renamed: frozenset[str]  # and the keywords that those would rename.
    rotation: _Rotation
    keeps_dtype: bool
    reads: _Reads

    @classmethod
    def is_served(cls, kernels: Any) -> bool:
        return "rope" in kernels

    @classmethod
    def find(cls, module: Any, itemsize: int) -> _Site | None:
        if not _is_attention(module):
            return None
        trace = _BlockTrace(module, training=False)
        trace.allowed = _OF_ROPE
        with contextlib.suppress(_Unfit), _probing():  # It need not have RoPE at all.
            inner, renamed = _without_wrappers(module)
            if _ROPE not in inner.__code__.co_names:
                return None
            function = _note_function(trace.record, inner, _ROPE)
            for rotation in _ROTATIONS:
                if _does(function, rotation, trace):
                    found = inner, frozenset(renamed), rotation
                    keeps = _keeps_dtype(function, trace)
                    reads = trace.record.finished()
                    return cls("rope", _own_forward(module), *found, keeps, reads)
        return None

    def rows_needed(self, module: Any, width: int) -> int:
        return 0

    def call(
        self, owner: _Owner, module: Any, forward: Callable, args: tuple, kwargs: dict
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            reason: str | None = _LEFT_TO_COMPILE
        elif _own_forward(module) is not self.forward:
            reason = _NEW_FORWARD
        elif not self.renamed.isdisjoint(kwargs):
            reason = _OTHER_ARGUMENTS
        else:
            reason = _change(module, self.reads)
        if reason := owner.decide(module, reason):
            owner.count(reason)
            return forward(module, *args, **kwargs)
        rotate = functools.partial(self.rotate, owner, module)
        return _with_globals(self.inner, {_ROPE: rotate})(module, *args, **kwargs)

    def rotate(self, owner: _Owner, module: Any, *args: Any, **kwargs: Any) -> Any:
        reason: str | None = _OTHER_ARGUMENTS
        if not kwargs and [type(x) for x in args] == [Tensor] * 4:
            q, k, tables = *args[:2], tuple(map(self.rotation.table, args[2:]))
            reason = self.flaw(owner.swap, q, k, tables)
        reason = owner.decide(module, reason)
        owner.count(reason)
        if reason:
            return self.inner.__globals__[_ROPE](*args, **kwargs)
        return owner.swap.kernels["rope"](
            q, k, *tables, interleaved=self.rotation.interleaved
        )

    def flaw(self, swap: _Swap, q: Tensor, k: Tensor, tables: tuple) -> str | None:
        if q.dim() != 4 or (q.shape[:1], q.shape[2:]) != (k.shape[:1], k.shape[2:]):
            return "its q and k are unusual"
        (batch, _, length, size), width = q.shape, tables[0].shape[-1]
        if batch * length < self.min_rows:
            return _FEW_ROWS
        if width % 2 or not 0 < width <= size:
            return "its tables for RoPE are unusual"
        if not _fit_for_rope(tables, (batch, length, width), q.device):
            return "its tables for RoPE are unusual"
        widens = tables[0].dtype != q.dtype and not self.keeps_dtype
        if widens and not _autocast_dtype(q):  # Which would narrow q and k again.
            return _MIXED_DTYPES
        return _obstacle(swap.dtypes, q, k)
