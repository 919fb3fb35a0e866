"""A swapped model against the unchanged one, on two CPU ranks that have different data."""

import sys
from pathlib import Path

import interpreter_patch
import torch
import torch.distributed as dist
from families import tiny_model
from support import import_file
from swapping import assert_same, batch, step
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh, parallel


def ddp(model, mesh):
    return torch.nn.parallel.DistributedDataParallel(model)


def fsdp(model, mesh):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp_with_the_head_apart(model, mesh):
    fully_shard(model.lm_head, mesh=mesh)
    return fsdp(model, mesh)


def fsdp_with_the_norm_and_head_together(model, mesh):
    fully_shard([model.model.norm, model.lm_head], mesh=mesh)
    return fsdp(model, mesh)


def tensor_parallel(model, mesh):
    plan = dict.fromkeys(["gate_proj", "up_proj"], parallel.ColwiseParallel())
    plan["down_proj"] = parallel.RowwiseParallel()
    parallel.parallelize_module(model.model.layers[0].mlp, mesh, plan)
    return model


def whole_step(model, rank):
    found = step(model, **{name: x.roll(rank, 1) for name, x in batch().items()})
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in found.items()}


def compare(swap, mesh, wrap, swaps_first=True):
    model, unchanged = (tiny_model("llama", num_hidden_layers=1, vocab_size=104) for _ in range(2))
    report = swap(model, min_rows=0) if swaps_first else None
    model, unchanged = wrap(model, mesh), wrap(unchanged, mesh)
    report = report or swap(model, min_rows=0)
    rank = 0 if wrap is tensor_parallel else dist.get_rank()
    for _ in range(2):
        assert_same(whole_step(model, rank), whole_step(unchanged, rank))
    fused = {"loss": 2} if wrap is tensor_parallel else {"loss": 2, "gated_silu": 2}
    assert report.fused == fused, report
    report.undo()
    assert_same(whole_step(model, rank), whole_step(unchanged, rank))
    assert report.fused == fused
    if not dist.get_rank():
        print(wrap.__name__, "agrees")


def main(rank, folder, store):
    interpreter_patch.apply()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    swap, mesh = import_file(Path(folder, "swap.py"), "swap").swap, init_device_mesh("cpu", (2,))
    for wrap in ddp, fsdp, fsdp_with_the_head_apart, fsdp_with_the_norm_and_head_together:
        compare(swap, mesh, wrap)
    compare(swap, mesh, fsdp_with_the_head_apart, swaps_first=False)
    compare(swap, mesh, tensor_parallel)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, tuple(sys.argv[1:]), nprocs=2)
