"""An MLP with its norms and its residual"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.drivers.block_checks import _Arguments
from kgen.runtime.drivers.gates import _activated, _pair_in_memory, _through_the_gate
from kgen.runtime.drivers.halves import (
    _LAYER,
    _before_last_norm,
    _BlockOptions,
    _first_layers_gradients,
    _Half,
    _last_layer,
    _layers_among,
    _new_result,
    _normed_input,
    _NormOptions,
)
from kgen.runtime.drivers.linears import _LinearGradients, _reads_input
from kgen.runtime.torch_ops.gradients import _may_train
from kgen.runtime.torch_ops.recomputing import _ends_a_second_run


class _MlpOp(_Half):
    """Its own tensors are the input, two for each of the norms, and the residual."""

    name, own_tensors, groups, kept, residual = "mlp", 6, (2, 1), 5, 5

    def __call__(
        self, input: Tensor, gate: tuple, up: tuple, down: tuple, norm: tuple,
        post_norm: tuple, residual: Any, norm_options: _NormOptions,
    ) -> Tensor:  # fmt: skip
        """Each layer comes as the arguments of _Arguments.add_layer."""
        module = self.own.module
        call = _Arguments(module, module.function, input, "gate_weight", gate[0])
        inner, width = shape = call.weight.shape
        outputs = down[0].shape[0] if down[0].dim() else 0
        call.add_layer("gate_", shape, call.weight, *gate[1:])
        call.add_layer("up_", shape, *up)
        call.add_layer("down_", (outputs, inner), *down)
        residual, input = call.residual(residual, outputs), call.input(input, norm[0])
        adds_input = residual is input
        tensors = (
            input, *call.norm("norm", norm, width),
            *call.norm("post_norm", post_norm, outputs),
            None if adds_input else residual, *call.layers,
        )  # fmt: skip
        keep = module.has_backward and _may_train(*tensors)
        is_read = not keep or post_norm[0] is not None or self.is_read(tensors)
        options = *norm_options, keep, adds_input, 0, False, is_read
        result = self.op(tensors, call.scalings, *options)[0]
        if not is_read:
            raise RuntimeError(f"{module.function}: a checkpoint's second run went on")
        return result

    def run(self, *arguments: Any) -> tuple:
        gate, up = arguments[self.own_tensors], arguments[self.own_tensors + _LAYER]
        return super().run(*arguments, _pair_in_memory(gate, up))

    def is_read(self, tensors: tuple) -> bool:
        """Not if a checkpoint runs this again only for what it saves."""
        if torch.compiler.is_compiling():
            return True
        is_last = _ends_a_second_run(functools.partial(self.count_saved, tensors))
        return not (is_last and self.op.is_direct(tensors))

    def count_saved(self, tensors: Sequence) -> int:
        """Backward gets these tensors but the residual, each product and each `low`."""
        gate, up, down = _layers_among(tensors[self.own_tensors :])
        first_low = up.lora_a if gate.lora_a is None else gate.lora_a
        kept = gate.weight, up.weight, first_low, down.lora_a
        given = *tensors[: self.residual], *tensors[self.own_tensors :]
        return sum(x is not None for x in (*given, *kept))

    def forward(
        self, tensors: Sequence, linears: list, options: _BlockOptions
    ) -> tuple:
        (first, down), input = linears, tensors[0]
        norm, post_norm = options.norm(*tensors[1:3]), options.norm(*tensors[3:5])
        normed = _normed_input(first.stages, input, norm, first.weights[0])
        middle, gate, up, low = _activated(first, normed, options.keep, options.pair)
        residual, lead = input if options.adds_input else tensors[5], input.shape[:-1]
        if not options.is_read:
            down_low = down.lows(middle, down.joined_adapters()[0])
            return (
                _new_result(down, middle, residual, lead),
                gate,
                up,
                low,
                None,
                down_low,
            )
        out, *kept = _last_layer(down, middle, post_norm, residual, lead)
        return out, gate, up, low, *kept

    def backward(
        self, grads: Sequence, tensors: Sequence, kept: Sequence, linears: list,
        options: _BlockOptions, needs: Sequence[bool], layer_needs: list,
    ) -> tuple:  # fmt: skip
        (first, down), (first_needs, down_needs) = linears, layer_needs
        gate, up, low, unnormed, down_low = kept
        norm, post_norm = options.norm(*tensors[1:3]), options.norm(*tensors[3:5])
        grad = down.stages.rows(grads[0])
        last, *d_post_norm = _before_last_norm(
            down, grad, post_norm, unnormed, needs[3:5]
        )

        middle = down.stages.like(gate, _reads_input(down_needs))
        d_both = _through_the_gate(last, first, gate, up, middle)
        d_down = last.of_parameters(middle, down_low, down_needs)

        skipped = grad if options.adds_input else None
        d_input, d_weight, d_bias, *d_layers = _first_layers_gradients(
            _LinearGradients(first, d_both), tensors[0], norm, low, skipped, needs[:3],
            first_needs,
        )  # fmt: skip
        return d_input, d_weight, d_bias, *d_post_norm, None, *d_layers, *d_down
