"""The measurements that `kgen bench` does not make."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from random import Random
from timeit import timeit

import torch
from torch import Tensor

from kgen.bench.run import device_time
from kgen.cases.jobs import Job, Target
from kgen.measure.accuracy import check
from kgen.measure.contenders import RESULT, contender, load_module, step
from kgen.measure.inputs import Tensors, make_grad, make_inputs, make_sets, operands, result_axes
from kgen.measure.quantised import frozen
from kgen.measure.reference import Function
from kgen.measure.results import Timing
from kgen.measure.timing import glance, take_turns, time_eagerly, time_pair

# The host waits for the GPU only once about a thousand launches are queued. A burst starts on an
# empty queue, holds a few hundred at most, and is timed without waiting for them.
BURST = 100
SHORT_BURST = 20  # For calls of many launches.
HOST_ROUNDS = 30
MASKED = 0.7


def host_time(job: Job, *, requires_grad: bool) -> Iterator[Timing]:
    """The host's time to enqueue one eager addmm."""
    tensors = make_inputs(job)
    check(job, partial(step, contender(job, job.target)), tensors, None)
    arguments = [tensors[name].requires_grad_(requires_grad) for name in ("input", "mat1", "mat2")]
    theirs, ours = (
        partial(_burst_us, partial(function, *arguments))
        for function in (torch.addmm, load_module(job.target.path).addmm)
    )
    yield Timing("torch", *take_turns(theirs, ours, HOST_ROUNDS), whole_call=False)


def layer_time(job: Job, *, grad_enabled: bool) -> Iterator[Timing]:
    """The host's time to enqueue the module's `Linear` on one token, against `nn.Linear`'s."""
    tensors = make_inputs(job)
    token = tensors["input"][None]
    plain = torch.nn.Linear(token.shape[-1], job.case.n, device="meta")
    plain.weight, plain.bias = (torch.nn.Parameter(tensors[name]) for name in ("weight", "bias"))
    layer = load_module(job.target.path).Linear.from_linear(plain)
    with torch.set_grad_enabled(grad_enabled):
        layer(token)  # A later call may take a shorter path, and that is the one to check.
        check(job, lambda *_: {RESULT: layer(token)[0].detach()}, tensors, None)
        theirs, ours = (partial(_burst_us, partial(each, token)) for each in (plain, layer))
        times = take_turns(theirs, ours, HOST_ROUNDS)
    yield Timing("torch", *times, whole_call=False)


def new_rows(job: Job) -> Iterator[Timing]:
    """The host's time for a call with a fixed M, against that with a new M on each call.

    M is drawn from the upper half of the case's. A warm-up plans each range of M, as the first
    steps of a training run do.
    """
    function, random = contender(job, job.target), Random(0)
    tensors, grad = make_inputs(job), make_grad(job)
    axes = {each.name: each.axes for each in operands(job)}
    trains = {name for name, x in tensors.items() if x.is_floating_point()} - set(frozen(tensors))

    def cut(x: Tensor, letters: str, rows: int) -> Tensor:
        return (x.narrow(letters.index("m"), 0, rows) if "m" in letters else x).detach()

    def call_with(rows: int) -> Callable[[], object]:
        given = {name: cut(x, axes.get(name, ""), rows) for name, x in tensors.items()}
        if grad is None:
            return partial(function, given)
        leaves = [given[name].requires_grad_() for name in trains]
        upstream = cut(grad, result_axes(job), rows)
        return lambda: torch.autograd.grad(function(given), leaves, upstream)

    def turn_us(draw: Callable[[], int]) -> float:
        calls = iter([call_with(draw()) for _ in range(SHORT_BURST)])
        return _burst_us(lambda: next(calls)(), SHORT_BURST)

    fixed = partial(turn_us, lambda: job.case.m * 3 // 4 + 1)
    changing = partial(turn_us, partial(random.randint, job.case.m // 2, job.case.m))
    for _ in range(HOST_ROUNDS):
        changing()
    times = take_turns(fixed, changing, HOST_ROUNDS)
    last = replace(job, case=replace(job.case, m=job.case.m - 1))  # A range's plan serves it.
    check(last, partial(step, function), make_inputs(last), make_grad(last))
    yield Timing("fixed", *times, whole_call=False)


def against_own_mm(job: Job) -> Iterator[Timing]:
    """Against kgen's `mm` on the same operands. A gap shows what a bias or an ending costs."""
    plain, *others = job.baselines
    assert isinstance(plain, Target)
    mm, op = load_module(plain.path).mm, job.spec.op

    def product(tensors: Tensors, grad: None) -> Tensor:
        a, b = (tensors[name] for name in op.operands)
        return mm(a, b.mT if op.weighted else b)

    sets, ours = make_sets(job), partial(step, contender(job, job.target))
    check(job, ours, *sets[0])
    yield Timing("mm", *time_pair(*([partial(f, *x) for x in sets] for f in (product, ours))))
    if others:
        yield from device_time(replace(job, baselines=tuple(others)))


def torch_us(job: Job) -> float:
    """Roughly what the baseline will be reported to take."""
    function = contender(job, "torch")
    return glance([partial(step, function, *each) for each in make_sets(job)])


def backward_function(job: Job) -> Iterator[Timing]:
    """`mul_relu_backward` against a copy of as many bytes, and an add, which moves them too."""
    backward = load_module(job.target.path).mul_relu_backward

    def ours(tensors: Tensors, grad: Tensor | None) -> Tensors:
        return dict(zip("xy", backward(grad, tensors["x"], tensors["y"]), strict=True))

    tensors, grad = make_inputs(job), make_grad(job)
    assert grad is not None
    check(job, ours, tensors, grad)
    source = torch.cat([grad, grad[: len(grad) // 2]])  # Half of two tensors in and one out.
    moves = {"copy": partial(torch.clone, source), "add": partial(torch.add, grad, tensors["x"])}
    for name in map(str, job.baselines):
        pair = time_pair([moves[name]], [partial(ours, tensors, grad)])
        yield Timing(name, *pair, whole_call=False)


def peak_memory(job: Job, theirs: Function | None = None) -> Iterator[Timing]:
    """What a step allocates at its peak, beyond its inputs."""
    tensors, grad = make_inputs(job), make_grad(job)

    def peak_mb(function: Function) -> float:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step(function, tensors, grad)
        return (torch.cuda.max_memory_allocated() - before) / 1e6

    sizes = peak_mb(theirs or contender(job, "torch")), peak_mb(contender(job, job.target))
    yield Timing(str(job.baselines[0]), *sizes, whole_call=False, unit="MB")


def against_liger(job: Job) -> Iterator[Timing]:
    """Its loss waits for the GPU, so neither side runs in a CUDA graph."""
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    def liger(tensors: Tensors) -> Tensor:
        arguments = (tensors[name] for name in ("linear_weight", "input", "target"))
        return LigerFusedLinearCrossEntropyLoss()(*arguments).float()

    inputs = make_inputs(job), make_grad(job)
    calls = [partial(step, side, *inputs) for side in (liger, contender(job, job.target))]
    yield Timing("liger", *time_eagerly(*calls))


def against_torchs_loss(job: Job) -> Iterator[Timing]:
    """F.linear_cross_entropy as it comes, and in chunks. Neither side runs in a CUDA graph."""

    def theirs(options: object, tensors: Tensors) -> Tensor:
        return torch.nn.functional.linear_cross_entropy(**tensors, options=options).float()

    inputs = make_inputs(job), make_grad(job)
    ours = partial(step, contender(job, job.target), *inputs)
    options = {"torch_op": None, "torch_op_chunked": torch.nn.LinearCrossEntropyOptions()}
    for name in map(str, job.baselines):
        call = partial(step, partial(theirs, options[name]), *inputs)
        yield Timing(name, *time_eagerly(call, ours))


def masked_loss(job: Job) -> Iterator[Timing]:
    """The loss with tokens ignored at random, against itself with none."""
    tensors, grad = make_inputs(job), make_grad(job)
    draws = torch.rand(job.case.m, generator=torch.Generator().manual_seed(0))
    masked = tensors | {"target": tensors["target"].masked_fill(draws.cuda() < MASKED, -100)}
    ours = partial(step, contender(job, job.target))
    check(job, ours, masked, grad)
    pair = time_pair([partial(ours, tensors, grad)], [partial(ours, masked, grad)])
    yield Timing("unmasked", *pair, whole_call=False)


def _burst_us(call: Callable[[], object], count: int = BURST) -> float:
    torch.cuda.synchronize()
    return 1e6 * timeit(call, number=count) / count
