"""Log-probabilities, and the entropy's gradient

A log-probability is a loss with no reduction, and that op gives the statistics too.
The entropy's gradient needs the logits again, and costs nothing unless backward
reaches it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.drivers.head import _counted_first, _Head, _LossOptions
from kgen.runtime.launch.arguments import _Argument
from kgen.runtime.launch.ending import _Ending
from kgen.runtime.launch.plan import _may_approximate, _Plan
from kgen.runtime.launch.product import _choose, _describe
from kgen.runtime.launch.running import _run_plan
from kgen.runtime.launch.tiling import _Kernels, _launch_product
from kgen.runtime.planner.chunks import _padded
from kgen.runtime.planner.problems import _OneBlockProblem
from kgen.runtime.torch_ops.gradients import _may_train
from kgen.runtime.torch_ops.op import _Op

_LARGEST_UPSTREAM = 256.0  # It keeps the entropy's terms in float16's range.


class _Entropy:
    """An op that gives the entropies as they were found, and has their gradient."""

    def __init__(self, head: _Head, kernels: _Kernels) -> None:
        self.head, self.kernels = head, kernels
        tensors = "Tensor x, Tensor weight, Tensor? bias, Tensor ignored, Tensor found"
        options = "float[] scalars, int max_scratch"
        self.forward = _Op(
            head.module, "entropy", f"({tensors}, {options}) -> Tensor", run=self.run,
            fake=self.run, save=self.save, derivative=self.differentiate,
        )  # fmt: skip
        self.gradients = _Op(
            head.module, "entropy gradients",
            f"({tensors}, Tensor grad, {options}, bool[] needs) "
            "-> (Tensor, Tensor, Tensor)",
            run=self.run_backward, fake=self.new_gradients, flops=self.flops,
        )  # fmt: skip

    def run(self, *arguments: Any) -> Tensor:
        return arguments[4][:, 0].clone(memory_format=torch.contiguous_format)

    def save(self, ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:5])
        ctx.facts = inputs[5:]

    def differentiate(self, grad: Tensor, needs: tuple, *saved: Any) -> list:
        found = self.gradients((*saved[:5], grad), *saved[5:], list(needs[:3]))
        d_input, d_weight, d_bias = (found[i] if needs[i] else None for i in range(3))
        return [d_input, d_weight, None if d_bias is None else d_bias[:, 0]]

    def new_gradients(self, input: Tensor, weight: Tensor, *others: Any) -> tuple:
        shapes = input.shape, weight.shape, (weight.shape[0], 1)
        return tuple(
            input.new_zeros(shape, dtype=torch.float32) if is_needed else None
            for shape, is_needed in zip(shapes, others[-1], strict=True)
        )

    def flops(self, input: Tensor, weight: Tensor, *others: Any) -> int:
        return 2 * input.numel() * len(weight) * (1 + sum(others[-1][:2]))

    def run_backward(
        self, input: Tensor, weight: Tensor, bias: Any, ignored: Tensor, found: Tensor,
        grad: Tensor, scalars: Sequence[float], max_scratch: int, needs: Sequence[bool],
    ) -> tuple:  # fmt: skip
        head, vocabulary = self.head, len(weight)
        d_input, d_weight, d_bias = self.new_gradients(input, weight, needs)
        options = _LossOptions(scalars, 0.0, 0, "none", max_scratch)
        rows = head.chunk_rows(weight, options)
        order, lives = _counted_first(ignored, rows)
        upstream = grad.masked_fill(ignored, 0)[:, None] * scalars[-1]
        largest = torch.cat([upstream.abs(), upstream.new_full((1, 1), 1e-30)]).amax()
        scale = largest / _LARGEST_UPSTREAM
        upstream = upstream / scale
        scratch = input.new_empty(min(rows, len(input)), _padded(vocabulary))

        for start in range(0, len(input), rows):
            chunk, live = order[start : start + rows], lives[start // rows]
            tokens, terms = input.index_select(0, chunk), scratch[: len(chunk)]
            tensors = {
                "a": tokens,
                "b": weight,
                "bias": bias,
                "statistics": found[chunk],
            }
            tensors |= {"upstream": upstream[chunk], "live": live, "out": terms}
            numbers = dict(zip(head.scalars, scalars, strict=True))
            _run_plan(self.plan_terms, tensors, (head.allows_tf32(),), numbers)
            terms = terms[:, :vocabulary]
            if d_input is not None:
                part = d_input.new_zeros(tokens.shape)
                head.product(terms, weight, scale, live, part, along_k=False)
                d_input.index_copy_(0, chunk, part)
            if d_weight is not None:
                head.product(terms.T, tokens, scale, live, d_weight, add=True)
            if d_bias is not None:
                ones = tokens.new_ones(len(tokens), 1)
                head.product(terms.T, ones, scale, live, d_bias, add=True)
        return d_input, d_weight, d_bias

    def plan_terms(
        self, a: Tensor, b: Tensor, bias: Any, statistics: Tensor, upstream: Tensor,
        live: Tensor, out: Tensor, tf32: bool,
    ) -> _Plan:  # fmt: skip
        plan = _Plan(self.head.module, a.device)
        product = _describe(a, b.T, _Ending(plan, out))
        if self.head.float32:
            self.head.float32(product, tf32)
        product.problem, product.is_tunable = _OneBlockProblem(*product.problem), False
        named: dict[str, Any] = {name: _Argument(name) for name in self.head.scalars}
        named |= {"statistics": statistics, "upstream": upstream, "live": live}
        named |= {"bias": None if bias is None else bias[None], "V": len(b)}
        named |= {"FAST": _may_approximate(plan, a.dtype), "GRAIN": 0, "ALONG_K": False}
        product.arguments |= named
        _launch_product(product, _choose(product), self.kernels)
        return plan


class _LogProbsOp:
    """`entropy` is None in a module that does not train."""

    def __init__(self, loss: Any, entropy: _Entropy | None) -> None:
        self.loss, self.entropy = loss, entropy

    def __call__(
        self, input: Tensor, weight: Tensor, bias: Any, target: Tensor,
        options: _LossOptions,
    ) -> tuple:  # fmt: skip
        """The fields of the public result, and then each row's top logit."""
        rows, words = input.reshape(target.numel(), weight.shape[1]), target.flatten()
        loss, found = self.loss.with_statistics(
            rows, weight, bias, words, None, options
        )
        found = found.detach()
        entropy = found[:, 0].clone()
        if self.entropy and _may_train(rows, weight, bias):
            tensors = rows, weight, bias, words == options.ignore_index, found
            entropy = self.entropy.forward(
                tensors, options.scalars, options.max_scratch
            )
        results = 0 - loss, entropy, found[:, 1].long(), *found.T[2:5].contiguous()
        return tuple(x.view(target.shape) for x in results)
