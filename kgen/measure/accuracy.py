"""Checks a result and its gradients against float64.

No element's error may exceed twice torch's largest, plus 4 * eps32 * (|A| @ |B|) for summing in
another order. For a product, float64 is computed on a sample of the rows and columns only.

With --math, float64 has wide products, and torch's side rounds as the kernels do. That side gets
whole tensors, since a sample would have other scales.
"""

import random
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kgen.cases.jobs import Job
from kgen.measure import scaled
from kgen.measure.contenders import RESULT, step
from kgen.measure.inputs import Tensors, operands, result_axes, shape_of
from kgen.measure.loss import exact_loss
from kgen.measure.quantised import only_wide
from kgen.measure.reference import reference, yardstick
from kgen.measure.switches import near_switch

Sample = dict[str, Tensor]  # The indices kept along the axis m, the axis n, or both.

SAMPLE_SIZE = 256
REORDERING = 4 * torch.finfo(torch.float32).eps


class WrongResult(Exception):
    """A module's result or gradient is outside the error bound."""


def check(
    job: Job,
    ours: Callable[[Tensors, Tensor | None], Tensors],
    tensors: Tensors,
    grad: Tensor | None,
) -> None:
    """Raises WrongResult unless all that `ours` returns is right. It is called like `step`."""
    if job.spec.op.takes_8_bits and job.spec.multiplies_fp8:
        tensors = scaled.with_exact_sums(tensors)
    got, torchs = partial(ours, tensors), partial(step, yardstick(job), tensors)
    # The gradient of lora_a sums over both rows and columns, so no sample gives it.
    if job.spec.op.own_kind or (job.spec.lora and grad is not None and not job.spec.epilogue):
        found = _alike(got(grad), torchs(grad))
        exact, sizes = (exact_loss if job.spec.op.is_head else _exact)(job, tensors, grad)
        for name in found[0]:
            _compare(name, found[0][name].double(), found[1][name], exact[name], sizes[name])
    else:
        _check_sample(job, lambda grad: _alike(got(grad), torchs(grad)), tensors, grad)


def _exact(job: Job, tensors: Tensors, grad: Tensor | None) -> tuple[Tensors, Tensors]:
    """The whole of each result in float64, and then the same from the inputs' sizes."""

    def run(change: Callable[[Tensor], Tensor]) -> Tensors:
        changed = {name: change(x) if x.is_floating_point() else x for name, x in tensors.items()}
        return step(reference(job), changed, None if grad is None else change(grad))

    return run(Tensor.double), run(lambda x: x.double().abs_())


def _alike(got: Tensors, torchs: Tensors) -> tuple[Tensors, Tensors]:
    for name, value in got.items():
        if (value.shape, value.dtype) != (torchs[name].shape, torchs[name].dtype):
            raise WrongResult(f"{_title(name)} is {_kind(value)}, not {_kind(torchs[name])}")
    return got, torchs


def _check_sample(
    job: Job,
    run_both: Callable[[Tensor | None], tuple[Tensors, Tensors]],
    tensors: Tensors,
    grad: Tensor | None,
) -> None:
    device = next(iter(tensors.values())).device
    rows, columns = ({axis: _sample(*shape_of(job, axis)).to(device)} for axis in "mn")
    # A gradient sums over whole rows or whole columns, so it needs a strip of the product.
    samples = [rows | columns] if grad is None else [rows, columns]
    axes = {each.name: each.axes for each in operands(job)} | {RESULT: result_axes(job)}

    def widened(sample: Sample) -> Tensors:
        wide = only_wide(tensors)
        return {name: _take(t, axes[name], sample).double() for name, t in wide.items()}

    unsure = [near_switch(job, widened(sample)) for sample in samples]
    if grad is not None and job.spec.epilogue:
        grad = grad.clone()
        for dim, index, mask in zip((-2, -1), (rows["m"], columns["n"]), unsure, strict=True):
            grad.index_copy_(dim, index, grad.index_select(dim, index).masked_fill(mask, 0))

    got, torchs = run_both(grad)
    for sample, mask in zip(samples, unsure, strict=True):
        wide = widened(sample)
        wide_grad = None if grad is None else _take(grad, axes[RESULT], sample).double()
        exact = step(reference(job), wide, wide_grad)
        sizes = step(
            partial(_magnitude, job),
            {name: tensor.abs() for name, tensor in wide.items()},
            None if wide_grad is None else wide_grad.abs(),
        )
        for name in (name for name in got if set(sample) <= set(axes[name])):
            found = [_take(each[name], axes[name], sample).double() for each in (got, torchs)]
            if name == RESULT:
                found = [torch.where(mask, exact[name], each) for each in found]
            _compare(name, found[0], found[1], exact[name], sizes[name])


def _sample(size: int) -> Tensor:
    """Random indices, and always the first and the last ones, where tiles are cut off."""
    if size <= SAMPLE_SIZE:
        return torch.arange(size)
    edge = SAMPLE_SIZE // 16
    inner = random.Random(size).sample(range(edge, size - edge), SAMPLE_SIZE - 2 * edge)
    return torch.tensor([*range(edge), *sorted(inner), *range(size - edge, size)])


def _take(tensor: Tensor, axes: str, sample: Sample) -> Tensor:
    for axis in sample.keys() & set(axes):
        tensor = tensor.index_select(axes.index(axis), sample[axis])
    return tensor


def _magnitude(job: Job, sizes: Tensors) -> Tensor:
    """|A| @ |B| plus the other inputs' sizes. Its gradients are the like for backward."""
    op = job.spec.op
    multiplied: tuple[str, ...] = op.operands
    total, *factors = (sizes[name] for name in op.operands)
    if factors:
        total = torch.stack([total @ (b.mT if op.weighted else b) for b in factors]).sum(0)
    if op.takes_8_bits:
        total = total * sizes["scale_a"] * sizes["scale_b"]
        multiplied = scaled.UNTRAINED
    if job.spec.lora:
        total = total + sizes["input"] @ sizes["lora_a"].mT @ sizes["lora_b"].mT
    for each in operands(job):
        if each.name not in multiplied and "r" not in each.axes:
            total = total + (sizes[each.name][:, None] if each.axes == "m" else sizes[each.name])
    return total


def _compare(name: str, ours: Tensor, torchs: Tensor, exact: Tensor, size: Tensor) -> None:
    finite = exact.isfinite() & torchs.isfinite()
    bound = 2 * torch.where(finite, torchs - exact, 0).abs().max() + REORDERING * size
    wrong = finite & ~((ours - exact).abs() <= bound)
    wrong |= ours.isfinite() & ~exact.isfinite() & ~torchs.isfinite()
    if wrong.any():
        excess = ((ours - exact).abs() - bound).nan_to_num(nan=torch.inf)
        worst = torch.where(wrong, excess, -1).argmax()
        got, expected, allowed = (
            x.expand_as(ours).flatten()[worst].item() for x in (ours, exact, bound)
        )
        raise WrongResult(
            f"{_title(name)} is off at {int(wrong.sum())} of {wrong.numel()} elements checked; "
            f"the worst is {got:.7g} where float64 gives {expected:.7g} +- {allowed:.2g}"
        )


def _title(name: str) -> str:
    return name if name.startswith(RESULT) else f"the gradient of {name}"


def _kind(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)} {tensor.dtype}"
