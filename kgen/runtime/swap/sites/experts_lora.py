"""The site of peft's adapters on stacked experts

peft wraps the experts once for each weight that it adapts. The outermost wrapper's
site does the work of them all. If it steps aside, peft calls the next one in.
"""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.swap.calls import _Swap
from kgen.runtime.swap.layers import (
    _PEFT_LAYERS,
    _is_defined_in,
    _loaded,
    _own_forward,
    _Unfit,
)
from kgen.runtime.swap.sites.experts import _EXPERT_WEIGHTS, _Experts
from kgen.runtime.swap.sites.lora import _adapter_flaw, _adapters, _held, _lora_layers
from kgen.runtime.swap.sites.site import _Site
from kgen.runtime.swap.view import _View


def _is_param_wrapper(module: Any) -> bool:
    return isinstance(module, _loaded(_PEFT_LAYERS, "ParamWrapper") or ())


def _unwrapped(module: Any) -> tuple[list[Any], Any]:
    """The wrappers, from the outside in, and what they wrap."""
    wrappers = []
    while _is_param_wrapper(module):
        wrappers.append(module)
        module = module._modules["base_layer"]
    return wrappers, module


def _is_pefts_wrapper(wrapper: Any) -> bool:
    """Whether no method that its forward goes through is patched."""
    cls, activate = wrapper.__class__, wrapper.__class__._activate_lora
    if _is_defined_in(activate, "contextlib"):
        activate = activate.__wrapped__
    methods = [_own_forward(wrapper), activate, cls.get_delta_weight]
    if hasattr(cls, "get_delta_factors"):  # Older versions lack it.
        methods.append(cls.get_delta_factors)
    return all(_is_defined_in(each, _PEFT_LAYERS) for each in methods)


def _stacked_adapter(
    wrapper: Any, a: Tensor, b: Tensor, groups: int, is_transposed: bool
) -> tuple[Tensor, Tensor]:
    """peft's (G * r, K) and (N, r * G) as views of (G, r, K) and (G, N, r).

    Some versions of peft take a weight's axes the other way round.
    """
    a, b = a.unflatten(0, (groups, -1)), b.unflatten(1, (-1, groups)).permute(2, 0, 1)
    adds_b_at_a = getattr(wrapper, "_did_swap_in_out_features", False)  # As stored.
    return (a, b) if adds_b_at_a != is_transposed else (b.mT, a.mT)


def _adds_its_adapter(wrapper: Any) -> bool:
    """Whether peft's own update of three tiny experts is that of _stacked_adapter."""
    values = torch.arange(30, dtype=torch.float64, device="cpu")
    a, b = values.view(6, 5), values[:24].view(4, 6)
    stand_ins = {
        "num_experts": 3,
        "lora_A": {"probe": SimpleNamespace(weight=a)},
        "lora_B": {"probe": SimpleNamespace(weight=b)},
        "scaling": {"probe": 2.0},
        "get_param": lambda: values,
    }
    found = type(wrapper).get_delta_weight(_View(wrapper, stand_ins), "probe")
    lora_a, lora_b = _stacked_adapter(wrapper, a, b, 3, is_transposed=False)
    return torch.equal(found, 2 * lora_b @ lora_a)


def _wrapper_flaw(wrapper: Any) -> str | None:
    if not _is_pefts_wrapper(wrapper):
        return "peft's forward was replaced"
    if wrapper.parameter_name not in _EXPERT_WEIGHTS:
        return f"its adapter is on {wrapper.parameter_name}"
    if wrapper.num_experts == 1:  # peft takes that for a plain linear layer.
        return "it has only one expert"
    return None


def _adapter_tensors(wrapper: Any) -> tuple[Tensor, Tensor]:
    _, a, b = _lora_layers(wrapper, _adapters(wrapper)[0])
    return _held(a, "weight"), _held(b, "weight")


@dataclass(frozen=True)
class _ExpertsLora(_Site):
    """peft's wrappers round gated experts, with one plain adapter each."""

    experts: _Experts

    arguments = 3

    @classmethod
    def find(cls, module: Any, itemsize: int) -> _Site | None:
        wrappers, base = _unwrapped(module)
        if not wrappers or not (experts := _Experts.find(base, itemsize)):
            return None
        for wrapper in wrappers:
            if reason := _wrapper_flaw(wrapper):
                raise _Unfit(reason)
            if not _adds_its_adapter(wrapper):
                raise _Unfit("this version of peft lays its adapter out in another way")
        return cls(f"{experts.kind}_lora", _own_forward(module), experts)

    def rows_needed(self, module: Any, width: int) -> int:
        return 0  # However few there are, peft rewrites every expert's weight.

    def obstacle(self, swap: _Swap, module: Any, *inputs: Any) -> str | None:
        wrappers, base = _unwrapped(module)
        if _own_forward(base) is not self.experts.forward:
            return "its base layer was replaced"
        if len({wrapper.parameter_name for wrapper in wrappers}) < len(wrappers):
            return "a weight has two adapters"
        adapters: list[Tensor] = []
        for wrapper in wrappers:
            reason = _wrapper_flaw(wrapper)
            if reason := reason or _adapter_flaw(wrapper, _adapters(wrapper)):
                return reason
            adapters += _adapter_tensors(wrapper)
        return self.experts.obstacle(swap, base, *inputs, adapters=adapters)

    def fused(self, swap: _Swap, module: Any, *inputs: Any) -> Tensor:
        wrappers, base = _unwrapped(module)
        keywords: dict[str, Tensor] = {}
        scalings = [1.0, 1.0]
        for wrapper in wrappers:
            layout = wrapper.num_experts, self.experts.form.is_transposed
            a, b = _stacked_adapter(wrapper, *_adapter_tensors(wrapper), *layout)
            name = wrapper.parameter_name.removesuffix("_proj")
            keywords |= {f"{name}_lora_a": a, f"{name}_lora_b": b}
            place = _EXPERT_WEIGHTS.index(wrapper.parameter_name)
            scalings[place] = wrapper.scaling[_adapters(wrapper)[0]]
        kernel = swap.kernels[self.kind]
        return self.experts.run(kernel, base, inputs, **keywords, scaling=scalings)
