"""A head that two CPU ranks share gives what the whole one does, and is never gathered."""

import os
import sys

import interpreter_patch
import torch
import torch.distributed as dist
from losses import TENSORS, loss_inputs
from support import load_function
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode

TOKENS, WORDS, WIDTH = 6, 131, 16
CAP = '--name capped_{} --epilogue "cap * tanh(x / cap)" --input cap:scalar'
CASES = [
    ("linear_cross_entropy", {}),
    ("linear_cross_entropy", {"reduction": "none", "label_smoothing": 0.2}),
    (f"linear_cross_entropy {CAP.format('loss')}", {"reduction": "sum", "cap": 2.0}),
    ("linear_log_probs", {"temperature": 0.7}),
    (f"linear_log_probs {CAP.format('log_probs')}", {"cap": 2.0}),
]


class Exchanges(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(each.__name__ == "DTensor" for each in types):
            return NotImplemented
        if "c10d" in func.namespace:
            self.largest = max(self.largest, args[0].numel())
        return func(*args, **kwargs or {})


def step(function, given, options):
    leaves = [given[name].requires_grad_() for name in TENSORS]
    results = function(**given, **options)
    results = results if isinstance(results, tuple) else (results,)
    return *results, *torch.autograd.grad(sum(x.square().sum() for x in results[:2]), leaves)


def main(rank, store):
    interpreter_patch.apply()
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    whole = loss_inputs(TOKENS, WORDS, WIDTH, torch.float32)
    whole["target"] = torch.tensor([0, 65, 66, -100, 130, 7])
    shared = {
        name: distribute_tensor(x, mesh, [Shard(0) if name.startswith("linear") else Replicate()])
        for name, x in whole.items()
    }
    for command, options in CASES:
        function = load_function(f"{command} --dtype fp32")
        with Exchanges() as exchanges:
            found = step(function, shared, options)
        assert 0 < exchanges.largest <= TOKENS * WIDTH, exchanges.largest
        found = [x.full_tensor() for x in found]
        torch.testing.assert_close(found, [*step(function, whole, options)], atol=1e-4, rtol=1e-4)
        if not rank:
            print(command, "agrees", flush=True)
    dist.barrier()
    os._exit(0)  # gloo's threads may abort the process while Python shuts down.


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, tuple(sys.argv[1:]), nprocs=2)
