"""A model's sites and their shapes, found by the very code that `swap` will run."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
from typing import Any

import torch

from kgen.cases.case import NO_BIAS, Case
from kgen.codegen.render import render_swap_engine

# transformers has no one name for the number of experts that a token chooses.
_TOP_NAMES = "num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts"


@dataclass
class Findings:
    sites: dict[str, str] = field(default_factory=dict)  # A module's name, and its kind.
    skipped: dict[str, str] = field(default_factory=dict)
    shapes: dict[str, list[Case]] = field(default_factory=dict)  # By kind, for one token.

    def add(self, kind: str, shapes: list[Case]) -> None:
        self.shapes.setdefault(kind, []).extend(shapes)


class _Quantised(torch.nn.Module):
    """All that `find` sees of a narrow layer: it holds a tensor, and is no linear layer."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("weight", torch.empty(0))


@cache
def engine() -> Any:
    module = sys.modules[f"{__name__}._kgen_swap"] = ModuleType(f"{__name__}._kgen_swap")
    exec(render_swap_engine(), vars(module))
    return module


def find(model: torch.nn.Module, dtype: str, weights: str | None, lora: bool) -> Findings:
    findings, narrow = Findings(), []
    for name, layer, reason in engine().find_narrow(model, weights) if weights else ():
        if reason:
            findings.skipped[name] = reason
        elif weights:
            findings.sites[name] = weights
            findings.add(weights, [_shape(layer, layout="NT")])
            narrow.append(name)
    adaptable = [x for name, x in model.named_modules() if _is_adaptable(model, x)]
    if lora and (narrow or adaptable):
        layers = [model.get_submodule(name) for name in narrow] or adaptable
        layout = "NT" if narrow else None
        findings.add(f"lora_{weights}" if narrow else "lora", [_shape(x, layout) for x in layers])
    for name in narrow:
        model.set_submodule(name, _Quantised())
    for name, module, site in engine().find(model, 4 if dtype == "fp32" else 2):
        if not isinstance(site, str):
            findings.sites[name] = site.kind
            findings.add(site.kind, list(_shapes(model, name, module, site)))
            findings.skipped.pop(name, None)
        else:
            is_loss = engine()._is_model(module)
            findings.skipped[name] = f"no fused loss: {site}" if is_loss else site
    return findings


def _is_adaptable(model: Any, layer: torch.nn.Module) -> bool:
    return engine()._is_linear(layer) and layer is not model.get_output_embeddings()


def _shape(layer: Any, layout: str | None = None, halved: bool = False) -> Case:
    weight = engine()._weight(layer)
    n, k = weight.shape
    layout = layout or ("NT" if weight.is_contiguous() else "NN")
    bias = NO_BIAS if layer.bias is None else "column"
    return Case(1, n // 2 if halved else n, k, layout=layout, bias=bias)


def _shapes(model: Any, name: str, module: Any, site: Any) -> Iterator[Case]:
    if site.kind.startswith("experts"):
        groups, hidden, inner = module.down_proj.shape
        tops = [getattr(module.config, name, None) for name in _TOP_NAMES]
        top = next((x for x in tops if isinstance(x, int)), 1)
        yield Case(1, inner, hidden, batch=groups, top=top, layout="NT")
    elif site.kind.startswith(("gated", "linear")):
        for step in site.chains[0]:
            if isinstance(step, engine()._Fusion):
                yield _shape(module.get_submodule(step.layers[0]), halved=bool(step.halves))
    else:
        yield _shape(model.get_submodule(name))
