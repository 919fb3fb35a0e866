"""Trains a layer in two CPU processes, and checks that each gets the mean of the gradients."""

import copy
import sys

import interpreter_patch
import torch
import torch.distributed as dist
from catalogue import LINEAR_GELU
from subject import K, M, N, Subject
from support import randn

RANKS = 2


def train(rank, subject, store):
    torch.set_num_threads(1)  # A fork drops the pool, and autograd's threads would race to make it.
    dist.init_process_group("gloo", store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    layer = subject.module.LinearGeluTanh(K, N, dtype=torch.bfloat16)
    alone = copy.deepcopy(layer)
    own = dict(alone.named_parameters())
    model = torch.nn.parallel.DistributedDataParallel(layer)
    for _ in range(2):  # DDP reports a parameter that it missed only in the next step.
        layer.zero_grad()
        input, upstream = randn(RANKS, M, K), randn(RANKS, M, N)
        shares = []
        for each in range(RANKS):
            found = torch.autograd.grad(alone(input[each]), [*own.values()], upstream[each])
            shares.append(dict(zip(own, found, strict=True)))
            subject.check_gradients(shares[-1], upstream[each], input=input[each], **own)
        model(input[rank]).backward(upstream[rank])
        for name, parameter in layer.named_parameters():
            # DDP averages in the parameters' dtype, after each rank has rounded its share.
            assert torch.equal(parameter.grad, sum(share[name] / RANKS for share in shares))
    dist.destroy_process_group()
    print(f"rank {rank} agrees", flush=True)


torch.set_num_threads(1)
interpreter_patch.apply()
arguments = Subject(LINEAR_GELU), sys.argv[1]
torch.multiprocessing.start_processes(train, arguments, RANKS, start_method="fork")
