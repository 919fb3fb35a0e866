"""Runs one group of checks on DTensors in two CPU processes, and reports every failure.

The arguments are a file for the ranks to meet in, the group, and what is imported first.
"""

import importlib
import itertools
import sys
import traceback
from datetime import timedelta
from functools import partial

import adapters
import groups
import interpreter_patch
import losses
import pytest
import quantised_weights
import torch
import torch.distributed as dist
from catalogue import BADDBMM, CAPPED, FP32, GATE
from paths import launches
from subject import Subject, gradients
from support import load, randn
from torch import nn

RANKS = 2
# In fp32, since the error bound has no room for partial sums that were each rounded to bf16.
LINEAR, FUSED = "linear --dtype any", "linear --activation gelu --dtype fp32"
GROUPS = {
    "block": ["linear"],
    "styles": [LINEAR, FUSED],
    "matrices": ["mm --dtype fp32", FP32],
    "batches": ["bmm --dtype fp32", BADDBMM],
    "weights": [LINEAR, FUSED],
    "epilogues": [f"{CAPPED} --dtype fp32", "swiglu --dtype fp32"],
    "pointwise": [GATE, "mul_relu --dtype fp32"],
}
OWN_KINDS = {"loss": losses.LOSS, "groups": "grouped_mm", "experts": "experts"}
OWN_KINDS |= {"adapter": adapters.LORA, "quantised": "linear --weights int8"}


def fp32(*shape):
    return randn(*shape, dtype=torch.float32, requires_grad=True)


def parallelized(model, mesh, plan):
    from torch.distributed.tensor.parallel import parallelize_module

    return parallelize_module(model, mesh, plan)


def check_style(mesh, subject, kind, style, leading, bias):
    """One layer, with a whole input and a whole result on each rank."""
    from torch.distributed.tensor import Replicate

    layer, input = kind(12, 10, bias), fp32(*leading, 12)
    whole = {name: p.detach().clone().requires_grad_() for name, p in layer.named_parameters()}
    parallelized(layer, mesh, style(input_layouts=Replicate(), output_layouts=Replicate()))
    upstream = fp32(*leading, 10).detach()
    with launches(subject.module) as launched:
        result = layer(input)
        result.backward(upstream)
    found = {name: p.grad.full_tensor() for name, p in layer.named_parameters()}
    assert len(launched) >= 3
    # To gather the weight would be right too, but would undo the parallelism.
    assert layer.weight.grad.placements == layer.weight.placements
    subject.check_result(result + 0, input=input, **whole)  # The sum waits for the collective.
    subject.check_gradients(found | {"input": input.grad}, upstream, input=input, **whole)


def check_block(mesh, subject, autocast):
    """Colwise, rowwise, and a whole layer, whose input is a collective still in flight."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    outcomes, dtype = [], torch.float32 if autocast else torch.bfloat16
    for kind in nn.Linear, subject.module.Linear:
        torch.manual_seed(0)
        model = nn.Sequential(kind(4, 6), nn.ReLU(), kind(6, 4), kind(4, 2)).to(dtype)
        for parameter in model.parameters():
            parameter.detach().sign_()  # Small whole numbers, which bf16 sums exactly.
        parallelized(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        input = randn(2, 3, 4, dtype=dtype).sign().requires_grad_()
        with launches(subject.module) as launched, torch.autocast("cpu", enabled=autocast):
            result = model(input)
        result.sum().backward()
        found = [p.grad for p in (input, *model.parameters())]
        found = [t.full_tensor() if isinstance(t, DTensor) else t for t in found]
        outcomes.append([(t.dtype, t.tolist()) for t in (result, *found)])
    assert outcomes[0] == outcomes[1]
    assert len(launched) == 3


def block_checks(mesh, plain):
    yield "block", partial(check_block, mesh, plain, autocast=False)


def style_checks(mesh, plain, fused):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    class Shardable(fused.module.LinearGelu, nn.Linear):
        pass

    for (subject, kind), style, (leading, bias) in itertools.product(
        [(plain, plain.module.Linear), (fused, Shardable)],
        [ColwiseParallel, RowwiseParallel],
        [((7,), True), ((3, 5), True), ((3, 5), False)],
    ):
        name = f"{style.__name__} on {kind.__name__}, {leading=}, {bias=}"
        yield name, partial(check_style, mesh, subject, kind, style, leading, bias)
    yield "block under autocast", partial(check_block, mesh, plain, autocast=True)


def spread(tensor, mesh, placement):
    from torch.distributed.tensor import DTensor, distribute_tensor

    if placement.is_partial():  # Unequal shares, whose sum is exact.
        share = tensor.detach() * (2, -1)[mesh.get_rank()]
        found = DTensor.from_local(share, mesh, [placement])
    else:
        found = distribute_tensor(tensor.detach(), mesh, [placement])
    return found.requires_grad_(tensor.is_floating_point())


def check_placements(mesh, subject, inputs, placements):
    given = inputs | {name: spread(inputs[name], mesh, p) for name, p in placements.items()}
    with launches(subject.module) as launched:
        result = subject(**given).full_tensor()
    upstream = fp32(*result.shape).detach()
    found = {name: t.full_tensor() for name, t in gradients(result, upstream, given).items()}
    assert launched
    subject.check_result(result, **inputs)
    subject.check_gradients(found, upstream, **inputs)


def torch_folds(tensor, mesh, placement):
    """torch 2.11 cannot fold (B, S, K) into rows if S is sharded, so F.linear refuses that."""
    try:
        spread(tensor, mesh, placement).view(-1, tensor.shape[-1])
    except RuntimeError:
        return False
    return True


def placement_checks(mesh, *subjects):
    """Every two arguments meet in every two placements, while the others take theirs in turn."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    for subject in subjects:
        # Odd sizes, so that the shards differ.
        inputs = subject.inputs(7, 9, 11, batch=3, dtype=torch.float32, requires_grad=True)
        variants = [inputs | ({"alpha": -1.5, "beta": 0.75} if subject.op.scaled else {})]
        if subject.op.weighted and not subject.forms:
            variants.append(inputs | {"input": fp32(2, 4, 11)})
        for inputs in variants:
            choices = {
                name: [Replicate(), Partial(), *(Shard(d) for d, n in enumerate(t.shape) if n > 1)]
                for name, t in inputs.items()
                if torch.is_tensor(t)
            }
            folded = subject.op.weighted and inputs["input"].dim() == 3
            if folded and not torch_folds(inputs["input"], mesh, Shard(1)):
                choices["input"].remove(Shard(1))
            met = set()
            for chosen in itertools.product(*choices.values()):
                placements = dict(zip(choices, chosen, strict=True))
                pairs = set(itertools.combinations(placements.items(), 2))
                if not pairs <= met:
                    met |= pairs
                    name = f"{subject.spec.function}, {inputs[subject.op.operands[0]].dim()}-D"
                    check = partial(check_placements, mesh, subject, inputs, placements)
                    yield f"{name}, {placements}", check


def function_of(module):
    return getattr(module, [name for name in module.__all__ if name != "quantize"][-1])


def check_gathered(mesh, module, assert_right, inputs, placements, **options):
    """Autograd leads back through the placements, so the usual check of gradients serves."""
    from torch.distributed.tensor import DTensor, Replicate

    def placed(x, placement):
        if not x.requires_grad:
            return spread(x, mesh, placement).detach()
        if placement.is_partial():
            return Shares.apply(x, mesh, placement)
        return DTensor.from_local(x, mesh, [Replicate()]).redistribute(mesh, [placement])

    def function(**arguments):
        arguments |= {name: placed(arguments[name], p) for name, p in placements.items()}
        return function_of(module)(**arguments).full_tensor()

    with launches(module) as launched:
        assert_right(function, inputs=inputs, **options)
    assert launched


class Shares(torch.autograd.Function):
    """A whole tensor as a partial sum."""

    forward = staticmethod(lambda ctx, *arguments: spread(*arguments).detach())
    backward = staticmethod(lambda ctx, grad: (grad.full_tensor(), None, None))


def check_mixed(mesh, module, inputs, plain):
    """A plain tensor could be whole or a shard, so to guess would be wrong."""
    from torch.distributed.tensor import Replicate

    given = {name: spread(x, mesh, Replicate()).detach() for name, x in inputs.items()}
    with pytest.raises(RuntimeError, match="mixed torch.Tensor and DTensor"):
        function_of(module)(**given | {plain: inputs[plain]})


def own_calls(group):
    """The check of a call, and the inputs and options of each. Odd sizes give unequal shards."""
    if group == "groups":
        forms = [groups.grouped_inputs([2, 0, 5], 9, 11, along_k=each) for each in (False, True)]
        check = partial(groups.assert_right, reference=groups.grouped_by_torch)
        return check, [(inputs, {}) for inputs in forms]
    if group == "adapter":
        calls = [adapters.lora_inputs(6, 9, 11, 3, dropout=each) for each in (False, True)]
        return adapters.assert_right, [(inputs, {}) for inputs in calls]
    if group == "quantised":
        weight, scale, exact = quantised_weights.quantised_weight("int8", 128, 9, 256)

        def check(function, inputs):
            quantised_weights.assert_right(
                function, *map(inputs.get, names), exact, inputs["bias"], train=True
            )

        names, inputs = ("input", "weight", "scale"), (randn(5, 256), weight, scale)
        return check, [(dict(zip(names, inputs, strict=True), bias=randn(9)), {})]
    if group == "experts":
        inputs = groups.expert_inputs(7, 3, 2, 11, 9)
        check = partial(groups.assert_right, reference=groups.experts_by_torch)
        frozen = ("gate_up_weight", "down_weight")
        return check, [(inputs, {}), (inputs, {"frozen": frozen})]
    inputs = losses.loss_inputs(13, 21, 11)
    inputs["target"][:3] = -100  # All on one rank, so a mean of the ranks' means would be wrong.
    batch = losses.loss_inputs(12, 21, 11, bias=False)  # DTensor flattens only even shards.
    batch |= {name: batch[name].unflatten(0, (4, 3)) for name in ("input", "target")}
    chunks, each = {"max_scratch": 1}, {"reduction": "none", "grad": torch.randn(13)}
    options = [{}, chunks, each, each | chunks, {"frozen": losses.TENSORS}]
    return losses.assert_right, [*((inputs, x) for x in options), (batch, {})]


def gathered_checks(group, mesh, module):
    """Each argument takes each of its placements, while the others take theirs in step."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    assert_right, calls = own_calls(group)
    for number, (inputs, options) in enumerate(calls):
        choices = {
            name: [Replicate(), *map(Shard, range(t.dim())), Partial()]
            for name, t in inputs.items()
        }
        is_batch = group == "loss" and inputs["input"].dim() == 3
        if is_batch and not torch_folds(inputs["input"], mesh, Shard(1)):
            choices["input"].remove(Shard(1))
            choices["target"].remove(Shard(1))
        for turn in range(max(map(len, choices.values()))):
            for lag in (0, 1):
                placements = {
                    name: each[(turn + lag * place) % len(each)]
                    for place, (name, each) in enumerate(choices.items())
                }
                check = partial(check_gathered, mesh, module, assert_right, inputs, placements)
                yield f"call {number}, {placements}", partial(check, **options)
    for name in (inputs := calls[0][0]):
        yield f"a plain {name}", partial(check_mixed, mesh, module, inputs, name)


def run(rank, store, group, subjects):
    from torch.distributed.device_mesh import init_device_mesh

    torch.set_num_threads(1)  # A fork drops the pool, and autograd's threads would race to make it.
    options = {"rank": rank, "world_size": RANKS, "timeout": timedelta(seconds=60)}
    dist.init_process_group("gloo", store=dist.FileStore(store, RANKS), **options)
    torch.manual_seed(0)
    checks = {"block": block_checks, "styles": style_checks}.get(group, placement_checks)
    if group in OWN_KINDS:
        checks = partial(gathered_checks, group)
    passed, failures = 0, {}
    for name, check in checks(init_device_mesh("cpu", (RANKS,)), *subjects):
        try:
            check()
            passed += 1
        except Exception:
            failures[name] = traceback.format_exc()
    dist.barrier()
    dist.destroy_process_group()
    assert not failures, "\n".join([next(iter(failures.values())), "All that failed:", *failures])
    print(f"rank {rank} passed {passed} checks", flush=True)


def main(store, group, first):
    torch.set_num_threads(1)
    interpreter_patch.apply()
    if first == "dtensor":
        importlib.import_module("torch.distributed.tensor")
    subjects = [load(OWN_KINDS[group])] if group in OWN_KINDS else [*map(Subject, GROUPS[group])]
    if first == "module":
        assert "torch.distributed.tensor" not in sys.modules
        for subject in subjects:  # A module must not settle on its first call that there is none.
            subject(**subject.inputs())
    importlib.import_module("torch.distributed.tensor.parallel")  # Once, and not in each rank.
    torch.multiprocessing.start_processes(run, (store, group, subjects), RANKS, start_method="fork")


main(*sys.argv[1:])
