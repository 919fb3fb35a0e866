"""The site of a layer of experts"""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.swap.calls import _obstacle, _Swap
from kgen.runtime.swap.layers import _own_forward, _Unfit
from kgen.runtime.swap.reads import _change, _probing, _Reads, _Record
from kgen.runtime.swap.sites.site import _rows_at, _Site
from kgen.runtime.swap.tracing import (
    _ACTIVATIONS,
    _OTHER_ACTIVATION,
    _activation,
    _probe_values,
    _Trace,
)

# transformers' own ways to compute experts. Any other was chosen on purpose.
_IMPLEMENTATIONS = None, "auto", "eager", "grouped_mm", "batched_mm"
_EXPERT_LAYOUT = {
    "has_gate": (True, "its experts have no gate"),
    "has_bias": (False, "its experts have a bias"),
    "is_transposed": (False, "its weights are transposed"),
    "is_concatenated": (True, "its weights are interleaved"),
    "has_post_expert_norm": (False, "a norm follows each expert"),
}


def _gate_activation(trace: _Trace) -> str:
    apply_gate = trace.record.read("_apply_gate")
    with trace:
        result = apply_gate(trace.opaque("gate_up", None))
    if not (found := _activation(result, *_probe_values(1).chunk(2, -1))):
        raise _Unfit(_OTHER_ACTIVATION)
    return found


def _matches_experts(record: _Record, activation: str) -> bool:
    """Runs the class's own loop over tiny experts, on small tokens and on huge ones."""
    on_cpu: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
    random = torch.Generator().manual_seed(0)
    draw = functools.partial(torch.randn, generator=random, **on_cpu)
    groups, width = record.target.num_experts, 8
    gate_up, down = draw(groups, 4, width), draw(groups, width, 2)
    record.stand_ins.update(gate_up_proj=gate_up, down_proj=down, hidden_dim=width)
    x = draw(16, width) * torch.logspace(-3, 12, 16, **on_cpu)[:, None]
    weights, index = draw(16, 1), torch.arange(16, device="cpu")[:, None] % groups
    loop = inspect.unwrap(record.method("forward").__func__)  # The eager way.
    result = loop(record.recorder, x, index, weights)

    gate, up = (gate_up[index[:, 0]] @ x[..., None]).chunk(2, 1)
    gated = _ACTIVATIONS[activation](gate) * up
    expected = (down[index[:, 0]] @ gated)[..., 0] * weights
    scale = (gate * up).abs().amax(1)
    return bool(((result - expected).abs() <= 1e-5 * scale).all())


def _probe_experts(module: Any, training: bool) -> tuple[str, _Reads]:
    """Its activation, and what that depends on."""
    trace = _Trace(module, training)
    for name, (wanted, reason) in _EXPERT_LAYOUT.items():
        if getattr(trace.record.recorder, name, wanted) != wanted:
            raise _Unfit(reason)
    names = {name for name, _ in module.named_parameters()}
    if names != {"gate_up_proj", "down_proj"} or not hasattr(module, "_apply_gate"):
        raise _Unfit("its experts go round transformers' interface")
    activation = _gate_activation(trace)
    if not _matches_experts(trace.record, activation):
        raise _Unfit("it computes more than gated experts")
    return activation, trace.record.finished()


@dataclass(frozen=True)
class _Experts(_Site):
    """transformers' gated experts, with their weights stacked."""

    in_evaluation: _Reads
    in_training: _Reads

    arguments = 3

    @classmethod
    def find(cls, module: Any, itemsize: int) -> _Site | None:
        is_named = hasattr(module, "_apply_gate") or "Expert" in type(module).__name__
        if not is_named or next(module.parameters(recurse=False), None) is None:
            return None
        with _probing():
            activation, in_evaluation = _probe_experts(module, training=False)
            other, in_training = _probe_experts(module, training=True)
        if other != activation:
            raise _Unfit("it has several kinds of activation")
        forward = _own_forward(module)
        return cls(f"experts_{activation}", forward, in_evaluation, in_training)

    def rows_needed(self, module: Any, width: int) -> int:
        return _rows_at(width, 2048)

    def obstacle(self, swap: _Swap, module: Any, *inputs: Any) -> str | None:
        x, index, weights = inputs
        if module.config._experts_implementation not in _IMPLEMENTATIONS:
            return f"its config asks for {module.config._experts_implementation}"
        if x.dim() != 2 or index.dim() != 2 or weights.shape != index.shape:
            return "its inputs have other shapes"
        reads = self.in_training if module.training else self.in_evaluation
        if reason := _change(module, reads):
            return reason
        return _obstacle(swap.dtypes, x, module.gate_up_proj, module.down_proj)

    def fused(self, swap: _Swap, module: Any, *inputs: Any) -> Tensor:
        x, index, weights = inputs
        experts = module.gate_up_proj, module.down_proj
        weights = weights if weights.dtype == x.dtype else weights.float()
        return swap.kernels[self.kind](x, *experts, index, weights).to(x.dtype)
