"""What the ops of a block have in common

Such an op takes some tensors of its own, and then five for each layer. Most of them
may be None.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.runtime.drivers.linears import (
    _each_layers_gradients,
    _Linear,
    _LinearGradients,
    _Linears,
    _reads_input,
)
from kgen.runtime.drivers.stages import _BlockKernels, _Norm, _Stages
from kgen.runtime.torch_ops.gradients import _refuse_training
from kgen.runtime.torch_ops.op import _Op

_NormOptions = tuple[float, float, bool]  # eps, offset and centered.


class _BlockOptions(NamedTuple):
    """What follows the tensors in a call of the op."""

    scalings: Sequence[float]  # For each layer.
    eps: float
    offset: float
    centered: bool
    keep: bool  # Whether backward will run.
    adds_input: bool = False  # Whether the input is the residual too.
    head_dim: int = 0
    interleaved: bool = False

    def norm(self, weight: Any, bias: Any) -> _Norm | None:
        if weight is None:
            return None
        return _Norm(weight, bias, self.eps, self.offset, self.centered)


_BLOCK_OPTIONS_SCHEMA = (
    "float[] scalings, float eps, float offset, bool centered, bool keep, "
    "bool adds_input, int head_dim, bool interleaved"
)


def _rows(x: Any) -> Any:
    if x is None or x.dim() == 2:
        return x
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _layers_among(values: Sequence[Any]) -> list[_Linear]:
    size = len(_Linear._fields)
    return [_Linear(*values[i : i + size]) for i in range(0, len(values), size)]


def _normed_input(
    stages: _Stages, x: Tensor, norm: _Norm | None, like: Tensor
) -> Tensor:
    return stages.norm(x, norm, like.new_empty(x.shape)) if norm else x


def _first_layers_gradients(
    layers: _LinearGradients, x: Tensor, norm: _Norm | None, low: Any, skipped: Any,
    needs: Sequence[bool], layer_needs: Sequence[_Linear],
) -> list[Any]:  # fmt: skip
    """Those of the input, of its norm's weight and bias, and of the layers that follow.

    `skipped` is the input's gradient from elsewhere.
    """
    stages, reads_input = layers.stages, _reads_input(layer_needs)
    found: Sequence[Any] = None, None, None
    normed: Any = x
    if norm and any(needs):
        normed = layers.grad.new_empty(x.shape) if reads_input else None
        d_normed = layers.of_input()
        found = stages.norm_gradients(d_normed, x, norm, needs[1:], skipped, normed)
    elif needs[0]:
        found = layers.of_input(skipped), None, None
    elif reads_input:
        normed = _normed_input(stages, x, norm, layers.grad)
    return [*found, *layers.of_parameters(normed, low, layer_needs)]


def _last_layer(
    layer: _Linears, x: Tensor, norm: _Norm | None, residual: Any, lead: Sequence[int]
) -> tuple:
    """residual + norm(layer(x)), and for backward the norm's input and `low`."""
    dtype = (
        x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    )
    out = x.new_empty(*lead, layer.width, dtype=dtype)
    if norm is None:
        return out, None, layer.forward(x, _rows(out), _rows(residual))
    unnormed = x.new_empty(x.shape[0], layer.width)
    low = layer.forward(x, unnormed)
    layer.stages.norm(unnormed, norm, _rows(out), _rows(residual))
    return out, unnormed, low


def _before_last_norm(
    layer: _Linears,
    grad: Tensor,
    norm: _Norm | None,
    unnormed: Any,
    needs: Sequence[bool],
) -> tuple:
    """The layer's backward pass, and the gradients of the norm's weight and bias."""
    d_weight = d_bias = None
    if norm:
        grad, d_weight, d_bias = layer.stages.norm_gradients(
            grad, unnormed, norm, needs
        )
    return _LinearGradients(layer, grad.to(layer.weights[0].dtype)), d_weight, d_bias


class _Half:
    """An op of a block. A subclass gives these counts, `forward` and `backward`."""

    name: str
    own_tensors: int  # The first is the input.
    before_layers: int = 3  # So many of them come before the first layer.
    groups: tuple[int, ...]  # How many layers read the input, and each later one.
    results: int = 1
    kept: int  # Further results, which only backward reads.
    residual: int | None = None  # Its place among the tensors.

    def __init__(self, own: _BlockKernels) -> None:
        self.own, self.live = own, _Stages(own, is_live=True)
        self.count = self.own_tensors + sum(self.groups) * len(_Linear._fields)
        fake, module = _Stages(own, is_live=False), own.module

        def schema(tensors: int, more: str, results: int) -> str:
            given = "".join(f"Tensor? t{i}, " for i in range(tensors))
            returned = ", ".join(["Tensor"] * results)
            return f"({given}{_BLOCK_OPTIONS_SCHEMA}{more}) -> ({returned})"

        refuse = functools.partial(_refuse_training, module)
        self.op = _Op(
            module, self.name, schema(self.count, "", self.results + self.kept),
            run=functools.partial(self.run, self.live),
            fake=functools.partial(self.run, fake), save=self.save,
            derivative=self.differentiate if module.has_backward else refuse,
            flops=self.flops, results=self.results,
        )  # fmt: skip
        saved = self.results + self.count + self.kept
        found = self.own_tensors + 4 * len(self.groups)
        self.gradients = _Op(
            module, f"{self.name} gradients", schema(saved, ", bool[] needs", found),
            run=functools.partial(self.run_backward, self.live),
            fake=functools.partial(self.run_backward, fake), flops=self.backward_flops,
        )  # fmt: skip

    def forward(
        self, tensors: Sequence, linears: list, options: _BlockOptions
    ) -> tuple:
        raise NotImplementedError

    def backward(
        self, grads: Sequence, tensors: Sequence, kept: Sequence, linears: list,
        options: _BlockOptions, needs: Sequence[bool], layer_needs: list,
    ) -> tuple:  # fmt: skip
        """A gradient for each own tensor, and then four for each group of layers."""
        raise NotImplementedError

    def grouped(self, values: Sequence[Any]) -> list[Sequence[Any]]:
        """Takes one value for each layer."""
        first = self.groups[0]
        return [values[:first], values[first:]][: len(self.groups)]

    def linears(self, stages: _Stages, tensors: Sequence, scalings: Sequence) -> list:
        layers = self.grouped(_layers_among(tensors[self.own_tensors : self.count]))
        return [
            _Linears(stages, [x for x in group if x.weight is not None], factors)
            for group, factors in zip(layers, self.grouped(scalings), strict=True)
        ]

    def layer_needs(self, needs: Sequence[bool]) -> list:
        return self.grouped(_layers_among(needs[self.own_tensors :]))

    def run(self, stages: _Stages, *arguments: Any) -> tuple:
        options = _BlockOptions(*arguments[self.count :])
        linears = self.linears(stages, arguments, options.scalings)
        return self.forward(arguments[: self.own_tensors], linears, options)

    def run_backward(self, stages: _Stages, *arguments: Any) -> tuple:
        grads, rest = arguments[: self.results], arguments[self.results :]
        kept, (*settings, needs) = (
            rest[self.count :][: self.kept],
            rest[self.count + self.kept :],
        )
        options, own = _BlockOptions(*settings), self.own_tensors
        linears = self.linears(stages, rest, options.scalings)
        layer_needs = self.layer_needs(needs)
        return self.backward(
            grads, rest[:own], kept, linears, options, needs[:own], layer_needs
        )

    def save(self, ctx: Any, inputs: tuple, output: tuple) -> None:
        tensors = list(inputs[: self.count])
        if self.residual is not None:  # Its gradient is the result's.
            tensors[self.residual] = None
        # The op gives a tensor of no values where a direct call gives None.
        kept = [
            x if x is not None and x.shape[-1] else None for x in output[self.results :]
        ]
        ctx.save_for_backward(*tensors, *kept)
        ctx.facts = (inputs[self.count :],)
        ctx.set_materialize_grads(False)  # Nothing flows back into what is kept.

    def differentiate(self, grad: Any, needs: tuple, *saved: Any) -> list:
        *tensors, settings = saved
        options = _BlockOptions(*settings)
        if not options.keep:
            _refuse_training(self.own.module)
        grads = grad if self.results > 1 else (grad,)
        joined = self.gradients((*grads, *tensors), *options, list(needs))
        own, rest = self.own_tensors, joined[self.own_tensors :]
        found = [
            x if need else None for x, need in zip(joined[:own], needs, strict=False)
        ]
        if self.residual is not None and needs[self.residual]:
            found[self.residual] = grad
        linears = self.linears(self.live, tensors, options.scalings)
        for i, wanted in enumerate(self.layer_needs(needs)):
            found += _each_layers_gradients(linears[i], rest[4 * i : 4 * i + 4], wanted)
        return found

    def flops(self, *arguments: Any) -> int:
        layers = _layers_among(arguments[self.own_tensors : self.count])
        matrices = [
            x for each in layers for x in (each.weight, each.lora_a, each.lora_b)
        ]
        rows = math.prod(arguments[0].shape[:-1])
        return 2 * rows * sum(x.numel() for x in matrices if x is not None)

    def backward_flops(self, *arguments: Any) -> int:
        """As torch counts them: the gradients of each layer's input and matrices."""
        tensors, needs = arguments[self.results :][: self.count], arguments[-1]
        layers = self.grouped(_layers_among(tensors[self.own_tensors :]))
        values, flows = 0, any(needs[: self.before_layers])
        for group, wanted in zip(layers, self.layer_needs(needs), strict=True):
            for layer, need in zip(group, wanted, strict=True):
                if layer.weight is not None:
                    values += layer.weight.numel() * (flows + need.weight)
                if layer.lora_a is not None:
                    values += layer.lora_a.numel() * (flows + need.lora_a)
                    values += layer.lora_b.numel() * (
                        (flows or need.lora_a) + need.lora_b
                    )
            flows = flows or any(map(any, wanted))
        return 2 * math.prod(tensors[0].shape[:-1]) * values
