"""Training a head with its loss

The forward pass has each chunk's terms at hand, so it makes the gradients too.
They are held in float32 and times _GRAD_SCALE, and backward only scales them.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.drivers.head import (
    _LOSS_SCHEMA,
    _counted_first,
    _Head,
    _LossOptions,
    _reduce,
    _unsorted,
)
from kgen.runtime.kernels.softmax import _GRAD_SCALE, _restore_kernel, _scale_kernel
from kgen.runtime.launch.plan import _launch_over, _Plan
from kgen.runtime.launch.running import _run_plan
from kgen.runtime.planner.chunks import _padded
from kgen.runtime.torch_ops.gradients import _may_train, _refuse_training
from kgen.runtime.torch_ops.op import _Op


def _window(dtype: torch.dtype, options: _LossOptions, ordered: bool) -> float:
    """Logits within this of 0 need no shift, which saves _mend_kernel's pass.

    bfloat16 holds exp(40) with room for the products. The row's factor is then rounded
    into the input, and only _restore_kernel's atomic adds can undo that.
    """
    cannot_restore = options.keeps_terms or (ordered and any(options.needs[1:]))
    if dtype != torch.bfloat16 or cannot_restore or options.smoothing:
        return 0.0
    return 40.0


class _TrainedLoss:
    """The op of a module that trains."""

    def __init__(self, head: _Head) -> None:
        self.head, module = head, head.module
        self.forward = _Op(
            module, "forward",
            _LOSS_SCHEMA + "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
            run=self.run, fake=self.fake, save=self.save, derivative=self.differentiate,
            flops=self.flops,
        )  # fmt: skip
        self.scale = _Op(
            module, "scale", "(Tensor x, Tensor factors, ScalarType dtype) -> Tensor",
            run=self.run_scale,
            fake=lambda x, _, dtype: x.new_empty(x.shape, dtype=dtype),
        )  # fmt: skip
        self.from_terms = _Op(
            module, "head",
            "(Tensor terms, Tensor x, Tensor weights, Tensor counted, Tensor scale) "
            "-> Tensor",
            run=self.run_from_terms,
            fake=lambda terms, x, *_: terms.new_empty(terms.shape[0], x.shape[1]),
            flops=lambda terms, x, *_: 2 * terms.numel() * x.shape[1],
        )  # fmt: skip

    def __call__(self, *arguments: Any) -> Tensor:
        return self.with_statistics(*arguments)[0]

    def with_statistics(
        self, input: Tensor, weight: Tensor, bias: Any, target: Tensor,
        class_weight: Any, options: _LossOptions,
    ) -> tuple:  # fmt: skip
        """Settles what the forward pass keeps for backward, and runs it."""
        needs = [x is not None and _may_train(x) for x in (input, weight, bias)]
        is_one_chunk = target.numel() <= self.head.chunk_rows(weight, options)
        if torch.compiler.is_compiling():  # One graph must serve any number of tokens.
            from torch.fx.experimental.symbolic_shapes import statically_known_true

            is_one_chunk = statically_known_true(is_one_chunk)
        # Terms that are held in units mean nothing without those.
        has_units = self.head.has_slopes and input.dtype == torch.float16
        keeps_terms = is_one_chunk and any(needs[1:]) and not has_units
        rows = input.reshape(target.numel(), weight.shape[1])
        tensors = rows, weight, bias, target, class_weight, None
        results = self.forward(tensors, *options[:-2], needs, keeps_terms)
        return results[0], results[-1]

    def fake(
        self, input: Tensor, weight: Tensor, bias: Any, target: Tensor, *others: Any
    ) -> tuple:
        """The loss, the three gradients, the terms, and the statistics."""
        options = _LossOptions(*others[2:])
        tokens, vocabulary = input.shape[0], weight.shape[0]
        width = _padded(vocabulary)
        needs_input, needs_weight, needs_bias = options.needs
        sums = not options.keeps_terms and options.reduction != "none"
        empty = functools.partial(input.new_empty, dtype=torch.float32)
        return (
            empty(target.shape if options.reduction == "none" else ()),
            empty(input.shape) if needs_input else None,
            empty(weight.shape) if sums and needs_weight else None,
            empty(vocabulary, 1) if sums and needs_bias else None,
            input.new_empty(tokens, width) if options.keeps_terms else None,
            self.head.new_statistics(input) if options.reduction == "none" else None,
        )

    def flops(self, input: Tensor, weight: Tensor, *others: Any) -> int:
        _, d_input, d_weight, *_ = self.fake(input.to("meta"), weight, *others)
        products = 1 + (d_input is not None) + (d_weight is not None)
        return 2 * input.numel() * len(weight) * products

    def run(
        self, input: Tensor, weight: Tensor, bias: Any, target: Tensor,
        class_weight: Any, upstream: Any, *settings: Any,
    ) -> tuple:  # fmt: skip
        """The head's gradients are summed over tokens, each weighted by `upstream`."""
        head, options, vocabulary = self.head, _LossOptions(*settings), len(weight)
        made = self.fake(input, weight, bias, target, None, None, *settings)
        _, d_input, d_weight, d_bias, kept, statistics = made
        ignored = head.ignored(target, weight, options)
        rows = head.chunk_rows(weight, options)
        order, lives = _counted_first(ignored, rows)
        # An ignored token has no target, even if ignore_index is a word.
        columns = target.masked_fill(ignored, -1).reshape(-1, 1)[order]
        upstream = (~ignored.reshape(-1, 1) if upstream is None else upstream)[order]
        losses = input.new_empty(len(input), 1, dtype=torch.float32)
        summed = [sums for sums in (d_weight, d_bias) if sums is not None]
        if not len(input):  # No chunk will write them.
            for sums in summed:
                sums.zero_()
        scratch = kept
        if kept is None and (summed or d_input is not None):
            scratch = input.new_empty(min(rows, len(input)), _padded(vocabulary))
        ordered = torch.are_deterministic_algorithms_enabled()
        window = _window(input.dtype, options, ordered) if class_weight is None else 0.0

        for start in range(0, len(input), rows):
            chunk, live = slice(start, start + rows), lives[start // rows]
            tokens = input.index_select(0, order[chunk])
            terms: Any = None if scratch is None else scratch[: len(tokens)]
            found = head.softmax(
                options, window, a=tokens, b=weight, bias=bias, target=columns[chunk],
                class_weight=class_weight, live=live, losses=losses[chunk],
                statistics=None if statistics is None else statistics[chunk], out=terms,
            )  # fmt: skip
            factors, steepest = found["factors"].T, found.get("steepest")
            del found  # To free the strips' sums.
            if d_input is not None:
                part = d_input.new_empty(tokens.shape)
                head.product(terms[:, :vocabulary], weight, factors, live, part, False)
                d_input.index_copy_(0, order[chunk], part)
                del part
            for sums in summed:
                x = tokens if sums is d_weight else tokens.new_ones(len(tokens), 1)
                if steepest is None:  # The factors move to the smaller operand.
                    weights = factors * upstream[chunk]
                else:  # That is each row's factor, and is too large for float16.
                    weights = upstream[chunk].float()
                scaled = self.run_scale(x, weights, x.dtype)
                head.product(
                    terms[:, :vocabulary].T, scaled, steepest, live, sums, add=start > 0
                )
                if not ordered and steepest is None:
                    self.restore(x, weights, sums, terms, columns[chunk])

        if d_input is not None:  # No product wrote the rows that were skipped.
            d_input.masked_fill_(ignored.reshape(-1, 1), 0)
        loss = _reduce(losses, order, ignored, options.reduction)
        statistics = _unsorted(statistics, order, ignored)
        return loss, d_input, d_weight, d_bias, kept, statistics

    def save(self, ctx: Any, inputs: tuple, output: tuple) -> None:
        """Keeps only what the wanted gradients read."""
        input, weight, bias, target, class_weight, _, *settings = inputs
        options = _LossOptions(*settings)
        is_summed = not options.keeps_terms and options.reduction != "none"
        is_left = any(options.needs[1:]) and not is_summed  # The head's, for backward.
        again = (weight, bias) if is_left and not options.keeps_terms else (None, None)
        kept = input if is_left else None, *again, class_weight, target
        ctx.save_for_backward(*kept, *output[1:5])
        ctx.facts = input.dtype, weight.shape[0], options
        ctx.set_materialize_grads(False)  # Nothing flows back into the other outputs.

    def differentiate(self, grad: Tensor, needs: tuple, *saved: Any) -> tuple:
        """Forward has summed the head's gradients, or kept the terms, or neither."""
        input, weight, bias, class_weight, target = saved[:5]
        d_input, d_weight, d_bias, terms, dtype, vocabulary, options = saved[5:]
        if any(needs[i] and not options.needs[i] for i in range(3)):
            _refuse_training(self.head.module)
        counted = (target != options.ignore_index).reshape(-1, 1)
        scale = grad.reshape(-1, 1) / _GRAD_SCALE.value
        if self.head.has_statistics:  # The kernels' terms leave out the temperature.
            scale = scale * options.scalars[-1]
        if options.reduction == "mean":
            scale = scale / counted.sum().clamp(min=1)
        upstream = torch.where(counted, scale, 0)
        d_input = self.scale((d_input, upstream), dtype) if needs[0] else None
        if input is not None:  # Each token gets a weight, of 1 at most for float16.
            scale = torch.cat([upstream.abs(), upstream.new_full((1, 1), 1e-37)]).amax()
            upstream = upstream / scale
        if weight is not None:  # No one chunk held the terms.
            again = options._replace(reduction="sum", needs=[False, *needs[1:3]])
            tensors = input, weight, bias, target, class_weight, upstream
            _, _, d_weight, d_bias, *_ = self.forward(tensors, *again)

        def finish(sums: Tensor, is_bias: bool) -> Tensor:
            if not options.keeps_terms:
                return self.scale((sums, scale), dtype)
            x = input.new_ones(input.shape[0], 1) if is_bias else input
            return self.from_terms(
                (terms[:, :vocabulary].T, x, upstream, counted, scale)
            )

        d_weight = finish(d_weight, is_bias=False) if needs[1] else None
        d_bias = finish(d_bias, is_bias=True)[:, 0] if needs[2] else None
        return d_input, d_weight, d_bias

    def run_from_terms(
        self, terms: Tensor, x: Tensor, weights: Tensor, counted: Tensor, scale: Tensor
    ) -> Tensor:
        """The head's gradient from kept terms. They are sorted, but `x` is not."""
        order, live = _counted_first(~counted, len(x) or 1)
        scaled = self.run_scale(x.index_select(0, order), weights[order], x.dtype)
        out = terms.new_empty(terms.shape[0], x.shape[1])
        self.head.product(terms, scaled, scale, live[0], out)
        return out

    def plan_rows(
        self,
        x: Tensor,
        factors: Tensor,
        out: Tensor,
        terms: Any = None,
        target: Any = None,
    ) -> _Plan:
        plan = _Plan(self.head.module, x.device)
        tensors = {"x": x, "factors": factors.expand(len(x), 1), "out": out}
        kernel = _scale_kernel if terms is None else _restore_kernel
        _launch_over(plan, kernel, x.shape, terms=terms, target=target, **tensors)
        return plan

    def run_scale(self, x: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
        """factors * x, rounded once."""
        out = x.new_empty(x.shape, dtype=dtype)
        _run_plan(self.plan_rows, {"x": x, "factors": factors, "out": out}, (), {})
        return out

    def restore(
        self, x: Tensor, factors: Tensor, sums: Tensor, terms: Tensor, target: Tensor
    ) -> None:
        """Adds to each target's row of `sums` what run_scale rounded off."""
        tensors = {
            "x": x,
            "factors": factors,
            "out": sums,
            "terms": terms,
            "target": target,
        }
        _run_plan(self.plan_rows, tensors, (), {})
