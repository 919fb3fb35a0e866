"""Blocks, padding and the head on two CPU ranks, of which one has fewer live rows, or none."""

import os
import sys
from pathlib import Path

import interpreter_patch
import torch
import torch.distributed as dist
from families import tiny_model
from script_two_ranks import ddp, fsdp, fsdp_with_the_norm_and_head_together
from support import import_file
from swapping import assert_same, padded, step
from torch.distributed.tensor import DTensor, init_device_mesh

MASKS = [("11111100", "11000000"), ("00000000", "00000000"), ("11111111", "11111111")]


def compare(swap, mesh, wrap, is_checkpointed=False):
    model, unchanged = (tiny_model("llama", num_hidden_layers=2, vocab_size=104) for _ in range(2))
    report = swap(model, min_rows=0)
    for each in (model, unchanged) * is_checkpointed:
        each.gradient_checkpointing_enable()
    model, unchanged = wrap(model, mesh), wrap(unchanged, mesh)

    def whole_step(each, masks):
        found = step(each, **padded(*masks), num_items_in_batch=8)
        return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in found.items()}

    for masks in MASKS[dist.get_rank() :][:2]:
        assert_same(whole_step(model, masks), whole_step(unchanged, masks))
    assert report.rows_left_out > 0.4 and report.fused["loss"] == 2, report
    assert not report.stepped_aside, report
    if not dist.get_rank():
        print(wrap.__name__, "agrees", flush=True)


def main(rank, folder, store):
    interpreter_patch.apply()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    swap, mesh = import_file(Path(folder, "swap.py"), "swap").swap, init_device_mesh("cpu", (2,))
    compare(swap, mesh, ddp)
    compare(swap, mesh, fsdp, is_checkpointed=True)
    compare(swap, mesh, fsdp_with_the_norm_and_head_together)
    dist.barrier()
    os._exit(0)  # gloo's threads may abort the process while Python shuts down.


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, tuple(sys.argv[1:]), nprocs=2)
