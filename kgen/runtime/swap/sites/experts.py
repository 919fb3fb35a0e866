"""The site of a layer of experts"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.runtime.swap.calls import _obstacle, _Swap
from kgen.runtime.swap.expert_gates import _ExpertGate, _gate_of_experts, _GateTrace
from kgen.runtime.swap.layers import _own_forward, _Unfit
from kgen.runtime.swap.reads import _change, _probing, _Reads, _Record
from kgen.runtime.swap.sites.site import _rows_at, _Site

# transformers' own ways to compute experts. Any other was chosen on purpose.
_IMPLEMENTATIONS = None, "auto", "eager", "grouped_mm", "batched_mm"
_EXPERT_LAYOUT = {
    "has_gate": (True, "its experts have no gate"),
    "has_post_expert_norm": (False, "a norm follows each expert"),
}
_EXPERT_WEIGHTS = "gate_up_proj", "down_proj"
_EXPERT_BIASES = "gate_up_proj_bias", "down_proj_bias"


class _ExpertsForm(NamedTuple):
    gate: _ExpertGate
    has_bias: bool
    is_transposed: bool  # Whether it stores its weights as (G, K, N).


def _matches_experts(record: _Record, form: _ExpertsForm) -> bool:
    """Runs the class's own loop over tiny experts, on small tokens and on huge ones."""
    on_cpu: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
    random = torch.Generator().manual_seed(0)
    draw = functools.partial(torch.randn, generator=random, **on_cpu)
    groups, width = record.target.num_experts, 8
    weights = draw(groups, 4, width), draw(groups, width, 2)
    biases = [draw(x.shape[:2]) * form.has_bias for x in weights]
    stored = [x.mT if form.is_transposed else x for x in weights]
    record.stand_ins.update(zip(_EXPERT_WEIGHTS, stored, strict=True), hidden_dim=width)
    if form.has_bias:
        record.stand_ins.update(zip(_EXPERT_BIASES, biases, strict=True))
    x = draw(16, width) * torch.logspace(-3, 12, 16, **on_cpu)[:, None]
    routing, index = draw(16, 1), torch.arange(16, device="cpu") % groups
    loop = inspect.unwrap(record.method("forward").__func__)  # The eager way.
    result = loop(record.recorder, x, index[:, None], routing)

    def project(which: int, rows: Tensor) -> Tensor:
        return (weights[which][index] @ rows[..., None])[..., 0] + biases[which][index]

    gated, sizes = form.gate.of(project(0, x))
    scale = sizes.amax(1, keepdim=True) + form.has_bias
    return bool(((result - project(1, gated) * routing).abs() <= 1e-5 * scale).all())


def _probe_experts(module: Any, training: bool) -> tuple[_ExpertsForm, _Reads]:
    """What it computes, and what that depends on."""
    trace = _GateTrace(module, training)
    said = functools.partial(getattr, trace.record.recorder)
    for name, (wanted, reason) in _EXPERT_LAYOUT.items():
        if said(name, wanted) != wanted:
            raise _Unfit(reason)
    has_bias = bool(said("has_bias", False))
    names = {*_EXPERT_WEIGHTS, *(_EXPERT_BIASES if has_bias else ())}
    has_others = {name for name, _ in module.named_parameters()} != names
    if has_others or not (hasattr(module, "_apply_gate") and hasattr(module, "config")):
        raise _Unfit("its experts go round transformers' interface")
    gate = _gate_of_experts(trace)
    form = _ExpertsForm(gate, has_bias, bool(said("is_transposed", False)))
    if form.is_transposed and not gate.interleaved:  # Kernels load those one by one.
        raise _Unfit("its weights are transposed and not interleaved, which is slow")
    if not _matches_experts(trace.record, form):
        raise _Unfit("it computes more than gated experts")
    return form, trace.record.finished()


@dataclass(frozen=True)
class _Experts(_Site):
    """transformers' gated experts, with their weights stacked."""

    form: _ExpertsForm
    in_evaluation: _Reads
    in_training: _Reads

    arguments = 3

    @classmethod
    def find(cls, module: Any, itemsize: int) -> "_Experts | None":
        is_named = hasattr(module, "_apply_gate") or "Expert" in type(module).__name__
        if not is_named or next(module.parameters(recurse=False), None) is None:
            return None
        with _probing():
            form, in_evaluation = _probe_experts(module, training=False)
            other, in_training = _probe_experts(module, training=True)
        if other != form:
            raise _Unfit("it has another gate in training")
        kind, forward = f"experts_{form.gate.activation}", _own_forward(module)
        return cls(kind, forward, form, in_evaluation, in_training)

    def rows_needed(self, module: Any, width: int) -> int:
        return _rows_at(width, 2048)

    def weights(self, module: Any) -> list[Tensor]:
        """Both, as (G, N, K)."""
        stored = module.gate_up_proj, module.down_proj
        return [x.mT if self.form.is_transposed else x for x in stored]

    def keywords(self, module: Any) -> dict[str, Any]:
        gate = self.form.gate
        found = dict(zip(gate._fields[1:], gate[1:], strict=True))
        if self.form.has_bias:
            found["gate_up_bias"] = module.gate_up_proj_bias
            found["down_bias"] = module.down_proj_bias
        return found

    def obstacle(
        self, swap: _Swap, module: Any, *inputs: Any, adapters: Sequence[Tensor] = ()
    ) -> str | None:
        x, index, weights = inputs
        if module.config._experts_implementation not in _IMPLEMENTATIONS:
            return f"its config asks for {module.config._experts_implementation}"
        if x.dim() != 2 or index.dim() != 2 or weights.shape != index.shape:
            return "its inputs have other shapes"
        reads = self.in_training if module.training else self.in_evaluation
        if reason := _change(module, reads):
            return reason
        names = _EXPERT_WEIGHTS + (_EXPERT_BIASES if self.form.has_bias else ())
        held = [getattr(module, name) for name in names]
        return _obstacle(swap.dtypes, x, *held, adapters=adapters)

    def fused(self, swap: _Swap, module: Any, *inputs: Any) -> Tensor:
        return self.run(swap.kernels[self.kind], module, inputs)

    def run(self, kernel: Callable, module: Any, inputs: tuple, **more: Any) -> Tensor:
        x, index, weights = inputs
        weights = weights if weights.dtype == x.dtype else weights.float()
        tensors = x, *self.weights(module), index, weights
        return kernel(*tensors, **self.keywords(module), **more).to(x.dtype)
