"""The row of cases.csv for a call that a kernel got."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kgen.adopt.blocks import head_sizes, optional_tensors
from kgen.cases.case import NO_BIAS, Case


def case_of(kind: str, given: Mapping[str, Any]) -> Case | None:
    """None for a call that another's case covers, or that only swap makes."""
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    if kind == "rope":
        (_, heads, _, size), keys = tensors["q"].shape, tensors["k"].shape[1]
        words = ["rope", *head_sizes(size, keys, tensors["cos"].shape[2])]
        words += ["interleaved"] if given["interleaved"] else []
        return Case(1, heads * size, heads * size, given=" ".join(words))
    if kind.startswith(("block", "packed", "mlp_")):
        return _of_a_block(tensors, given)
    if kind.endswith("loss") or kind.startswith("linear_"):
        weight = tensors["linear_weight" if kind.endswith("loss") else "weight"]
        has_bias = bool({"bias", "linear_bias"} & tensors.keys())
        layout = "NT" if weight.stride(1) == 1 else "NN"
        n, k = weight.shape
        return Case(1, n, k, layout=layout, bias="column" if has_bias else NO_BIAS)
    return None


def _of_a_block(tensors: dict[str, Tensor], given: Mapping[str, Any]) -> Case:
    words = [name for name in optional_tensors(tensors) if name != "input"]
    words += ["centered"] if given.get("centered") else []
    weight = next(tensors[x] for x in ("q_weight", "qkv_weight", "gate_weight") if x in tensors)
    if weight.dtype == torch.float32 and torch.is_autocast_enabled(weight.device.type):
        words.append("autocast")
    if "q_weight" in tensors:
        size, (height, width) = given["head_dim"], tensors["q_weight"].shape
        words += ["bias"] if "q_bias" in tensors else []  # The projection is taken to be alike.
        words += ["residual", *head_sizes(size, len(tensors["k_weight"]) // size, rotated=0)]
    elif "qkv_weight" in tensors:
        height, width = tensors["qkv_weight"].shape
        words += ["bias"] if "qkv_bias" in tensors else []
        words += ["residual", "packed"]
    else:
        height, width = tensors["gate_weight"].shape
        words += [] if "up_weight" in tensors else ["ungated"]
    return Case(1, height, width, given=" ".join(words or ["nothing"]))
