"""The backward pass of experts"""

from typing import Any

import torch
import triton
from torch import Tensor

from kgen.runtime.drivers.expert_arguments import (
    _EXPERT_SCHEMA,
    _expert_tensors,
    _ExpertTensors,
    _ExpertWeight,
)
from kgen.runtime.drivers.experts import (
    _expert_rank,
    _ExpertLayer,
    _gate_arguments,
    _SortedRows,
)
from kgen.runtime.launch.experts import _ExpertProduct
from kgen.runtime.launch.groups import _Groups, _in_rows
from kgen.runtime.launch.plan import _allocate_zeros, _may_approximate, _Plan
from kgen.runtime.launch.thin_groups import _THIN_GRAIN, _thin_rows, _thin_sums
from kgen.runtime.torch_ops.gradients import _refuse_training
from kgen.runtime.torch_ops.op import _Op


def _reversed_projection(projection: _ExpertWeight) -> _ExpertWeight:
    """The one that takes a result's gradient to the input's."""
    weight, _, lora_a, lora_b = projection
    if lora_a is None:
        return _ExpertWeight(weight.mT)
    return _ExpertWeight(weight.mT, None, lora_b.mT, lora_a.mT)


def _empty_gradients(
    grad: Tensor, given: _ExpertWeight, needs: _ExpertWeight, shape: tuple
) -> _ExpertWeight:
    """Those of a projection whose weight has this shape. That may not be saved."""
    _, bias, lora_a, lora_b = given
    return _ExpertWeight(
        grad.new_empty(shape) if needs.weight else None,
        bias.new_empty(bias.shape) if needs.bias else None,
        lora_a.new_empty(lora_a.shape) if needs.lora_a else None,
        lora_b.new_empty(lora_b.shape) if needs.lora_b else None,
    )


class _ExpertGradients:
    def __init__(self, layer: _ExpertLayer, gate_gradient: Any, weight_gradient: Any):
        self.layer = layer
        self.gate_kernel, self.weight_kernel = gate_gradient, weight_gradient
        results = ", ".join(["Tensor"] * _EXPERT_SCHEMA.count("Tensor"))
        schema = (
            f"(Tensor grad, {_EXPERT_SCHEMA}, Tensor gate, Tensor up, Tensor slots, "
            "Tensor offs, Tensor? gate_up_low, Tensor? down_low, float[] scalings, "
            f"float[] form, bool interleaved, bool[] needs) -> ({results})"
        )
        self.op = _Op(
            layer.module,
            "gradients",
            schema,
            run=self.run,
            fake=self.fake,
            flops=self.flops,
        )

    def save(self, ctx: Any, inputs: tuple, output: tuple) -> None:
        """Keeps the two large operands only if a wanted gradient reads them."""
        *tensors, scalings, form, interleaved, keep = inputs
        input, index, weights, gate_up, down = _expert_tensors(tensors)
        needs = _expert_tensors(ctx.needs_input_grad)
        input = input if needs.gate_up.weight or needs.gate_up.lora_a else None
        gate_up = gate_up if needs.input else gate_up._replace(weight=None)
        _, *for_backward = output
        ctx.save_for_backward(input, index, weights, *gate_up, *down, *for_backward)
        ctx.facts = scalings, form, interleaved, keep
        ctx.set_materialize_grads(False)  # Nothing flows back into the other outputs.

    def differentiate(self, grad: Tensor, needs: tuple, *saved: Any) -> list:
        *tensors, scalings, form, interleaved, kept = saved
        if not kept:
            _refuse_training(self.layer.module)
        found = self.op((grad, *tensors), scalings, form, interleaved, list(needs))
        return [x if needed else None for x, needed in zip(found, needs, strict=True)]

    def plan_gate(
        self, a: Tensor, b: Tensor, low: Any, lora: Any, bias: None, offs: Tensor,
        sources: Any, slots: Tensor, weights: Tensor, gate: Tensor, up: Tensor,
        out: Any, d_gate: Any, d_up: Any, needs_weights: bool, has_form: bool,
        interleaved: bool, tf32: bool,
    ) -> _Plan:  # fmt: skip
        plan = _Plan(self.layer.module, a.device)
        own = _gate_arguments(has_form, interleaved)
        own |= {"sources": sources, "slots": slots, "weights": weights}
        own |= {"d_weights": None, "FAST": _may_approximate(plan, a.dtype)}
        if needs_weights:
            # The narrowest tile has 32 columns. A row with no expert stays 0.
            shape = triton.cdiv(b.shape[2], 32), len(slots)
            own["d_weights"] = _allocate_zeros(plan, "d_weights", shape).T
        if (groups := _ExpertProduct(plan, a, b, low, lora, offs, sources)).is_empty:
            return plan
        ends = {"out": out, "gate": gate, "up": up, "d_gate": d_gate, "d_up": d_up}
        product = groups.describe(ends, a.itemsize)
        # In wider strips, its five matrices spill registers.
        product.problem = product.problem._replace(epilogue_bytes=4 * a.itemsize)
        groups.launch(
            product, self.layer.choose(product, tf32), self.gate_kernel, **own
        )
        return plan

    def plan_weight(
        self, a: Tensor, b: Tensor, offs: Tensor, out: Tensor, tf32: bool
    ) -> _Plan:
        plan = _Plan(self.layer.module, a.device)
        if not (groups := _Groups(plan, a, b, offs, len(a))).is_empty:
            product = groups.describe({"out": out}, a.itemsize)
            groups.launch(product, self.layer.choose(product, tf32), self.weight_kernel)
        return plan

    def fill_thin(
        self, into: _ExpertWeight, inputs: _SortedRows, grads: _SortedRows,
        low: Any, d_low: Any, factors: Any, offs: Tensor,
    ) -> None:  # fmt: skip
        """The gradients of a bias and of an adapter. `factors` weigh `grads`, which
        `inputs` have been weighed by already.
        """

        def fill(out: Tensor, wide: _SortedRows, thin: Tensor) -> None:
            _thin_sums(self.layer.module, wide.matrix, thin, offs, out, wide.sources)

        def weighed(thin: Tensor) -> Tensor:
            return thin if factors is None else (thin * factors).to(thin.dtype)

        if into.bias is not None:  # A sum of rows is their product with ones.
            rows = len(grads.matrix if grads.sources is None else grads.sources)
            ones = grads.matrix.new_ones(rows, _THIN_GRAIN)
            fill(into.bias[..., None], grads, weighed(ones))
        if into.lora_a is not None:
            fill(into.lora_a.mT, inputs, d_low)
        if into.lora_b is not None:
            fill(into.lora_b, grads, weighed(low))

    def bias_term(
        self, grads: _SortedRows, bias: Tensor, slots: Tensor, offs: Tensor
    ) -> Tensor:
        """What down_bias adds to the gradient of each routing weight."""
        (matrix, sources), module = grads, self.layer.module
        out = matrix.new_zeros(len(slots), 1, dtype=torch.float32)
        column = bias.to(matrix.dtype)[:, None].mT
        return _thin_rows(module, matrix, column, offs, out, sources, slots)[:, 0]

    def run(self, grad: Tensor, *arguments: Any) -> tuple:
        *saved, scalings, form, interleaved, flat_needs = arguments
        *tensors, gate, up, slots, offs, gate_up_low, down_low = saved
        input, index, weights, gate_up, down = _expert_tensors(tensors)
        gate_up_scaling, down_scaling = scalings
        layer, needs = self.layer, _expert_tensors(flat_needs)
        groups, hidden, inner = down.weight.shape
        sources = slots // max(index.shape[1], 1)
        d_input = d_weights = d_both = d_gate = d_up = middle = factors = None

        # Back through the down projection and the gate.
        if needs.input or any(needs.gate_up):
            d_both = d_gate = gate.new_empty(len(gate), 2 * inner)
            if not interleaved:
                d_gate, d_up = d_both[:, :inner], d_both[:, inner:]
        if needs.down.weight or needs.down.lora_a:
            middle = torch.empty_like(gate)
        if needs.down.weight:  # A product along the rows cannot gather them by TMA.
            grads = _SortedRows(grad.index_select(0, sources[:, 0]))
        else:
            grads = _SortedRows(_in_rows(grad), sources)
        back = layer.operands(grads, _reversed_projection(down), offs, down_scaling)
        found = layer.launch(
            self.plan_gate, needs.weights, bool(form), interleaved, form=tuple(form),
            **back, sources=grads.sources, slots=slots, weights=weights.reshape(-1, 1),
            gate=gate, up=up, out=middle, d_gate=d_gate, d_up=d_up,
        )  # fmt: skip
        if needs.weights:
            d_weights = found["d_weights"].sum(0)
            if down.bias is not None:
                d_weights += self.bias_term(grads, down.bias, slots, offs)
            d_weights = d_weights.view(weights.shape).to(weights.dtype)

        # The down projection's own gradients.
        d_down = _empty_gradients(grad, down, needs.down, (groups, hidden, inner))
        if needs.down.weight:
            operands = {"a": grads.matrix, "b": middle, "offs": offs}
            layer.launch(self.plan_weight, **operands, out=d_down.weight)
            del operands
        if needs.down.bias or needs.down.lora_b:
            factors = weights.take(slots)
        inputs = _SortedRows(middle)
        self.fill_thin(d_down, inputs, grads, down_low, back["low"], factors, offs)
        del grads, middle, inputs, back, found  # To free the sorted rows.

        # Back through the first projection, and its own gradients.
        grads, d_low = _SortedRows(d_both), None
        if needs.input:
            back = layer.operands(
                grads, _reversed_projection(gate_up), offs, gate_up_scaling
            )
            d_input = layer.back_to_tokens(index, None, **back, slots=slots)
            d_low = back["low"]
        elif needs.gate_up.lora_a:
            d_low = layer.low_rank(grads, gate_up.lora_b, offs, gate_up_scaling)
        shape = groups, 2 * inner, hidden
        d_gate_up = _empty_gradients(grad, gate_up, needs.gate_up, shape)
        if needs.gate_up.weight:
            operands = {"a": d_both, "b": input.index_select(0, sources[:, 0])}
            layer.launch(self.plan_weight, **operands, offs=offs, out=d_gate_up.weight)
        inputs = _SortedRows(_in_rows(input) if needs.gate_up.lora_a else None, sources)
        self.fill_thin(d_gate_up, inputs, grads, gate_up_low, d_low, None, offs)
        return _ExpertTensors(d_input, None, d_weights, d_gate_up, d_down).flat()

    def fake(self, grad: Tensor, *arguments: Any) -> tuple:
        *_, flat_needs = arguments
        _, _, weights, gate_up, down = _expert_tensors(arguments)
        needs = _expert_tensors(flat_needs)
        groups, hidden, inner = down.weight.shape
        return _ExpertTensors(
            grad.new_empty(grad.shape) if needs.input else None,
            None,
            weights.new_empty(weights.shape) if needs.weights else None,
            _empty_gradients(grad, gate_up, needs.gate_up, (groups, 2 * inner, hidden)),
            _empty_gradients(grad, down, needs.down, (groups, hidden, inner)),
        ).flat()

    def flops(self, grad: Tensor, *arguments: Any) -> int:
        """As torch counts them, so a bias has none."""
        *_, flat_needs = arguments
        _, index, _, gate_up, down = _expert_tensors(arguments)
        needs = _expert_tensors(flat_needs)
        _, hidden, inner = down.weight.shape

        def products(given: Any, needs: Any, needs_input: bool, n: int, k: int) -> int:
            along_n = (needs_input or needs.lora_a) + needs.lora_b
            along_k = needs_input + needs.lora_a
            thin = _expert_rank(given) * (along_n * n + along_k * k)
            return (needs_input + needs.weight) * n * k + thin

        total = products(gate_up, needs.gate_up, needs.input, 2 * inner, hidden)
        total += products(down, needs.down, True, hidden, inner)
        return 2 * index.numel() * total
