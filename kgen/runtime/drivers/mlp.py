"""An MLP with its norms and its residual"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kgen.runtime.drivers.block_checks import _as_the_op_takes, _Checks
from kgen.runtime.drivers.block_op import (
    _before_last_norm,
    _BlockOp,
    _BlockOptions,
    _first_layers_gradients,
    _last_layer,
    _new_result,
    _NormOptions,
)
from kgen.runtime.drivers.gates import _activated, _pair_in_memory, _through_the_gate
from kgen.runtime.drivers.linears import _IN_ORDER, _LinearGradients, _reads_input
from kgen.runtime.torch_ops.recomputing import _ends_a_second_run


class _MlpOp(_BlockOp):
    """Its own tensors are the input, two for each of the norms, and the residual."""

    name, own_tensors, groups, kept, residual = "mlp", 6, (2, 1), 5, 5
    prefixes = "gate_", "up_", "down_"

    def __call__(
        self, is_direct: bool, input: Tensor, layers: tuple, norm: tuple,
        post_norm: tuple, residual: Any, norm_options: _NormOptions,
    ) -> Tensor:  # fmt: skip
        input, of_layers, scalings = _as_the_op_takes(
            self.function, input, norm[0] is not None, layers
        )
        adds_input = residual is input
        tensors = input, *norm, *post_norm, None if adds_input else residual, *of_layers
        keep, is_read = self.keeps(tensors), True
        if keep and is_direct and post_norm[0] is None:  # Which would need its input.
            is_read = not _ends_a_second_run(lambda: self.count_saved(tensors))
        result, *_ = self.call(
            is_direct, tensors, scalings, norm_options, keep, adds_input=adds_input,
            is_read=is_read,
        )  # fmt: skip
        if not is_read:
            raise RuntimeError(f"{self.function}: a checkpoint's second run went on")
        return result

    def check(self, tensors: Sequence, layers: list, options: _BlockOptions) -> None:
        input, (gate, up, down) = tensors[0], layers
        checks = _Checks(
            self.own.module, self.function, input, "gate_weight", gate.weight
        )
        outputs = down.weight.shape[0] if down.weight.dim() else 0
        checks.layer("gate_", gate, gate.weight.shape)
        checks.layer("up_", up, gate.weight.shape)
        checks.layer("down_", down, (outputs, gate.weight.shape[0]))
        checks.residual(
            input if options.adds_input else tensors[self.residual], outputs
        )
        checks.normed_input(*tensors[1:3])
        checks.norm("post_norm", tensors[3], tensors[4], outputs)

    def run(self, *arguments: Any) -> tuple:
        gate, up, _ = arguments[self.weight_places]
        return super().run(*arguments, _pair_in_memory(gate, up))

    def count_saved(self, tensors: Sequence) -> int:
        """Backward gets these tensors but the residual, each product and each `low`."""
        gate, up, down = self.layers_among(tensors)
        first_low = up.lora_a if gate.lora_a is None else gate.lora_a
        kept = gate.weight, up.weight, first_low, down.lora_a
        given = *tensors[: self.residual], *tensors[self.own_tensors :]
        return sum(x is not None for x in (*given, *kept))

    def activated(self, first: Any, x: Tensor, options: _BlockOptions) -> tuple:
        pair = _IN_ORDER if options.casts else options.pair
        return _activated(first, x, options.keep, pair)

    def forward(
        self, tensors: Sequence, linears: list, options: _BlockOptions
    ) -> tuple:
        (first, down), input = linears, tensors[0]
        norm, post_norm = options.norm(*tensors[1:3]), options.norm(*tensors[3:5])
        normed = first.input(input, norm)
        middle, gate, up, low = self.activated(first, normed, options)
        residual, lead = (
            input if options.adds_input else tensors[self.residual],
            input.shape[:-1],
        )
        if not options.is_read:
            down_low = down.lows(middle, down.joined_adapters()[0])
            unread = _new_result(down, middle, residual, lead)
            return unread, gate, up, low, None, down_low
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
