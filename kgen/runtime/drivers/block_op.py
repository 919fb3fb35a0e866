"""What the ops of a block have in common

Such an op takes some tensors of its own, and then five for each layer, with those
of its scales if it may be quantised. Most of them may be None.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.runtime.drivers.block_checks import _dtype_of_products
from kgen.runtime.drivers.linears import (
    _SCALING_NAMES,
    _each_layers_gradients,
    _Linear,
    _LinearGradients,
    _Linears,
    _reads_input,
)
from kgen.runtime.drivers.own_casts import (
    _as_if_cast,
    _cast_layers,
    _may_cast_itself,
    _parts_of_cast,
)
from kgen.runtime.drivers.stages import _BlockKernels, _Norm, _Stages
from kgen.runtime.launch.machine import _machine
from kgen.runtime.launch.plan import _Plan
from kgen.runtime.launch.running import _run_plan
from kgen.runtime.launch.stages import _Recipe
from kgen.runtime.torch_ops.autocast import _cast_as_autocast, _is_autocast_on
from kgen.runtime.torch_ops.gradients import _may_train, _refuse_training
from kgen.runtime.torch_ops.op import _Op

_NormOptions = tuple[float, float, bool]  # eps, offset and centered.
_LAYER = 5  # The tensors of a layer, without its scales.

# In a call of an op these follow the tensors.
_BLOCK_OPTIONS_SCHEMA = (
    "float[] scalings, float eps, float offset, bool centered, bool keep, "
    "bool adds_input, int head_dim, bool interleaved, bool is_read, bool casts, "
    "ScalarType? dtype"
)


class _BlockOptions(NamedTuple):
    centered: bool
    keep: bool  # Whether backward will run.
    adds_input: bool  # Whether the input is the residual too.
    head_dim: int  # This and the next are for qkv.
    interleaved: bool
    is_read: bool  # Whether anything will read the result.
    casts: bool  # Whether the op casts its weights, which are float32.
    dtype: Any  # That of the products, if the weights are cast or may be quantised.
    pair: tuple[bool, bool] = (False, True)  # As _pair_in_memory says.

    def norm(self, weight: Any, bias: Any) -> _Norm | None:
        return None if weight is None else _Norm(weight, bias, self.centered)


def _settings(options: Sequence) -> tuple:
    """Those of a call's options that a plan depends on, as _BlockOptions names them."""
    _scalings, _eps, _offset, *settings = options
    return tuple(settings)


def _first_layers_gradients(
    layers: _LinearGradients, input: Tensor, norm: _Norm | None, low: Any, skipped: Any,
    needs: Sequence[bool], layer_needs: Sequence[_Linear],
) -> list[Any]:  # fmt: skip
    """Those of the input, of its norm's weight and bias, and of the layers that follow.

    `skipped` is the input's gradient from elsewhere.
    """
    stages, reads_input = layers.stages, _reads_input(layer_needs)
    d_input = normed = None
    vectors: tuple = None, None
    if norm and any(needs):
        x, d_input = stages.rows(input), stages.empty(input, *input.shape)
        normed = stages.empty(layers.grad, *x.shape) if reads_input else None
        d_normed = layers.of_input(stages.empty(layers.grad, *x.shape))
        vectors = stages.norm_gradients(
            d_normed, x, norm, stages.rows(d_input), needs[1:], skipped, normed
        )
    elif needs[0]:
        d_input = layers.of_input(stages.empty(input, *input.shape), skipped)
    if reads_input and normed is None:
        normed = layers.linears.normed(input, norm)
    return [d_input, *vectors, *layers.of_parameters(normed, low, layer_needs)]


def _new_result(
    layer: _Linears, x: Tensor, residual: Any, lead: Sequence[int]
) -> Tensor:
    dtype = torch.promote_types(x.dtype, (x if residual is None else residual).dtype)
    return layer.stages.empty(x, *lead, layer.width, dtype=dtype)


def _last_layer(
    layer: _Linears, x: Tensor, norm: _Norm | None, residual: Any, lead: Sequence[int]
) -> tuple:
    """residual + norm(layer(x)), and for backward the norm's input and `low`."""
    stages, out = layer.stages, _new_result(layer, x, residual, lead)
    if norm is None:
        return out, None, layer.forward(x, stages.rows(out), stages.rows(residual))
    unnormed = stages.empty(x, x.shape[0], layer.width)
    low = layer.forward(x, unnormed)
    stages.norm(unnormed, norm, stages.rows(out), stages.rows(residual))
    return out, unnormed, low


def _before_last_norm(
    layer: _Linears, grad: Tensor, norm: _Norm | None, unnormed: Any,
    needs: Sequence[bool],
) -> tuple:  # fmt: skip
    """The layer's backward pass, and the gradients of the norm's weight and bias."""
    stages, dtype = layer.stages, layer.weights[0].dtype
    vectors: tuple = None, None
    if norm:
        d_unnormed = stages.empty(unnormed, *unnormed.shape)
        vectors = stages.norm_gradients(grad, unnormed, norm, d_unnormed, needs)
        grad = d_unnormed
    elif grad.dtype != dtype:
        grad = stages.fill(stages.empty(grad, *grad.shape, dtype=dtype), grad)
    return _LinearGradients(layer, grad), *vectors


class _BlockOp:
    """An op of a block. A subclass gives these counts, and what is not implemented."""

    name: str
    own_tensors: int  # The first is the input.
    before_layers: int = 3  # So many of them come before the first layer.
    groups: tuple[int, ...]  # How many layers read the input, and each later one.
    prefixes: tuple[str, ...]  # How the names of each layer's arguments start.
    results: int = 1
    kept: int  # Further results, which only backward reads.
    residual: int | None = None  # Its place among the tensors.

    def __init__(self, own: _BlockKernels, function: str) -> None:
        self.own, self.function, module = own, function, own.module
        self.layer_size = _LAYER + (own.weights.scale_tensors if own.weights else 0)
        self.count = self.own_tensors + sum(self.groups) * self.layer_size
        self.weight_places = slice(self.own_tensors, self.count, self.layer_size)
        self.saved = self.results + self.count + self.kept  # What backward takes.
        found = self.own_tensors + 4 * len(self.groups)  # And what it gives.

        def schema(tensors: int, more: str, results: int) -> str:
            given = "".join(f"Tensor? t{i}, " for i in range(tensors))
            returned = ", ".join(["Tensor"] * results)
            return f"({given}{_BLOCK_OPTIONS_SCHEMA}{more}) -> ({returned})"

        refuse = functools.partial(_refuse_training, module)
        self.op = _Op(
            module, self.name, schema(self.count, "", self.results + self.kept),
            run=self.run, fake=self.fake, save=self.save,
            derivative=self.differentiate if module.has_backward else refuse,
            flops=self.flops, train=self.train, results=self.results,
        )  # fmt: skip
        self.gradients = _Op(
            module, f"{self.name} gradients",
            schema(self.saved, ", bool[] needs", found), run=self.run_backward,
            fake=self.fake_backward, flops=self.backward_flops,
        )  # fmt: skip

    def check(self, tensors: Sequence, layers: list, options: _BlockOptions) -> None:
        raise NotImplementedError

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

    def keeps(self, tensors: tuple) -> bool:
        return self.own.module.has_backward and _may_train(*tensors)

    def call(
        self, is_direct: bool, tensors: tuple, scalings: list,
        norm_options: _NormOptions, keep: bool, *, adds_input: bool = False,
        head_dim: int = 0, interleaved: bool = False, is_read: bool = True,
    ) -> tuple:  # fmt: skip
        input, is_wide, casts = tensors[0], self.own.weights is None, False
        if _is_autocast_on(input):
            weights = tensors[self.weight_places]
            casts = is_direct and keep and is_wide and _may_cast_itself(input, weights)
            if not casts:
                cast = [x if x is None else _cast_as_autocast(x) for x in weights]
                tensors = self.with_weights(tensors, cast)
        dtype = None if is_wide and not casts else _dtype_of_products(input)
        switches = keep, adds_input, head_dim, interleaved, is_read, casts, dtype
        if not is_direct:
            return self.op(tensors, scalings, *norm_options, *switches)
        run = self.op.apply if keep else self.run
        return run(*tensors, scalings, *norm_options, *switches)

    def with_weights(self, arguments: Sequence, weights: Sequence) -> tuple:
        found = list(arguments)
        found[self.weight_places] = weights
        return tuple(found)

    def grouped(self, values: Sequence[Any]) -> list[Sequence[Any]]:
        """Takes one value for each layer."""
        first = self.groups[0]
        return [values[:first], values[first:]][: len(self.groups)]

    def layer_starts(self) -> range:
        """Each layer's place among the tensors."""
        return range(self.own_tensors, self.count, self.layer_size)

    def layers_among(self, tensors: Sequence[Any]) -> list[_Linear]:
        return [_Linear(*tensors[i : i + _LAYER]) for i in self.layer_starts()]

    def as_if_wide(self, tensors: Sequence[Any], dtype: Any) -> list[_Linear]:
        """The layers, with stand-ins for their quantised weights."""
        layers = self.layers_among(tensors)
        for i, start in enumerate(self.layer_starts() if self.own.weights else ()):
            scales = tensors[start + _LAYER : start + self.layer_size]
            label = f"{self.function}: {self.prefixes[i]}"
            layers[i] = self.own.linears.layer(
                self.own, label, layers[i], scales, dtype
            )
        return layers

    def layer_needs(self, needs: Sequence[bool]) -> list:
        return self.grouped(self.layers_among(needs))

    def in_stages(
        self, stages: _Stages, tensors: Sequence, settings: Sequence, needs: Any
    ) -> tuple:
        """The forward pass or, given what `needs` a gradient, the backward pass."""
        options, own = _BlockOptions(*settings), self.own_tensors
        grads = tensors[: 0 if needs is None else self.results]
        tensors = tensors[len(grads) :]
        layers = self.as_if_wide(tensors, options.dtype)
        if needs is None:
            return self.checked_forward(stages, tensors[:own], layers, options)
        stages.gradient_dtype = torch.float32 if options.casts else None
        linears = self.linears(stages, self.grouped(layers))
        kept, layer_needs = tensors[self.count :], self.layer_needs(needs)
        return self.backward(
            grads, tensors[:own], kept, linears, options, needs[:own], layer_needs
        )

    def linears(self, stages: _Stages, groups: Sequence) -> list:
        scalings = self.grouped(_SCALING_NAMES)
        return (self.own.linears or _Linears).of_groups(stages, groups, scalings)

    def checked_forward(
        self, stages: _Stages, tensors: Sequence, layers: list, options: _BlockOptions
    ) -> tuple:
        """If it casts the weights, each group's matrix follows the results."""
        groups: Sequence = self.grouped(layers)
        casts: Sequence[Tensor] = ()
        if options.casts:
            layers = [_as_if_cast(layer, options.dtype) for layer in layers]
        self.check(tensors, layers, options)
        if options.casts:
            made = [_cast_layers(stages, group, options.dtype) for group in groups]
            casts, groups = zip(*made, strict=True)
        return *self.forward(tensors, self.linears(stages, groups), options), *casts

    def fake(self, *arguments: Any) -> tuple:
        tensors, settings = arguments[: self.count], _settings(arguments[self.count :])
        return self.in_stages(_Stages(self.own), tensors, settings, None)

    def fake_backward(self, *arguments: Any) -> tuple:
        tensors, (*options, needs) = arguments[: self.saved], arguments[self.saved :]
        return self.in_stages(_Stages(self.own), tensors, _settings(options), needs)

    def plan(self, *arguments: Any) -> _Plan:
        *tensors, settings, needs, tf32 = arguments
        input = tensors[0 if needs is None else self.results]
        recipe = _Recipe(_Plan(self.own.module, input.device))
        stand_ins = [recipe.given(i, x) for i, x in enumerate(tensors)]
        stages = _Stages(self.own, recipe, tf32, math.prod(input.shape[:-1]))
        return recipe.finish(self.in_stages(stages, stand_ins, settings, needs))

    def planned(self, tensors: Sequence, options: Sequence, needs: Any) -> tuple:
        scalings, eps, offset, *_ = options
        values = dict(zip(_SCALING_NAMES, scalings, strict=False))
        values["eps"], values["offset"] = eps, offset
        tf32 = self.own.float32 is not None and _machine.allows_tf32()
        facts = _settings(options), needs, tf32
        return _run_plan(self.plan, dict(enumerate(tensors)), facts, values)["results"]

    def run(self, *arguments: Any) -> tuple:
        return self.planned(arguments[: self.count], arguments[self.count :], None)

    def run_backward(self, *arguments: Any) -> tuple:
        tensors, (*options, needs) = arguments[: self.saved], arguments[self.saved :]
        return self.planned(tensors, options, tuple(needs))

    def train(self, ctx: Any, *arguments: Any) -> tuple:
        """As under autocast, backward gets the casts in place of the weights."""
        output, count = self.run(*arguments), self.results + self.kept
        if casts := output[count:]:
            groups = self.grouped(arguments[self.weight_places])
            parts = itertools.chain(*map(_parts_of_cast, casts, groups))
            arguments, output = self.with_weights(arguments, [*parts]), output[:count]
        self.save(ctx, arguments, output)
        return output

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
        tensors, options = saved[:-1], saved[-1]
        if not _BlockOptions(*_settings(options)).keep:
            _refuse_training(self.own.module)
        grads = grad if self.results > 1 else (grad,)
        joined = self.gradients(grads + tensors, *options, list(needs))
        start = self.own_tensors
        found = [joined[i] if needs[i] else None for i in range(start)]
        if self.residual is not None and needs[self.residual]:
            found[self.residual] = grad
        joined, scalings = joined[start:], options[0]
        for layers in self.groups:
            part = slice(start, start + layers * self.layer_size)
            found += _each_layers_gradients(
                tensors[part], needs[part], scalings, joined[:4], self.layer_size
            )
            start, joined, scalings = part.stop, joined[4:], scalings[layers:]
        return found

    def flops(self, *arguments: Any) -> int:
        layers = self.as_if_wide(arguments, torch.float32)
        matrices = [
            x for each in layers for x in (each.weight, each.lora_a, each.lora_b)
        ]
        rows = math.prod(arguments[0].shape[:-1])
        return 2 * rows * sum(x.numel() for x in matrices if x is not None)

    def backward_flops(self, *arguments: Any) -> int:
        """As torch counts them: the gradients of each layer's input and matrices."""
        tensors, needs = arguments[self.results :][: self.count], arguments[-1]
        layers = self.grouped(self.as_if_wide(tensors, torch.float32))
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
