"""Gives the loss good labels and then a bad one, and prints the error.

A device-side assert ends a process's use of the GPU, so this needs one of its own.
"""

import os
import sys
from contextlib import suppress

import interpreter_patch
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    interpreter_patch.apply()

from losses import loss_inputs, loss_of, step  # noqa: E402
from support import DEVICE, ON_GPU  # noqa: E402

mode, function = sys.argv[1], loss_of()
inputs, grad = loss_inputs(24, 70, 16), torch.ones((), device=DEVICE)
inputs["target"][::5] = -100
if mode == "compile":
    function = torch.compile(
        function, fullgraph=True, backend="inductor" if ON_GPU else "aot_eager"
    )


def call():
    step(function, inputs, grad)


call()
if mode == "graph":
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    call = graph.replay
if ON_GPU:
    torch.cuda.set_sync_debug_mode("error")
    call()
    torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
print("The good labels passed.", flush=True)

inputs["target"][7] = 70
try:
    with suppress(RuntimeError):  # A GPU may report the assert at any later launch.
        call()
    if ON_GPU:
        torch.cuda.synchronize()
except (IndexError, RuntimeError) as error:
    print(error, flush=True)
    os._exit(0)  # To free anything on that GPU would now abort.
