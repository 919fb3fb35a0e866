"""bitsandbytes' nf4, as a peer for one layer and as the weights of a whole model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import bitsandbytes as bnb
import torch
from torch import Tensor, nn

from kgen.bench.run import device_time
from kgen.cases.jobs import Job
from kgen.measure.contenders import load_module
from kgen.measure.inputs import make_sets
from kgen.measure.results import Timing
from kgen.measure.timing import time_pair

TOLERANCE = 0.01  # Of the result's norm. Each side rounds to bf16 in its own places.


def against_bitsandbytes(job: Job) -> Iterator[Timing]:
    """On the same stored weights: with plain scales, and with nested ones. Then against torch."""
    function, sets = job.target.function(load_module(job.target.path)), make_sets(job)
    for name, is_nested in ("bitsandbytes", False), ("nested", True):
        theirs, ours = [], []
        for tensors, _ in sets:
            x, (packed, state) = tensors["input"], _quantised(tensors["weight"], is_nested)
            stored = packed.view(job.case.n, -1), state.absmax.view(job.case.n, -1)
            nested = (state.state2.code, state.state2.absmax, state.offset) if is_nested else None
            theirs.append(partial(bnb.matmul_4bit, x, packed, state))
            ours.append(partial(function, x, *stored, nested=nested))
        wanted, found = theirs[0]().float(), ours[0]().float()
        if not (found - wanted).norm() <= TOLERANCE * wanted.norm():
            raise AssertionError(f"the result is not that of {name}")
        yield Timing(name, *time_pair(theirs, ours))
    yield from device_time(replace(job, baselines=("torch",)))


def _quantised(weight: Tensor, is_nested: bool) -> tuple[Tensor, Any]:
    return bnb.functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=is_nested)


def quantise_blocks(model: Any, *, keep_wide: bool) -> None:
    """As `from_pretrained` does for QLoRA. `keep_wide` only rounds the weights to those values."""
    for name, layer in [*model.model.layers.named_modules()]:
        if not isinstance(layer, nn.Linear):
            continue
        if keep_wide:
            layer.weight.data = bnb.functional.dequantize_4bit(*_quantised(layer.weight.data, True))
            continue
        n, k = layer.weight.shape
        new = bnb.nn.Linear4bit(k, n, False, torch.bfloat16, quant_type="nf4", device="meta")
        new.weight = bnb.nn.Params4bit(layer.weight.data, quant_type="nf4", module=new)
        new.bias = layer.bias
        model.model.layers.set_submodule(name, new.to(layer.weight.device))
    model.is_loaded_in_4bit = not keep_wide  # peft chooses its layers by this.
