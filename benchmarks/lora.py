"""Times a layer with an adapter against peft's: float32 adapters of rank 16, under autocast."""

from collections.abc import Callable, Iterator
from functools import partial

import peft
import torch
from torch import Tensor

from kgen.cases.jobs import Job
from kgen.measure.accuracy import check
from kgen.measure.contenders import contender, load_module, step
from kgen.measure.inputs import RANK, Tensors, make_grad, make_inputs
from kgen.measure.quantised import as_arguments
from kgen.measure.reference import Function
from kgen.measure.results import Timing
from kgen.measure.timing import time_pair

SCALING = 2


def against_peft(job: Job, dropout: float) -> Iterator[Timing]:
    """peft gets the wide weight, even where the module reads a quantised one."""
    tensors, grad = make_inputs(job), make_grad(job)
    check(job, partial(step, contender(job, job.target)), tensors, grad)
    tensors |= {name: tensors[name].float() for name in ("lora_a", "lora_b")}
    function = job.target.function(load_module(job.target.path))

    def ours(tensors: Tensors) -> Tensor:
        dropped = torch.nn.functional.dropout(tensors["input"], dropout) if dropout else None
        return function(**as_arguments(tensors), scaling=SCALING, lora_input=dropped)

    def calls(side: Function) -> list[Callable[[], object]]:
        return [partial(step, torch.autocast("cuda", torch.bfloat16)(side), tensors, grad)]

    for name in map(str, job.baselines):
        theirs = their_layer(job, dropout, compiled=name == "compiled")
        yield Timing(name, *time_pair(calls(theirs), calls(ours)))


def their_layer(job: Job, dropout: float, *, compiled: bool) -> Function:
    config = peft.LoraConfig(
        r=RANK, lora_alpha=SCALING * RANK, lora_dropout=dropout, target_modules=["0"]
    )
    plain = torch.nn.Linear(job.case.k or 1, job.case.n, bias=False, device="meta")
    layer = peft.inject_adapter_in_model(config, torch.nn.Sequential(plain))[0]
    torch.compiler.reset()
    forward = torch.compile(layer, fullgraph=True, dynamic=False) if compiled else layer
    holders = {"weight": plain, "lora_a": layer.lora_A.default, "lora_b": layer.lora_B.default}

    def call(tensors: Tensors) -> Tensor:
        for name, holder in holders.items():
            vars(holder)["_parameters"]["weight"] = tensors[name]
        return forward(tensors["input"])

    return call
