"""The backward pass of experts"""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from kgen.runtime.drivers.experts import _ExpertLayer
from kgen.runtime.launch.arguments import _ByPointer
from kgen.runtime.launch.groups import _Groups, _in_rows
from kgen.runtime.launch.plan import _allocate_zeros, _may_approximate, _Plan
from kgen.runtime.torch_ops.gradients import _refuse_training
from kgen.runtime.torch_ops.op import _Op


class _ExpertGradients:
    def __init__(self, layer: _ExpertLayer, gate_gradient: Any, weight_gradient: Any):
        self.layer = layer
        self.gate_kernel, self.weight_kernel = gate_gradient, weight_gradient
        schema = (
            "(Tensor grad, Tensor? input, Tensor? gate_up, Tensor down, Tensor index, "
            "Tensor weights, Tensor gate, Tensor up, Tensor slots, Tensor offs, "
            "bool[] needs) -> (Tensor, Tensor, Tensor, Tensor)"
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
        """Keeps only what the wanted gradients read."""
        (input, gate_up, *others, keep), needs = inputs, ctx.needs_input_grad
        operands = input if needs[1] else None, gate_up if needs[0] else None
        ctx.save_for_backward(*operands, *others, *output[1:])
        ctx.facts = (keep,)
        ctx.set_materialize_grads(False)  # Nothing flows back into the other outputs.

    def differentiate(self, grad: Tensor, needs: tuple, *saved: Any) -> list:
        *tensors, kept = saved
        if not kept:
            _refuse_training(self.layer.module)
        *found, d_weights = self.op((grad, *tensors), [*needs[:3], needs[4]])
        found = [*found, None, d_weights]
        return [x if needed else None for x, needed in zip(found, needs, strict=True)]

    def plan_gate(
        self, a: Tensor, b: Tensor, offs: Tensor, sources: Any, slots: Tensor,
        weights: Tensor, gate: Tensor, up: Tensor, out: Any, d_gate: Any, d_up: Any,
        needs_weights: bool, tf32: bool,
    ) -> _Plan:  # fmt: skip
        plan = _Plan(self.layer.module, a.device)
        own: dict[str, Any] = {"sources": sources, "slots": slots, "weights": weights}
        own |= {"d_weights": None, "FAST": _may_approximate(plan, a.dtype)}
        if needs_weights:
            # The narrowest tile has 32 columns. A row with no expert stays 0.
            shape = triton.cdiv(b.shape[2], 32), len(slots)
            own["d_weights"] = _allocate_zeros(plan, "d_weights", shape).T
        if sources is not None:  # TMA cannot gather.
            own["left"] = _ByPointer("a", a)
        if (groups := _Groups(plan, a, b, offs, len(slots))).is_empty:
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

    def run(
        self, grad: Tensor, input: Any, gate_up: Any, down: Tensor, index: Tensor,
        weights: Tensor, gate: Tensor, up: Tensor, slots: Tensor, offs: Tensor,
        needs: list[bool],
    ) -> tuple:  # fmt: skip
        """`input` is None unless gate_up needs a gradient, and the other way round."""
        needs_input, needs_gate_up, needs_down, needs_weights = needs
        d_input = d_gate_up = d_down = d_weights = d_gate = d_up = middle = None
        layer, (groups, hidden, inner) = self.layer, down.shape
        sources = slots // max(index.shape[1], 1)
        if needs_input or needs_gate_up:
            d_both = gate.new_empty(len(gate), 2 * inner)
            d_gate, d_up = d_both[:, :inner], d_both[:, inner:]
        if needs_down:
            # A product along the rows cannot gather them, so they are copied.
            grad, middle = grad.index_select(0, sources[:, 0]), torch.empty_like(gate)
        found = layer.launch(
            self.plan_gate, needs_weights, a=_in_rows(grad), b=down, offs=offs,
            sources=None if needs_down else sources, slots=slots,
            weights=weights.reshape(-1, 1), gate=gate, up=up, out=middle, d_gate=d_gate,
            d_up=d_up,
        )  # fmt: skip
        if needs_weights:
            d_weights = found["d_weights"].sum(0).view(weights.shape).to(weights.dtype)
        if needs_down:
            d_down = down.new_empty(down.shape)
            layer.launch(self.plan_weight, a=grad, b=middle, offs=offs, out=d_down)
        del grad, middle, found  # To free the sorted rows.
        if needs_input:
            d_input = layer.back_to_tokens(d_both, gate_up, offs, slots, index, None)
        if needs_gate_up:
            d_gate_up = down.new_empty(groups, 2 * inner, hidden)
            tokens = input.index_select(0, sources[:, 0])
            layer.launch(self.plan_weight, a=d_both, b=tokens, offs=offs, out=d_gate_up)
        return d_input, d_gate_up, d_down, d_weights

    def fake(
        self, grad: Tensor, input: Any, gate_up: Any, down: Tensor, index: Tensor,
        weights: Tensor, *others: Any,
    ) -> tuple:  # fmt: skip
        (groups, hidden, inner), needs = down.shape, others[-1]
        shapes = grad.shape, (groups, 2 * inner, hidden), down.shape
        found = [*map(down.new_empty, shapes), weights.new_empty(weights.shape)]
        return tuple(
            x if needed else None for x, needed in zip(found, needs, strict=True)
        )

    def flops(
        self,
        grad: Tensor,
        input: Any,
        gate_up: Any,
        down: Tensor,
        index: Tensor,
        *others: Any,
    ) -> int:
        needs_input, needs_gate_up, needs_down, _ = others[-1]
        products = 1 + 2 * needs_input + 2 * needs_gate_up + needs_down
        return 2 * index.numel() * math.prod(down.shape[1:]) * products
