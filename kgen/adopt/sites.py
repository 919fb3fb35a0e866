"""A model's sites and their shapes, found by the very code that `swap` will run."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from kgen.adopt import blocks
from kgen.cases.case import NO_BIAS, Case
from kgen.runtime.swap.api import _find, _Found, _width
from kgen.runtime.swap.blocks.gathering import _gather_mlp
from kgen.runtime.swap.layers import _is_linear, _is_model, _weight
from kgen.runtime.swap.quantising import _find_quantisable, _Quantising
from kgen.runtime.swap.report import _outside_blocks
from kgen.runtime.swap.sites.block import _Block
from kgen.runtime.swap.sites.experts import _Experts
from kgen.runtime.swap.sites.lora import _Lora
from kgen.runtime.swap.sites.mlp import _Mlp
from kgen.runtime.swap.sites.norm import _SpelledOutNorm
from kgen.runtime.swap.sites.rope import _Rope
from kgen.runtime.swap.sites.whole_mlp import _WholeMlp
from kgen.runtime.swap.tracing import _Fusion
from kgen.spec.adoption import SITES
from kgen.spec.weights import Weights

# transformers has no one name for the number of experts that a token chooses.
_TOP_NAMES = "num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts"


@dataclass
class Findings:
    sites: dict[str, str] = field(default_factory=dict)  # A module's name, and its kind.
    skipped: dict[str, str] = field(default_factory=dict)
    shapes: dict[str, list[Case]] = field(default_factory=dict)  # By kind, for one token.
    min_rows: dict[str, int] = field(default_factory=dict)  # By kind: from where `swap` fuses.

    def add(self, kind: str, shapes: list[Case], min_rows: int) -> None:
        self.shapes.setdefault(kind, []).extend(shapes)
        self.min_rows[kind] = min(min_rows, self.min_rows.get(kind, min_rows))

    def include(self, other: "Findings", prefix: str = "") -> None:
        """Adds those of another model, whose names get the prefix."""
        for own, theirs in (self.sites, other.sites), (self.skipped, other.skipped):
            own |= {f"{prefix}.{name}".strip("."): value for name, value in theirs.items()}
        for kind, shapes in other.shapes.items():
            self.add(kind, shapes, other.min_rows[kind])


class _Quantised(torch.nn.Module):
    """All that `_find` needs of a quantised layer: it holds a tensor, and is no linear layer."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("weight", torch.empty(0))


def find(model: Any, dtype: str, weights: Weights | None, lora: bool) -> Findings:
    findings, width = Findings(), _width(model)
    quantised = _note_quantised(findings, model, weights) if weights else {}
    if lora:
        head = model.get_output_embeddings() if _is_model(model) else None
        adaptable = [x for x in model.modules() if _is_linear(x) and x is not head]
        if weights and quantised:
            shapes = [_shape(layer, "NT") for layer in quantised.values()]
            findings.add(f"lora_{weights.name}", shapes, _Lora.rows_needed(model, width))
        elif adaptable:
            findings.add("lora", list(map(_shape, adaptable)), _Lora.rows_needed(model, width))
    for name in quantised:
        model.set_submodule(name, _Quantised())

    for found in _find(model, 4 if dtype == "fp32" else 2, kernels=SITES):
        if found.site:
            findings.sites[found.name] = found.site.kind
            findings.skipped.pop(found.name, None)
            is_needed = found.name in _outside_blocks(findings.sites)
            min_rows = found.site.rows_needed(found.module, width)
            for kind, shape in _shapes(model, found):
                findings.add(kind, [shape] if shape and is_needed else [], min_rows)
                if lora and f"{kind}_lora" in SITES:
                    findings.add(f"{kind}_lora", [shape] if shape and is_needed else [], 0)
            if found.is_loss:  # TRL's trainers take log-probabilities from the head.
                kind = "capped_log_probs" if "capped" in found.site.kind else "log_probs"
                findings.add(kind, [_shape(model.get_submodule(found.name))], 0)
        elif found.is_loss:
            findings.skipped[found.name] = f"no fused loss: {found.reason}"
        else:
            findings.skipped[found.name] = str(found.reason)
    return findings


def _note_quantised(findings: Findings, model: Any, weights: Weights) -> dict[str, Any]:
    """The layers that `swap` will quantise, if the model is loaded in the adopted dtype."""
    layers = {}
    dtypes = tuple({parameter.dtype for parameter in model.parameters()})
    wanted = _Quantising(weights.name, weights.groups)
    for name, layer, reason in _find_quantisable(model, wanted, dtypes):
        if reason:
            findings.skipped[name] = f"not quantised: {reason}"
        else:
            findings.sites[name] = weights.name
            findings.add(weights.name, [_shape(layer, "NT")], min_rows=0)
            layers[name] = layer
    return layers


def _shape(layer: Any, layout: str | None = None, halved: bool = False) -> Case:
    weight = _weight(layer)
    n, k = weight.shape
    layout = layout or ("NT" if weight.is_contiguous() else "NN")
    bias = NO_BIAS if layer.bias is None else "column"
    return Case(1, n // 2 if halved else n, k, layout=layout, bias=bias)


def _shapes(model: Any, found: _Found) -> Iterator[tuple[str, Case | None]]:
    """Each call that the site makes, after the kind of its module."""
    module, site = found.module, found.site
    assert site is not None
    if isinstance(site, _Block):
        yield from blocks.calls_of(module, site)
    elif isinstance(site, _WholeMlp):
        yield site.kind, blocks.mlp_case(_gather_mlp(module, site.layers[module.training]))
    elif isinstance(site, _Rope):
        yield site.kind, blocks.rope_case(module, site)
    elif isinstance(site, _SpelledOutNorm):
        yield site.kind, None
    elif isinstance(site, _Experts):
        groups, hidden, inner = module.down_proj.shape
        tops = [getattr(module.config, name, None) for name in _TOP_NAMES]
        top = next((x for x in tops if isinstance(x, int)), 1)
        yield site.kind, Case(1, inner, hidden, batch=groups, top=top, layout="NT")
    elif isinstance(site, _Mlp):
        for step in site.in_evaluation.steps:
            if isinstance(step, _Fusion):
                layer = module.get_submodule(step.layers[0])
                yield site.kind, _shape(layer, halved=bool(step.halves))
    else:
        yield site.kind, _shape(model.get_submodule(found.name))
