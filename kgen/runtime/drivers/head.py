"""A head and its loss, a chunk of tokens at a time"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from kgen.runtime.drivers.loss_checks import _expect_words
from kgen.runtime.launch.arguments import _Argument
from kgen.runtime.launch.ending import _Ending
from kgen.runtime.launch.machine import _machine
from kgen.runtime.launch.plan import (
    _allocate_zeros,
    _may_approximate,
    _Module,
    _Plan,
)
from kgen.runtime.launch.product import _choose, _describe
from kgen.runtime.launch.running import _run_plan
from kgen.runtime.launch.tiling import _Kernels, _launch_product
from kgen.runtime.planner.chunks import _chunk_rows, _padded
from kgen.runtime.planner.problems import _OneBlockProblem, _rounded
from kgen.runtime.torch_ops.gradients import _needs_gradient, _refuse_training
from kgen.runtime.torch_ops.op import _Op


class _LossOptions(NamedTuple):
    """What follows the tensors in a call of the op."""

    scalars: Sequence[float]  # The epilogue's.
    smoothing: float
    # DTensor's cache of rules sees `reduction` only if an int comes before it.
    ignore_index: int
    reduction: str
    max_scratch: int
    is_shard: bool = False  # Whether a target may lie past the weight's words.
    needs: Sequence[bool] = (False, False, False)  # For the input, weight and bias.
    keeps_terms: bool = False  # Of the one chunk, for the head's products in backward.


_LOSS_SCHEMA = (
    "(Tensor input, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, "
    "Tensor? upstream, float[] scalars, float smoothing, int ignore_index, "
    "str reduction, int max_scratch, bool is_shard, bool[] needs, bool keeps_terms) -> "
)
_STATISTICS = 6  # For each token, as _join_statistics stores them.


def _counted_first(ignored: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """An order that puts the counted tokens first, and each chunk's live rows.

    Kernels skip the other rows. A chunk's counted tokens are rounded up to 256, the
    largest step of K, so no product reads a skipped row. The first chunk has some.
    """
    order = ignored.flatten().to(torch.uint8).argsort(stable=True)
    starts = torch.arange(0, len(order) or 1, rows, device=order.device)
    counted = ((~ignored).sum().clamp(min=1) - starts).clamp(0, 2**31 - 256)
    live = ((counted + 255) // 256 * 256).int().view(-1, 1, 1)
    return order, live.repeat(1, 1, 4)  # 16 bytes apart, so all chunks share kernels.


def _unsorted(rows: Any, order: Tensor, ignored: Tensor) -> Any:
    """In the tokens' own order, with zeros for the ignored ones."""
    if rows is None:
        return None
    rows = torch.empty_like(rows).index_copy_(0, order, rows)
    return rows.masked_fill_(ignored.reshape(-1, 1), 0)


def _reduce(losses: Tensor, order: Tensor, ignored: Tensor, reduction: str) -> Tensor:
    losses = losses.new_empty(len(order)).index_copy_(0, order, losses.flatten())
    losses = losses.view(ignored.shape).masked_fill(ignored, 0)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (~ignored).sum()


class _Head:
    """Plans and launches a module's kernels for the loss.

    scalars  The kernels' names for the epilogue's inputs. With statistics, the last is
             one over the temperature.
    float32  Adapts a product to that dtype, if the module has it.
    mend     The kernel that turns terms into a gradient, if the module trains.
    """

    def __init__(
        self, module: _Module, *, logits: _Kernels, product: _Kernels, rows: Any,
        scalars: Sequence[str] = (), has_epilogue: bool = False,
        has_statistics: bool = False, float32: Callable | None = None, mend: Any = None,
    ) -> None:  # fmt: skip
        self.module, self.scalars, self.float32 = module, scalars, float32
        self.logits_kernels, self.product_kernels = logits, product
        self.rows_kernel, self.mend_kernel = rows, mend
        self.has_slopes = has_epilogue and module.has_backward
        self.has_statistics = has_statistics

    def new_statistics(self, input: Tensor) -> Any:
        if not self.has_statistics:
            return None
        return input.new_empty(input.shape[0], _STATISTICS, dtype=torch.float32)

    def ignored(self, target: Tensor, weight: Tensor, options: _LossOptions) -> Tensor:
        """It checks the other targets."""
        ignored = target == options.ignore_index
        _expect_words(
            self.module.function, target, ignored, len(weight) + options.is_shard
        )
        return ignored

    def chunk_rows(self, weight: Tensor, options: _LossOptions) -> int:
        keeps_slopes = self.has_slopes and options.smoothing > 0
        itemsize = weight.dtype.itemsize
        return _chunk_rows(weight.shape[0], itemsize, keeps_slopes, options.max_scratch)

    def allows_tf32(self) -> bool:
        return self.float32 is not None and _machine.allows_tf32()

    def row_buffers(
        self, plan: _Plan, m: int, strips: int, smooths: bool, statistics: Any, out: Any
    ) -> dict:
        """What the kernels note of each row, or of each strip of a row."""

        def per_row(name: str, width: int = 1) -> Tensor:
            return plan.allocate(name, (width, m), torch.float32).T

        named: dict[str, Any] = dict.fromkeys(["logit_sums", "units", "steepest"])
        named |= {name: per_row(name, strips) for name in ("shifts", "sums")}
        named |= {
            name: per_row(name) for name in ("picked", "factors", "peaks", "gains")
        }
        if smooths or statistics is not None:
            named["logit_sums"] = per_row("logit_sums", strips)
        for name in "tops", "places", "moments", "squares":
            named[name] = None if statistics is None else per_row(name, strips)
        if self.has_slopes and out is not None and out.dtype == torch.float16:
            named["units"] = per_row("units", strips)
            named["steepest"] = _allocate_zeros(plan, "steepest", (1, 1))
        return named

    def plan_softmax(
        self, a: Tensor, b: Tensor, bias: Any, target: Tensor, class_weight: Any,
        live: Tensor, losses: Tensor, statistics: Any, out: Any, smooths: bool,
        tf32: bool,
    ) -> _Plan:  # fmt: skip
        plan, m, v = _Plan(self.module, a.device), len(a), len(b)
        ending = _Ending(plan, torch.empty(m, _padded(v), dtype=a.dtype, device="meta"))
        slopes = None  # Smoothing's gradient needs them apart from the terms.
        if self.has_slopes:
            if smooths and out is not None:
                slopes = plan.allocate("slopes", out.shape, out.dtype)
            ending.write("slopes", slopes)
        if self.has_slopes or statistics is not None:
            # This narrows the strips, so that they fit in registers.
            ending.kept = a.itemsize
        product = _describe(a, b.T, ending)
        if self.float32:
            self.float32(product, tf32)
        # Sums along a row need whole tiles, which do not overlap their neighbours.
        product.problem, product.is_tunable = _OneBlockProblem(*product.problem), False
        schedule = _choose(product)
        strip = product.problem.strip(schedule.tile)
        strips = triton.cdiv(_padded(v), strip)

        named = self.row_buffers(plan, m, strips, smooths, statistics, out)
        named |= {
            name: _Argument(name) for name in (*self.scalars, "smoothing", "window")
        }
        named |= {"target": target, "live": live, "V": v}
        named["bias"] = None if bias is None else bias[None]
        named["class_weight"] = None if class_weight is None else class_weight[None]
        named["FAST"] = _may_approximate(plan, a.dtype)
        product.arguments |= named | {"GRAIN": 0, "ALONG_K": False}
        if out is None:
            product.arguments["out"] = None
        _launch_product(product, schedule, self.logits_kernels)

        named |= {"out": out, "losses": losses, "statistics": statistics}
        named["strips"] = strips
        m = named["M"] = _rounded(m)  # Masks cut off the extra rows.
        plan.launch(self.rows_kernel, m // 16, {"num_warps": 8}, ROWS=16, **named)
        if out is not None:
            named |= {"slopes": slopes, "ROWS": 32, "COLS": 4096, "STRIP": strip}
            programs = triton.cdiv(m, named["ROWS"]) * triton.cdiv(v, named["COLS"])
            plan.launch(self.mend_kernel, programs, {}, **named)
        return plan

    def softmax(self, options: _LossOptions, window: float, **tensors: Any) -> dict:
        """One chunk's losses. With `out`, its logits' gradient is `out` * `factors`."""
        numbers = dict(zip(self.scalars, options.scalars, strict=True))
        numbers |= {"smoothing": options.smoothing, "window": window}
        facts = options.smoothing > 0, self.allows_tf32()
        return _run_plan(self.plan_softmax, tensors, facts, numbers)

    def plan_product(
        self, a: Tensor, b: Tensor, factors: Any, live: Tensor, out: Tensor,
        along_k: bool, add: bool, tf32: bool,
    ) -> _Plan:  # fmt: skip
        plan = _Plan(self.module, a.device)
        if 0 in out.shape:
            return plan
        product = _describe(a, b, _Ending(plan, out))
        if self.float32:
            self.float32(product, tf32)
        factors = None if factors is None else factors.expand(len(a), 1)
        product.arguments |= {"factors": factors, "live": live}
        product.arguments |= {"ADD": add, "ALONG_K": along_k}
        if add:  # An edge tile must not overlap its neighbour.
            product.arguments["GRAIN"] = 0
        _launch_product(product, _choose(product), self.product_kernels)
        return plan

    def product(
        self, a: Tensor, b: Tensor, factors: Any, live: Tensor, out: Tensor,
        along_k: bool = True, add: bool = False,
    ) -> None:  # fmt: skip
        """Stores or adds factors * (a @ b) into `out`. Tokens lie along K or M."""
        tensors = {"a": a, "b": b, "factors": factors, "live": live, "out": out}
        _run_plan(self.plan_product, tensors, (along_k, add, self.allows_tf32()), {})


class _InferredLoss:
    """The op of a module that does not train."""

    def __init__(self, head: _Head) -> None:
        self.head = head
        self.forward = _Op(
            head.module, "forward", f"{_LOSS_SCHEMA}(Tensor, Tensor)", run=self.run,
            fake=self.fake, derivative=functools.partial(_refuse_training, head.module),
            flops=lambda input, weight, *_: 2 * input.numel() * len(weight),
        )  # fmt: skip

    def run(
        self, input: Tensor, weight: Tensor, bias: Any, target: Tensor,
        class_weight: Any, upstream: None, *settings: Any,
    ) -> tuple:  # fmt: skip
        head, options = self.head, _LossOptions(*settings)
        ignored = head.ignored(target, weight, options)
        rows = head.chunk_rows(weight, options)
        statistics = head.new_statistics(input)
        order, lives = _counted_first(ignored, rows)
        columns = target.reshape(-1, 1)[order]
        losses = input.new_empty(len(input), 1, dtype=torch.float32)
        for start in range(0, len(input), rows):
            chunk = slice(start, start + rows)
            head.softmax(
                options, 0.0, a=input.index_select(0, order[chunk]), b=weight,
                bias=bias, target=columns[chunk], class_weight=class_weight,
                live=lives[start // rows], losses=losses[chunk],
                statistics=None if statistics is None else statistics[chunk], out=None,
            )  # fmt: skip
        loss = _reduce(losses, order, ignored, options.reduction)
        return loss, _unsorted(statistics, order, ignored)

    def fake(
        self, input: Tensor, weight: Tensor, bias: Any, target: Tensor, *others: Any
    ) -> tuple:
        shape = target.shape if _LossOptions(*others[2:]).reduction == "none" else ()
        loss = input.new_empty(shape, dtype=torch.float32)
        return loss, self.head.new_statistics(input)

    def __call__(self, *arguments: Any) -> Tensor:
        return self.with_statistics(*arguments)[0]

    def with_statistics(
        self, input: Tensor, weight: Tensor, bias: Any, target: Tensor,
        class_weight: Any, options: _LossOptions,
    ) -> tuple:  # fmt: skip
        rows = input.reshape(target.numel(), weight.shape[1])
        return self.forward((rows, weight, bias, target, class_weight, None), *options)


def _with_class_weights(
    loss: Any, input: Tensor, weight: Tensor, bias: Any, target: Tensor,
    class_weight: Tensor, options: _LossOptions,
) -> Tensor:  # fmt: skip
    """The kernels take the weights scaled to 1 at most, followed by their mean."""
    if _needs_gradient(class_weight):
        function = loss.head.module.function
        raise RuntimeError(f"{function}: weight gets no gradient. Detach it")
    shares = class_weight.float()
    largest = shares.abs().amax().clamp(min=1e-30)
    shares = shares / largest
    tensors = input, weight, bias, target, torch.cat([shares, shares.mean()[None]])
    if options.reduction != "mean":
        return loss(*tensors, options) * largest
    summed = loss(*tensors, options._replace(reduction="sum"))
    words = target.flatten()
    counted = words != options.ignore_index
    total = shares[words.clamp(0, shares.shape[0] - 1)].where(counted, 0).sum()
    # With no token counted, the mean is NaN and yet the gradients are zeros.
    return (summed / total.where(counted.any(), 1)).where(counted.any(), math.nan)


class _WholeLogits:
    """F.linear in float32, for the losses that need every logit at once."""

    def __init__(self, head: _Head) -> None:
        self.head = head
        self.forward = _Op(
            head.module, "logits", "(Tensor a, Tensor b) -> Tensor", run=self.run,
            fake=self.fake, axes="MK NK -> MN", derivative=self.differentiate,
            save=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
            flops=lambda a, b: 2 * a.numel() * len(b),
        )  # fmt: skip

    def run(self, a: Tensor, b: Tensor) -> Tensor:
        out, live = self.fake(a, b), a.new_full((1, 4), len(a), dtype=torch.int32)
        self.head.product(a, b.T, None, live, out, along_k=False)
        return out

    def fake(self, a: Tensor, b: Tensor) -> Tensor:
        return a.new_empty(a.shape[0], b.shape[0], dtype=torch.float32)

    def differentiate(self, grad: Tensor, needs: tuple, a: Tensor, b: Tensor) -> tuple:
        if not self.head.module.has_backward:
            _refuse_training(self.head.module)
        grad = grad.to(a.dtype)
        d_a = self.forward((grad, b.T)) if needs[0] else None
        d_b = self.forward((grad.T, a.T)) if needs[1] else None
        return d_a, d_b

    def __call__(self, input: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
        rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
        x = self.forward((rows, weight))
        return x if bias is None else x + bias
