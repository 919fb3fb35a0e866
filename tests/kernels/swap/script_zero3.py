"""Two optimiser steps under DeepSpeed's ZeRO-3 on two CPU ranks. Set DS_ACCELERATOR=cpu."""

import os
import sys
from pathlib import Path

import deepspeed
import interpreter_patch
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_grad, set_z3_leaf_modules
from families import tiny_config, tiny_model
from support import import_file
from swapping import assert_same, padded
from transformers import AutoModelForCausalLM

MASKS = ("11111100", "11000000"), ("11100000", "11111000")
SIZES = {"num_hidden_layers": 2, "vocab_size": 104}
# By default, weights this small would stay whole on every rank.
ZERO = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
ZERO |= {"reduce_bucket_size": 100_000, "stage3_prefetch_bucket_size": 10_000}
CONFIG = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True}


def whole(config):
    return tiny_model("llama", **SIZES)


def under_zero_init(config):
    torch.manual_seed(0)
    with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32):
        return AutoModelForCausalLM.from_config(tiny_config("llama", **SIZES))


def blocks_as_leaves(config):
    """ZeRO-3 then gathers a block at once, and hooks none of its parts."""
    model = whole(config)
    set_z3_leaf_modules(model, [type(model.model.layers[0])])
    return model


def train(build, config, swap, when):
    model = build(config)
    report = swap(model, min_rows=0) if when == "before" else None
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    report = swap(model, min_rows=0) if when == "after" else report
    found = {}
    for step in range(2):
        assert not any(x.numel() for x in model.parameters())  # All are sharded.
        loss = engine(**padded(*MASKS[dist.get_rank()]), use_cache=False).loss
        engine.backward(loss)
        found[f"loss {step}"] = loss.detach()
        found |= {f"{name} {step}": safe_get_full_grad(x) for name, x in model.named_parameters()}
        engine.step()
    return found, report


def compare(swap, build, fused, replaces_linear):
    config = CONFIG | {"zero_optimization": ZERO | {"memory_efficient_linear": replaces_linear}}
    expected, _ = train(build, config, swap, "never")
    for when in "before", "after":
        found, report = train(build, config, swap, when)
        assert_same(found, expected)
        assert report.fused[fused] == 4 if fused else not report.fused, report
        assert "its head has a hook" in repr(report), report
        if not dist.get_rank():
            print(f"{build.__name__}, swapped {when} initialize, agrees\n{report}", flush=True)


def main(rank, folder, store):
    interpreter_patch.apply()
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Or it would be compiled.
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    deepspeed.init_distributed("gloo")
    swap = import_file(Path(folder, "swap.py"), "swap").swap
    compare(swap, whole, "rope", replaces_linear=False)
    compare(swap, blocks_as_leaves, "block", replaces_linear=False)
    # DeepSpeed's default comes last, since F.linear is never put back.
    compare(swap, whole, None, replaces_linear=True)
    compare(swap, under_zero_init, None, replaces_linear=True)
    dist.barrier()
    os._exit(0)  # gloo's threads may abort the process while Python shuts down.


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, tuple(sys.argv[1:]), nprocs=2)
