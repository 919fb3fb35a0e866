"""Whether a backbone's blocks can pass only some rows to one another"""

import contextlib
import inspect
from typing import Any

import torch
from torch import nn

from kgen.runtime.swap.blocks.rows import _LIVE_ROWS
from kgen.runtime.swap.blocks.slots import _Token
from kgen.runtime.swap.install import _owner_of
from kgen.runtime.swap.layers import (
    _is_from,
    _is_fsdp_unit,
    _own_forward,
    _Unfit,
    _watcher,
)
from kgen.runtime.swap.sites.block import _Block
from kgen.runtime.swap.view import _View

_SEEN = "a hook would see the pads"


def _blocks_of(backbone: Any) -> list[Any]:
    """Without the wrappers by which torch checkpoints them."""
    layers = backbone._modules.get("layers") or ()
    return [x._modules.get("_checkpoint_wrapped_module", x) for x in layers]


def _is_a_chain(backbone: Any) -> bool:
    """Whether each block's result goes to the next alone, and at last to the norm."""
    results: list[Any] = []
    live, normed = _Token("the rows"), torch.empty(0)

    def expect_last_result(x: Any) -> None:
        if results and x is not results[-1]:
            raise _Unfit("it is no chain")

    def block(x: Any, *args: Any, **kwargs: Any) -> Any:
        expect_last_result(x)
        if kwargs[_LIVE_ROWS] is live:
            results.append(_Token("the hidden states"))
        return results[-1]

    def norm(x: Any) -> Any:
        expect_last_result(x)
        return normed

    forward = inspect.unwrap(_own_forward(backbone))
    layers = [_View(layer, {}, block) for layer in backbone.layers]
    stand_ins = {"layers": layers, "norm": norm, "rotary_emb": lambda *_, **__: None}
    x = torch.zeros(1, 2, backbone.config.hidden_size, device="cpu")
    with contextlib.suppress(Exception):  # A stand-in can make it raise anything.
        given = {"inputs_embeds": x, "use_cache": False, _LIVE_ROWS: live}
        output = forward(_View(backbone, stand_ins), **given)
        is_chain = len(results) == len(layers) and output.last_hidden_state is normed
        return is_chain and _is_from(forward, "transformers")
    return False


def _attention_of(block: Any) -> Any:
    owner: Any = _owner_of(block)
    return block._modules[owner.site.halves[int(block.training)].first.attention]


def _kind_of(module: Any) -> str:
    owner = None if module is None else _owner_of(module)
    return owner.site.kind if owner else ""


def _has_watcher(module: Any) -> bool:
    return _watcher(module, allowed_hooks=2 if _is_fsdp_unit(module) else 0) is not None


def _block_flaw(block: Any) -> str | None:
    owner = _owner_of(block)
    if owner is None or not isinstance(site := owner.site, _Block):
        return "a block is not fused"
    if block._compiled_call_impl is not None:
        return "a block is compiled"
    calls, others = site.calls(owner.swap, block), [block]
    for call in calls:
        if call and call.reason:
            return f"a block steps aside: {call.reason}"
    if calls.mlp is None:
        mlp = block._modules[site.halves[int(block.training)].second.mlp]
        if not _kind_of(mlp._modules.get("experts")).startswith("experts"):
            return "an MLP may mix its tokens"
        others += mlp.modules()
    return _SEEN if any(map(_has_watcher, others)) else None


def _backbone_flaw(backbone: Any, chains: dict) -> str | None:
    """`chains` remembers what _is_a_chain has found."""
    blocks, norm = _blocks_of(backbone), backbone._modules.get("norm")
    if not blocks:
        return "a block is not fused"
    if len(set(blocks)) < len(blocks):
        return "a block is run twice"
    for block in blocks:
        if reason := _block_flaw(block):
            return reason
    key = _own_forward(backbone), len(blocks), backbone.config.num_hidden_layers
    if key not in chains:
        chains[key] = _is_a_chain(backbone)
    is_norm = _kind_of(norm) == "norm" or type(norm) in (nn.RMSNorm, nn.LayerNorm)
    if not (chains[key] and is_norm):
        return "the model does more than run its blocks in turn"
    return _SEEN if _has_watcher(backbone) or _has_watcher(norm) else None
