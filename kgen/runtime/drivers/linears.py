"""Linear layers that read one input, with their adapters

Their results lie side by side, in the columns that _starts gives. An adapter's
scaling is folded into its lora_b, and so is the factor by which dropout scales what
it keeps.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from kgen.runtime.drivers.stages import _BlockKernels, _Stages
from kgen.runtime.launch.arguments import _Argument
from kgen.runtime.launch.plan import _launch_over, _Plan
from kgen.runtime.launch.stacks import _starts


class _Linear(NamedTuple):
    """A layer's tensors. The same fields hold their gradients, or which need one."""

    weight: Any
    bias: Any
    lora_a: Any
    lora_b: Any
    mask: Any  # Which values of the input dropout leaves to the adapter.


def _plan_joining(*arguments: Any) -> _Plan:
    *adapters, downs, ups, own, starts = arguments
    assert isinstance(own, _BlockKernels)
    plan, named = _Plan(own.module, downs.device), {"downs": downs, "ups": ups}
    for i, start in enumerate(starts):
        named |= {f"a_{i}": adapters[2 * i], f"b_{i}": adapters[2 * i + 1]}
        named |= {f"scaling_{i}": _Argument(f"scaling_{i}"), f"start_{i}": start}
    shape = max(downs.shape[1], ups.shape[0]), ups.shape[1]
    _launch_over(plan, own.join_adapters, shape, **named)
    return plan


class _Linears:
    def __init__(
        self, stages: _Stages, layers: Sequence[_Linear], scalings: Sequence[float]
    ) -> None:
        self.stages, self.layers, self.scalings = stages, layers, scalings
        self.weights = [layer.weight for layer in layers]
        *self.starts, self.width = _starts(self.weights)
        self.ranks = [0 if x.lora_a is None else x.lora_a.shape[0] for x in layers]
        self.has_dropout = any(layer.mask is not None for layer in layers)

    def adapters(self) -> Iterator[tuple[int, _Linear, slice]]:
        """Each adapted layer's number, and its place among the joined ranks."""
        start = 0
        for i, rank in enumerate(self.ranks):
            if rank:
                yield i, self.layers[i], slice(start, start + rank)
            start += rank

    def part(self, i: int) -> slice:
        return slice(self.starts[i], self.starts[i] + self.weights[i].shape[0])

    def new_results(self, like: Tensor) -> Tensor:
        """For gradients. The columns between two layers' are multiplied too."""
        has_gaps = self.width > sum(weight.shape[0] for weight in self.weights)
        make = like.new_zeros if has_gaps else like.new_empty
        return make(like.shape[0], self.width, dtype=self.weights[0].dtype)

    def joined_adapters(self, starts: Sequence[int] = ()) -> tuple[Any, Any]:
        """All as one lora_a and one lora_b, whose rows may have other `starts`."""
        if not any(self.ranks):
            return None, None
        like, rank = self.weights[0], triton.cdiv(sum(self.ranks), 16) * 16
        tensors, scalings, places = {}, {}, (*(starts or self.starts), 0, 0)[:3]
        for i in range(3):
            layer = self.layers[i] if i < len(self.layers) else None
            tensors[f"a_{i}"] = layer and layer.lora_a
            tensors[f"b_{i}"] = layer and layer.lora_b
            scalings[f"scaling_{i}"] = self.scalings[i] if layer else 0.0
        downs = tensors["downs"] = like.new_empty(rank, like.shape[1])
        ups = tensors["ups"] = like.new_empty(self.width, rank)
        self.stages.launch(_plan_joining, tensors, places, **scalings)
        return downs, ups

    def lows(self, x: Tensor, downs: Any) -> Tensor | None:
        """The adapters' thin products."""
        if downs is None:
            return None
        if not self.has_dropout:
            return self.stages.matmul(x, downs.T)
        low = x.new_zeros(x.shape[0], downs.shape[0])
        for _, layer, ranks in self.adapters():
            self.stages.matmul(_dropped(x, layer), downs[ranks].T, low[:, ranks])
        return low

    def bias(self) -> Tensor | None:
        if len(self.layers) == 1 or all(layer.bias is None for layer in self.layers):
            return self.layers[0].bias
        parts, ends = [], [*self.starts[1:], self.width]
        for layer, start, end in zip(self.layers, self.starts, ends, strict=True):
            bias = layer.weight.new_zeros(0) if layer.bias is None else layer.bias
            gap = end - start - bias.shape[0]
            parts.append(torch.nn.functional.pad(bias, (0, gap)) if gap else bias)
        return torch.cat(parts)

    def forward(self, x: Tensor, out: Tensor, residual: Any = None) -> Tensor | None:
        """Fills `out`, and returns the thin products, which backward needs."""
        downs, ups = self.joined_adapters()
        low = self.lows(x, downs)
        self.stages.stack("n", x, self.weights, low, ups, out, self.bias(), residual)
        return low


def _dropped(x: Tensor, layer: _Linear) -> Tensor:
    return x if layer.mask is None else x * layer.mask.view(x.shape)


class _LinearGradients:
    """The backward pass of such layers, from the gradient of their results."""

    def __init__(self, linears: _Linears, grad: Tensor) -> None:
        self.linears, self.stages, self.grad = linears, linears.stages, grad
        self.downs, ups = linears.joined_adapters()
        self.d_low = None if ups is None else self.stages.matmul(grad, ups)

    def further_terms(self, residual: Any = None) -> tuple[Any, Any, Any]:
        """What the input's gradient has beside grad @ stack: low @ thin + residual."""
        if not self.linears.has_dropout:
            return self.d_low, self.downs, residual
        assert self.d_low is not None
        for _, layer, ranks in self.linears.adapters():
            term = self.stages.matmul(self.d_low[:, ranks], self.downs[ranks])
            term = _dropped(term, layer)
            residual = term if residual is None else term + residual
        return None, None, residual

    def of_input(self, residual: Any = None) -> Tensor:
        weights = self.linears.weights
        low, thin, residual = self.further_terms(residual)
        out = self.grad.new_empty(self.grad.shape[0], weights[0].shape[1])
        return self.stages.stack(
            "k", self.grad, weights, low, thin, out, None, residual
        )

    def of_parameters(self, x: Any, low: Any, needs: Sequence[_Linear]) -> list[Any]:
        """Four tensors for all layers, which _each_layers_gradients cuts up."""
        wanted, grad = _Linear(*map(any, zip(*needs, strict=True))), self.grad
        d_weights = self.stages.matmul(grad.T, x) if wanted.weight else None
        d_biases = grad.sum(0, dtype=torch.float32) if wanted.bias else None
        d_downs = self.of_downs(x) if wanted.lora_a else None
        d_ups = self.in_float32(grad.T, low) if wanted.lora_b else None
        return [d_weights, d_biases, d_downs, d_ups]

    def in_float32(self, a: Tensor, b: Tensor) -> Tensor:
        out = a.new_empty(a.shape[0], b.shape[1], dtype=torch.float32)
        return self.stages.matmul(a, b, out)

    def of_downs(self, x: Tensor) -> Tensor:
        assert self.d_low is not None
        if not self.linears.has_dropout:
            return self.in_float32(self.d_low.T, x)
        out = x.new_zeros(self.downs.shape, dtype=torch.float32)
        for _, layer, ranks in self.linears.adapters():
            self.stages.matmul(self.d_low[:, ranks].T, _dropped(x, layer), out[ranks])
        return out


def _reads_input(needs: Sequence[_Linear]) -> bool:
    return any(layer.weight or layer.lora_a for layer in needs)


def _each_layers_gradients(
    linears: _Linears, joined: Sequence[Any], needs: Sequence[_Linear]
) -> list[Any]:
    """In the order of the layers' tensors. An op's results may not share memory, so
    these views are made outside it.
    """
    d_weights, d_biases, d_downs, d_ups = joined
    ranks_of = {i: ranks for i, _, ranks in linears.adapters()}
    found: list[Any] = []
    for i, wanted in enumerate(needs):
        part = linears.part(i) if any(wanted) else None
        found += _Linear(
            d_weights[part] if wanted.weight else None,
            d_biases[part] if wanted.bias else None,
            d_downs[ranks_of[i]] if wanted.lora_a else None,
            d_ups[part, ranks_of[i]] * linears.scalings[i] if wanted.lora_b else None,
            None,
        )
    return found
