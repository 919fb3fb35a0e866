"""Times `experts` against transformers' own layer, with its grouped_mm implementation."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

from kgen.cases.jobs import Job
from kgen.measure.accuracy import check
from kgen.measure.contenders import contender, step
from kgen.measure.inputs import Tensors, make_grad, make_inputs
from kgen.measure.reference import Function
from kgen.measure.results import Timing
from kgen.measure.timing import time_pair


def against_transformers(job: Job) -> Iterator[Timing]:
    inputs = make_inputs(job), make_grad(job)
    ours = partial(step, contender(job, job.target))
    check(job, ours, *inputs)
    for name in map(str, job.baselines):
        theirs = partial(step, their_layer(job, compiled=name == "compiled"), *inputs)
        yield Timing(name, *time_pair([theirs], [partial(ours, *inputs)]))


def their_layer(job: Job, *, compiled: bool) -> Function:
    case = job.case
    config = Qwen3MoeConfig(
        num_experts=case.batch, hidden_size=case.k, moe_intermediate_size=case.n
    )
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        layer = Qwen3MoeExperts(config)
    torch.compiler.reset()
    forward = torch.compile(layer, fullgraph=True, dynamic=False) if compiled else layer

    def call(tensors: Tensors) -> Tensor:
        weights = {"gate_up_proj": tensors["gate_up_weight"], "down_proj": tensors["down_weight"]}
        vars(layer)["_parameters"].update(weights)
        return forward(tensors["input"], tensors["top_k_index"], tensors["top_k_weights"])

    return call
