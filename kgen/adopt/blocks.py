"""The cases of a block's ops. Their column `given` tells a shim what the calls hold."""

from collections.abc import Iterable, Iterator
from typing import Any

from kgen.cases.case import Case
from kgen.runtime.swap.blocks.gathering import _gather_first_half, _gather_second_half, _Gathered
from kgen.runtime.swap.blocks.reading import _table_width
from kgen.runtime.swap.sites.block import _Block
from kgen.runtime.swap.sites.rope import _Rope

_LAYERS = "q", "k", "v", "qkv", "gate", "up", "down"
_OF_EVERY_CALL = {"weight", *(f"{layer}_weight" for layer in _LAYERS)}


def calls_of(block: Any, site: _Block) -> Iterator[tuple[str, Case]]:
    (first, second, _), layers = site.halves[block.training], site.mlps[block.training]
    qkv, projection = _gather_first_half(block, first)
    queries, keys, _ = first.heights
    given = [*_optional(qkv), *_optional(projection), "residual"]
    given += head_sizes(first.head_dim, keys // first.head_dim, first.rotated)
    given += ["centered"] if first.norms[0].kind.centered else []
    yield "block", Case(1, queries, qkv.tensors()["q_weight"].shape[1], given=" ".join(given))

    if layers:
        call = _gather_second_half(block, second, layers)
        switches = ["centered"] if second.norms[0].kind.centered else []
        if not call.reason:
            yield layers.kind, mlp_case(call, "residual", *switches)


def mlp_case(call: _Gathered, *more: str) -> Case:
    gate = ["ungated"] if "up_weight" in call.options else []
    given = [*_optional(call), *gate, *more] or ["nothing"]
    inner, width = call.tensors()["gate_weight"].shape
    return Case(1, inner, width, given=" ".join(given))


def rope_case(attention: Any, site: _Rope) -> Case | None:
    """None if the attention does not name its sizes as transformers' usual one does."""
    config, size = getattr(attention, "config", None), getattr(attention, "head_dim", None)
    heads = getattr(config, "num_attention_heads", None)
    if not (config and isinstance(size, int) and isinstance(heads, int)):
        return None
    keys = getattr(config, "num_key_value_heads", None) or heads
    given = ["rope", *head_sizes(size, keys, _table_width(attention))]
    given += ["interleaved"] if site.rotation.interleaved else []
    return Case(1, heads * size, config.hidden_size, given=" ".join(given))


def _optional(call: _Gathered) -> list[str]:
    return optional_tensors(call.tensors())


def optional_tensors(names: Iterable[str]) -> list[str]:
    return [name for name in names if name not in _OF_EVERY_CALL]


def head_sizes(size: int, keys: int, rotated: int) -> list[str]:
    tables = ["cos", "sin", f"rotated={rotated}"] if rotated else []
    return [*tables, f"head_dim={size}", f"kv_heads={keys}"]
