"""Linear layers that read one input, with their adapters

Their results lie side by side, in the columns that _starts gives. An adapter's
scaling is folded into its lora_b, and so is the factor by which dropout scales what
it keeps.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from kgen.runtime.drivers.stages import _layer_ending, _Norm, _Stages
from kgen.runtime.launch.arguments import _Argument
from kgen.runtime.launch.ending import _Ending
from kgen.runtime.launch.plan import _launch_over
from kgen.runtime.launch.product import _Product
from kgen.runtime.launch.stacks import _WEIGHT_NAMES, _describe_stack, _starts
from kgen.runtime.planner.chunks import _padded


class _Linear(NamedTuple):
    """A layer's tensors. The same fields hold their gradients, or which need one."""

    weight: Any
    bias: Any
    lora_a: Any
    lora_b: Any
    mask: Any  # Which values of the input dropout leaves to the adapter.
    stored: Any = None  # A quantised weight and its scales. `weight` is then a shape.


_IN_ORDER = False, True  # A pair that is not flipped, and lies close together.
_SCALING_NAMES = "scaling 0", "scaling 1", "scaling 2"  # Among a call's values.


def _are_alike(weights: Sequence[Tensor]) -> bool:
    """Whether one load can take rows of the first and of the last."""
    strides = weights[0].stride()
    return strides == weights[-1].stride() and strides[1] == 1


def _named_weights(weights: Sequence[Tensor]) -> dict[str, Any]:
    return dict(itertools.zip_longest(_WEIGHT_NAMES, weights))


def _concatenate(out: Tensor, *parts: Tensor) -> None:
    torch.cat(parts, out=out)


def _multiply_into(out: Tensor, one: Tensor, other: Tensor) -> None:
    torch.mul(one, other, out=out)


class _Linears:
    @classmethod
    def of_groups(cls, stages: _Stages, groups: Sequence, scalings: Sequence) -> list:
        """One for each group of a call's layers, without those that are left out."""
        return [
            cls(stages, [layer for layer in group if layer.weight is not None], names)
            for group, names in zip(groups, scalings, strict=True)
        ]

    def __init__(
        self, stages: _Stages, layers: Sequence[_Linear], scalings: Sequence[str]
    ) -> None:
        self.stages, self.layers, self.scalings = stages, layers, scalings
        self.weights = [layer.weight for layer in layers]
        *self.starts, self.width = _starts(self.weights)
        self.ranks = [0 if x.lora_a is None else x.lora_a.shape[0] for x in layers]
        self.has_dropout = any(layer.mask is not None for layer in layers)

    def wide_weights(self) -> list[Tensor]:
        """As the next product reads them."""
        return self.weights

    def pair_as_read(self, pair: tuple[bool, bool]) -> tuple[bool, bool]:
        """`pair` is what _pair_in_memory says of the call's own weights."""
        return pair if _are_alike(self.weights) else _IN_ORDER

    def normed(self, x: Tensor, norm: _Norm | None) -> Tensor:
        x = self.stages.rows(x)
        if norm is None:
            return x
        return self.stages.norm(x, norm, self.stages.empty(self.weights[0], *x.shape))

    def input(self, x: Tensor, norm: _Norm | None) -> Tensor:
        """For the forward pass, which reads it only through these layers."""
        return self.normed(x, norm)

    def adapters(self) -> Iterator[tuple[int, _Linear, slice]]:
        """Each adapted layer's number, and its place among the joined ranks."""
        start = 0
        for i, rank in enumerate(self.ranks):
            if rank:
                yield i, self.layers[i], slice(start, start + rank)
            start += rank

    def part(self, i: int) -> slice:
        return slice(self.starts[i], self.starts[i] + self.weights[i].shape[0])

    def new_results(self, rows: int) -> Tensor:
        """For gradients. The columns between two layers' are multiplied too."""
        has_gaps = self.width > sum(weight.shape[0] for weight in self.weights)
        make = self.stages.zeros if has_gaps else self.stages.empty
        return make(self.weights[0], rows, self.width)

    def joined_adapters(self, starts: Sequence[int] = ()) -> tuple[Any, Any]:
        """All as one lora_a and one lora_b, whose rows may have other `starts`."""
        if not any(self.ranks):
            return None, None
        like, rank = self.weights[0], triton.cdiv(sum(self.ranks), 16) * 16
        downs = self.stages.empty(like, rank, like.shape[1])
        ups = self.stages.empty(like, self.width, rank)
        tensors: dict[str, Any] = {"downs": downs, "ups": ups}
        numbers: dict[str, Any] = {}
        for i, start in enumerate((*(starts or self.starts), 0, 0)[:3]):
            layer = self.layers[i] if i < len(self.layers) else None
            tensors[f"a_{i}"] = layer and layer.lora_a
            tensors[f"b_{i}"] = layer and layer.lora_b
            numbers[f"scaling_{i}"] = _Argument(self.scalings[i]) if layer else 0.0
            numbers[f"start_{i}"] = start
        if plan := self.stages.plan_with(**tensors):
            shape = max(like.shape[1], self.width), rank
            kernel = self.stages.own.join_adapters
            _launch_over(plan, kernel, shape, **tensors, **numbers)
        return downs, ups

    def dropped(self, x: Tensor, layer: _Linear) -> Tensor:
        if layer.mask is None:
            return x
        out, mask = self.stages.empty(x, *x.shape), self.stages.rows(layer.mask)
        return self.stages.in_torch(_multiply_into, out, x, mask)

    def lows(self, x: Tensor, downs: Any) -> Tensor | None:
        """The adapters' thin products."""
        if downs is None:
            return None
        if not self.has_dropout:
            return self.stages.matmul(x, downs.T)
        low = self.stages.zeros(x, x.shape[0], downs.shape[0])
        for _, layer, ranks in self.adapters():
            self.stages.matmul(self.dropped(x, layer), downs[ranks].T, low[:, ranks])
        return low

    def bias(self) -> Tensor | None:
        given = [layer.bias for layer in self.layers if layer.bias is not None]
        if len(self.layers) == 1 or not given:
            return self.layers[0].bias
        parts, ends = [], [*self.starts[1:], self.width]
        for layer, start, end in zip(self.layers, self.starts, ends, strict=True):
            if layer.bias is not None:
                parts.append(layer.bias)
                start += layer.bias.shape[0]
            if start < end:
                parts.append(self.stages.zeros(given[0], end - start))
        is_mixed = any(bias.dtype != given[0].dtype for bias in given)
        dtype = torch.float32 if is_mixed else given[0].dtype
        out = self.stages.empty(given[0], self.width, dtype=dtype)
        return self.stages.in_torch(_concatenate, out, *parts)

    def forward(self, x: Tensor, out: Tensor, residual: Any = None) -> Tensor | None:
        """Fills `out`, and returns the thin products, which backward needs."""
        downs, ups = self.joined_adapters()
        low = self.lows(x, downs)
        self.multiply("n", x, low, ups, out, self.bias(), residual)
        return low

    def operands(
        self, stacked: str, x: Tensor, low: Any, thin: Any, is_flipped: bool = False
    ) -> dict:
        """Those of their product, by the names that _describe_stack gives them."""
        stages, weights = self.stages, self.wide_weights()
        if stacked == "pair" and not _are_alike(weights):
            both = stages.empty(x, 2, *weights[0].shape)
            weights = [
                stages.in_torch(Tensor.copy_, both[i], weights[i]) for i in (0, 1)
            ]
        weights = [stages.contiguous_rows(weight) for weight in weights]
        found = {"input": stages.contiguous_rows(x), "low": low, "thin": thin}
        return found | _named_weights(weights[::-1] if is_flipped else weights)

    def describe(
        self, ending: _Ending, operands: dict, stacked: str, is_near: bool = True
    ) -> _Product:
        return _describe_stack(ending, operands, stacked, self.stages.tf32, is_near)

    def is_plain(self, low: Any) -> bool:
        """A lone weight gets the plain product's tiles."""
        return len(self.weights) == 1 and low is None

    def multiply(
        self, stacked: str, x: Tensor, low: Any, thin: Any, out: Tensor, bias: Any,
        residual: Any,
    ) -> None:  # fmt: skip
        """As _describe_stack says."""
        stages = self.stages
        if self.is_plain(low):
            (weight,) = self.wide_weights()
            b = weight if stacked == "k" else weight.T
            stages.matmul(x, b, out, bias, residual)
            return
        operands = self.operands(stacked, x, low, thin)
        plan = stages.plan_with(**operands, bias=bias, residual=residual, out=out)
        if plan and out.numel():
            ending = _layer_ending(plan, out, bias, residual)
            product = self.describe(ending, operands, stacked)
            stages.launch_product(product, stages.own.stack)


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
            if layer.mask is not None:
                self.stages.in_torch(Tensor.mul_, term, self.stages.rows(layer.mask))
            if residual is not None:
                self.stages.in_torch(Tensor.add_, term, residual)
            residual = term
        return None, None, residual

    def of_input(self, out: Tensor, residual: Any = None) -> Tensor:
        low, thin, residual = self.further_terms(residual)
        rows = self.stages.rows(out)
        self.linears.multiply("k", self.grad, low, thin, rows, None, residual)
        return out

    def of_parameters(self, x: Any, low: Any, needs: Sequence[_Linear]) -> list[Any]:
        """Four tensors for all layers, which _each_layers_gradients cuts up."""
        wanted, grad = _Linear(*map(any, zip(*needs, strict=True))), self.grad
        d_weights = self.of_weights(x) if wanted.weight else None
        d_biases = self.stages.column_sums(grad) if wanted.bias else None
        d_downs = self.of_downs(x) if wanted.lora_a else None
        d_ups = self.in_float32(grad.T, low) if wanted.lora_b else None
        return [d_weights, d_biases, d_downs, d_ups]

    def of_weights(self, x: Tensor) -> Tensor:
        stages, grad = self.stages, self.grad
        out = stages.empty(grad, grad.shape[1], x.shape[1], dtype=stages.gradient_dtype)
        return stages.matmul(grad.T, x, out)

    def in_float32(self, a: Tensor, b: Tensor) -> Tensor:
        out = self.stages.empty(a, a.shape[0], b.shape[1], dtype=torch.float32)
        return self.stages.matmul(a, b, out)

    def of_downs(self, x: Tensor) -> Tensor:
        assert self.d_low is not None
        if not self.linears.has_dropout:
            return self.in_float32(self.d_low.T, x)
        out = self.stages.zeros(x, *self.downs.shape, dtype=torch.float32)
        for _, layer, ranks in self.linears.adapters():
            dropped = self.linears.dropped(x, layer)
            self.stages.matmul(self.d_low[:, ranks].T, dropped, out[ranks])
        return out


def _reads_input(needs: Sequence[_Linear]) -> bool:
    return any(layer.weight or layer.lora_a for layer in needs)


def _row_range(x: Tensor, rows: slice) -> Tensor:
    """A lone layer has them all, and a view would only take the host's time."""
    return x if rows.start == 0 and rows.stop == x.shape[0] else x[rows]


def _each_layers_gradients(
    tensors: Sequence,
    needs: Sequence[bool],
    scalings: Sequence[float],
    joined: Sequence,
    layer_size: int,
) -> list[Any]:
    """Cuts up a group's gradients, in the order of its layers' tensors.

    An op's results may not share memory, so these views are made outside it.
    """
    d_weights, d_biases, d_downs, d_ups = joined
    found: list[Any] = [None] * len(tensors)
    start = first_rank = 0
    for i, scaling in zip(range(0, len(tensors), layer_size), scalings, strict=False):
        weight, lora_a = tensors[i], tensors[i + 2]
        if weight is None:
            continue
        rows = slice(start, start + weight.shape[0])
        start += _padded(weight.shape[0])
        if needs[i]:
            found[i] = _row_range(d_weights, rows)
        if needs[i + 1]:
            found[i + 1] = _row_range(d_biases, rows)
        if lora_a is not None:
            ranks = slice(first_rank, first_rank + lora_a.shape[0])
            first_rank = ranks.stop
            if needs[i + 2]:
                found[i + 2] = d_downs[ranks]
            if needs[i + 3]:
                found[i + 3] = d_ups[rows, ranks] * scaling
    return found
