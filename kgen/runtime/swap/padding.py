"""Leaving out the pads that nobody can see

Only a caller that keeps the hidden states to itself may ask for it, as a fused head
does.
"""

from typing import Any

import torch
from torch import Tensor

from kgen.runtime.swap.backbone import _attention_of, _backbone_flaw, _blocks_of
from kgen.runtime.swap.blocks.rows import _LIVE_ROWS, _LiveRows
from kgen.runtime.swap.calls import _INTERPRETED, _interception, _Swap

_MOST_LIVE = 0.92  # With a larger share of the rows, moving them costs what it saves.
_KNOWN_KEYWORDS = {
    "input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache",
    "return_dict", "output_router_logits", "num_items_in_batch", "shift_labels",
}  # fmt: skip


def _call_flaw(backbone: Any, args: tuple, kwargs: dict, counted: Tensor) -> str | None:
    mask, config = kwargs["attention_mask"], backbone.config
    if type(mask) is not Tensor or mask.dim() != 2 or mask.shape != counted.shape:
        return "its mask is not (B, S)"
    if not (mask.is_cuda or _INTERPRETED) or _interception():
        return "its blocks cannot be fused"
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured"
    for name in "output_hidden_states", "output_attentions":
        if kwargs.get(name) or getattr(config, name, False):
            return f"{name} would show the pads"
    for name, value in kwargs.items():
        is_off = value is None or (value is False and name.startswith("output_"))
        if name not in _KNOWN_KEYWORDS and not is_off:
            return f"it was given {name}"
    return "its arguments are not all named" if args else None


def _gives_zeros_to_the_blind(implementation: str, mask: Tensor) -> bool:
    """Whether a row that may see no token gets zeros, and no mix of every row."""
    if implementation == "sdpa":
        return not (mask.is_cuda and torch.backends.cuda.cudnn_sdp_enabled())
    return "flash" in implementation


def _needs_no_mask(backbone: Any, kwargs: dict) -> bool:
    """If the pads come last. Without a mask, positions that restart mean packing."""
    config = backbone.config
    attentions = map(_attention_of, _blocks_of(backbone))
    return (
        config._attn_implementation in ("sdpa", "eager")  # Flash skips masked pads.
        and kwargs.get("position_ids") is None
        and getattr(config, "is_causal", True)
        and all(getattr(x, "is_causal", False) for x in attentions)
    )


def _rows_to_keep(live: int, total: int) -> int:
    """One more than are live, and rounded up so that steps share their plans."""
    grain = min(max(total // 64, 1), 128)
    grain = 1 << grain.bit_length() - 1
    return (live // grain + 1) * grain


class _WithoutPads:
    """Stands for a backbone in one call. `counted` marks what the head will read."""

    def __init__(self, swap: _Swap, backbone: Any, counted: Tensor) -> None:
        self.swap, self.backbone, self.counted = swap, backbone, counted
        self.live: _LiveRows | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("attention_mask") is None or "block" not in self.swap.kernels:
            return self.backbone(*args, **kwargs)
        if reason := _call_flaw(self.backbone, args, kwargs, self.counted):
            self.swap.pads_kept[reason] += 1
            return self.backbone(*args, **kwargs)
        output = self.backbone(**kwargs | self.further_keywords(kwargs))
        if self.live and getattr(output, "router_logits", None):
            output.router_logits = tuple(map(self.padded_rows, output.router_logits))
        return output

    def further_keywords(self, kwargs: dict) -> dict[str, Any]:
        kept = kwargs["attention_mask"].bool()
        counted_pads = self.counted.to(kept.device) & ~kept
        if not _gives_zeros_to_the_blind(
            self.backbone.config._attn_implementation, kept
        ):
            # Such a pad may read every other.
            counted_pads = counted_pads.any(1, keepdim=True)
        is_live, has_gap = kept | counted_pads, (kept[:, 1:] > kept[:, :-1]).any()
        facts = is_live.sum(), has_gap | counted_pads.any()
        live, is_mask_needed = torch.stack(facts).tolist()  # The one wait for the GPU.

        total, rows = kept.numel(), _rows_to_keep(live, kept.numel())
        drops_mask = not is_mask_needed and _needs_no_mask(self.backbone, kwargs)
        keywords: dict[str, Any] = {"attention_mask": None} if drops_mask else {}
        if rows > _MOST_LIVE * total:
            self.swap.rows["all"] += total
            # Even so, attention is faster with no mask. transformers drops a full one.
            gains = drops_mask and live < total
            is_unseen = gains and not _backbone_flaw(self.backbone, self.swap.chains)
            return keywords if is_unseen else {}
        if reason := _backbone_flaw(self.backbone, self.swap.chains):
            self.swap.pads_kept[reason] += 1
            return {}
        self.swap.rows.update({"all": total, "left out": total - rows})
        blocks = _blocks_of(self.backbone)
        self.live = _LiveRows(is_live, rows, blocks[0], blocks[-1])
        return keywords | {_LIVE_ROWS: self.live}

    def padded_rows(self, x: Tensor) -> Tensor:
        """A router's loss takes a row for each place, and applies the mask itself."""
        assert self.live is not None
        if len(x) != self.live.places.numel():  # Its block stepped aside.
            return x
        return self.live.padded(x[None])[0].flatten(0, 1)
