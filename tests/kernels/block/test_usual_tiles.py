"""How many kernels a block needs as its rows change. Nothing is launched."""

import torch
from paths import launches, pretending
from support import DEVICE, load


def kernels_for(counts):
    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)

    module = load("mlp")
    weights = empty(8192, 2048), empty(8192, 2048), empty(2048, 8192)
    with (
        pretending(module, arch="sm_90", sms=132, shared=232_448),
        launches(module, run=False) as launched,
    ):
        for rows in counts:
            result = module.mlp(empty(rows, 2048), *weights)
            result.backward(torch.empty_like(result))
    return set(launched)


def test_rows_that_keep_changing_share_few_kernels():
    """With the best tiles for each count, they would need about twice as many."""
    assert 1 < len(kernels_for(rows for rows in range(2688, 5505, 128) if rows % 1024)) <= 16
