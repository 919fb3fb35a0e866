"""A model's sites and their shapes, found by the very code that `swap` will run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.jit import ScriptModule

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
from kgen.runtime.swap.sites.unaligned import _Unaligned
from kgen.runtime.swap.sites.whole_mlp import _WholeMlp
from kgen.runtime.swap.tracing import _Fusion
from kgen.spec.adoption import SITES, for_weights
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

    def include(self, other: "Findings", renamed: Mapping[str, str] | None = None) -> None:
        """Adds those of another model, whose modules may get new names."""
        renamed = renamed or {}
        for own, theirs in (self.sites, other.sites), (self.skipped, other.skipped):
            own |= {renamed.get(name, name): value for name, value in theirs.items()}
        for kind, shapes in other.shapes.items():
            self.add(kind, shapes, other.min_rows[kind])


def find(
    model: Any, dtype: str, weights: Weights | None, lora: bool, stored: Sequence[Weights] = ()
) -> Findings:
    """`swap` will quantise the model to `weights`, or find it `stored` in those formats."""
    findings, width = Findings(), _width(model)
    head = model.get_output_embeddings() if _is_model(model) else None
    in_python = [(name, x) for name, x in model.named_modules() if not isinstance(x, ScriptModule)]
    layers = {name: x for name, x in in_python if _is_linear(x) and x is not head}
    quantised = _note_quantised(findings, model, weights) if weights else {}
    for format in stored:
        quantised |= _note_stored(findings, layers, format)
    formats = [x.name for x in (weights, *stored) if x and quantised]
    if lora and layers:
        shapes = [_shape(x, "NT" if quantised else None) for x in (quantised or layers).values()]
        for kind in [f"lora_{name}" for name in formats] or ["lora"]:
            findings.add(kind, shapes, _Lora.rows_needed(model, width))

    for found in _find(model, 4 if dtype == "fp32" else 2, kernels=SITES):
        holds_quantised = any(f"{name}.".startswith(f"{found.name}.") for name in quantised)
        if holds_quantised and isinstance(found.site, _Mlp | _Unaligned):
            continue  # These read only wide weights.
        if found.site:
            findings.sites[found.name] = found.site.kind
            findings.skipped.pop(found.name, None)
            is_needed = found.name in _outside_blocks(findings.sites)
            if holds_quantised and found.site.kind == "rope" and not is_needed:
                continue  # Its module would be written only for a block that steps aside.
            min_rows = found.site.rows_needed(found.module, width)
            for kind, shape in _shapes(model, found):
                shapes = [shape] if shape and is_needed else []
                for each in _kinds_for(kind, formats if holds_quantised else []):
                    findings.add(each, shapes, min_rows if each == kind else 0)
                    if lora and f"{each}_lora" in SITES:
                        findings.add(f"{each}_lora", shapes, 0)
            if found.is_loss:  # TRL's trainers take log-probabilities from the head.
                kind = "capped_log_probs" if "capped" in found.site.kind else "log_probs"
                findings.add(kind, [_shape(model.get_submodule(found.name))], 0)
        elif found.is_loss:
            findings.skipped[found.name] = f"no fused loss: {found.reason}"
        else:
            findings.skipped[found.name] = str(found.reason)
    return findings


def _kinds_for(kind: str, formats: list[str]) -> list[str]:
    """Those for each format of weights, if the kind has such."""
    kinds = [for_weights(kind, name) for name in formats]
    return [each for each in kinds if each in SITES] or [kind]


def _note_stored(findings: Findings, layers: dict[str, Any], weights: Weights) -> dict[str, Any]:
    """A checkpoint may leave some of them wide, which the same modules serve."""
    kind, multiple = f"stored_{weights.name}", weights.k_multiple
    fitting = {name: x for name, x in layers.items() if _weight(x).shape[1] % multiple == 0}
    for name, layer in fitting.items():
        findings.sites[name] = kind
        findings.add(kind, [_shape(layer, "NT")], min_rows=0)
    return fitting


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


def _experts_shape(module: Any, site: _Experts) -> Case:
    groups, hidden, inner = site.weights(module)[1].shape
    tops = [getattr(module.config, name, None) for name in _TOP_NAMES]
    top = next((x for x in tops if isinstance(x, int)), 1)
    gate, has_bias, is_transposed = site.form
    given = ["gate_up_bias", "down_bias"] if has_bias else []
    if gate.gate_limit or gate.up_limit or gate.alpha != 1 or gate.up_offset:
        given.append("limits")
    if gate.interleaved:
        given.append("interleaved")
    if is_transposed:
        given.append("transposed")
    return Case(1, inner, hidden, groups, "NT", top=top, given=" ".join(given) or None)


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
        yield site.kind, _experts_shape(module, site)
    elif isinstance(site, _Mlp):
        for step in site.in_evaluation.steps:
            if isinstance(step, _Fusion):
                layer = module.get_submodule(step.layers[0])
                yield site.kind, _shape(layer, halved=bool(step.halves))
    else:
        yield site.kind, _shape(model.get_submodule(found.name))
