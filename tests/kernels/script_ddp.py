"""Trains a layer in two CPU processes, and checks that each gets the mean of the gradients."""

import sys

import interpreter_patch
import torch
import torch.distributed as dist
from catalogue import LINEAR_GELU
from subject import K, M, N, Subject
from support import randn

RANKS = 2


def train(rank, subject, store):
    dist.init_process_group("gloo", store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    layer = subject.module.LinearGeluTanh(K, N, dtype=torch.bfloat16)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    parameters = dict(layer.named_parameters())
    for _ in range(2):  # DDP reports a parameter that it missed only in the next step.
        layer.zero_grad()
        input, upstream = randn(RANKS, M, K), randn(RANKS, M, N)
        model(input[rank]).backward(upstream[rank])
        found = {name: parameter.grad for name, parameter in parameters.items()}
        subject.check_gradients(found, upstream / RANKS, input=input, **parameters)
    dist.destroy_process_group()
    print(f"rank {rank} agrees", flush=True)


torch.set_num_threads(1)
interpreter_patch.apply()
arguments = Subject(LINEAR_GELU), sys.argv[1]
torch.multiprocessing.start_processes(train, arguments, RANKS, start_method="fork")
