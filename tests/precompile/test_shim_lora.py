"""The shim of a layer with an adapter plans what its calls ask Triton for."""

from functools import partial

import pytest
import torch
from shim_probes import launched, planned

BF16, N, K = torch.bfloat16, 384, 512
ROWS = [range(1, 20), range(4096, 4097)]


def train(name, rank, dropout, module):
    def leaf(*shape):
        return torch.empty(shape, dtype=BF16, requires_grad=True)

    weight = torch.ones(N, K, dtype=BF16)
    frozen = module.quantize(weight) if "int4" in name else [weight]
    for m in (*ROWS[0], *ROWS[1]):
        x, *others = leaf(m, K), leaf(rank, K), leaf(N, rank), leaf(N)
        result = getattr(module, name)(x, *frozen, *others, lora_input=x + 0 if dropout else None)
        torch.autograd.grad(result, [x, *others], torch.empty_like(result))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, rank, dropout",
    [("linear_lora", 16, False), ("linear_lora", 12, True), ("linear_int4_lora", 8, False)],
)
def test_flags_describe_the_call(apart, form, name, rank, dropout):
    path = form(f"{name}_bf16")
    flags = {"backward": True, "grad": "dense", "frozen": "weight", "lora_input": dropout}
    found = apart(planned, path, [(each, N, K) for each in ROWS], gpu="h100", rank=rank, **flags)
    assert found == apart(launched, path, partial(train, name, rank, dropout))
