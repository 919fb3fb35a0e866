"""Finding the sites of a model, and swapping them"""

import contextlib
import functools
import re
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from kgen.runtime.swap.calls import _Swap
from kgen.runtime.swap.compressed import _hold_back_widening, _why_all_are_widened
from kgen.runtime.swap.eight_bit import _arithmetic_of, _EightBits
from kgen.runtime.swap.install import _install, _installed, _owner_of
from kgen.runtime.swap.layers import (
    _fake_quantises,
    _is_model,
    _outside_adapters,
    _Unfit,
)
from kgen.runtime.swap.quantising import (
    _accept_quantised_state,
    _find_quantisable,
    _quantise,
    _Quantising,
)
from kgen.runtime.swap.report import _Report
from kgen.runtime.swap.saving import _save_as_compressed
from kgen.runtime.swap.sites.block import _Block
from kgen.runtime.swap.sites.experts import _Experts
from kgen.runtime.swap.sites.experts_lora import _ExpertsLora
from kgen.runtime.swap.sites.lora import _Lora
from kgen.runtime.swap.sites.loss import _head_name, _Loss
from kgen.runtime.swap.sites.mlp import _Mlp
from kgen.runtime.swap.sites.norm import _SpelledOutNorm
from kgen.runtime.swap.sites.quantised import _Quantised
from kgen.runtime.swap.sites.rope import _Rope
from kgen.runtime.swap.sites.site import _Owner, _Site
from kgen.runtime.swap.sites.stored import _Stored, _stored_site
from kgen.runtime.swap.sites.unaligned import _Unaligned
from kgen.runtime.swap.sites.whole_mlp import _WholeMlp
from kgen.runtime.swap.trainers import _fuse_label_smoothing, _is_trainer, _models_of
from kgen.runtime.swap.trl_head import _TrlHead, _trls_forward

# These come first, since the others' sites may hold theirs.
_KINDS_OF_LAYER = _Quantised, _Stored
# The first of these that knows a module has it.
_KINDS_OF_SITE = (
    _Block, _ExpertsLora, _Lora, _Unaligned, _Experts, _WholeMlp, _Mlp, _Rope,
    _SpelledOutNorm, _Loss,
)  # fmt: skip
_ACTIVATIONS_STAY_WIDE = (
    "Activations stay wide, though the checkpoint would round them."
)
_SERVED_METHODS = "bitsandbytes", "compressed-tensors", "fp8"


class _Found(NamedTuple):
    name: str  # A loss goes by its head's name, though its module is the model.
    module: Any
    site: _Site | None
    reason: str | None  # Why there is no site.
    is_loss: bool


def _site_of(module: Any, kind: type[_Site], itemsize: int) -> _Site | None:
    try:
        site = kind.find(module, itemsize)
    except _Unfit:
        raise
    except Exception as error:  # What runs without swap must run with it.
        problem = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise _Unfit(f"it could not be examined ({problem})") from error
    has_own_forward = "forward" in vars(module) and not _trls_forward(module)[0]
    if kind is _Stored and _fake_quantises(module):
        has_own_forward = False
    if site and has_own_forward and not _installed(module):
        raise _Unfit("it has a forward of its own")
    if site and "parametrizations" in module._modules:
        raise _Unfit("it has a parametrization")
    return site


def _find(
    model: nn.Module, itemsize: int, kernels: Collection[str],
    among: Sequence[type[_Site]] = _KINDS_OF_SITE,
) -> list[_Found]:  # fmt: skip
    """Each module that may be a site, with the losses last. Changes nothing."""
    kinds = [kind for kind in among if kind.is_served(kernels)]
    found = []
    for name, module in _outside_adapters(model):
        if among is _KINDS_OF_SITE and _stored_site(module):
            continue
        for kind in kinds:
            try:
                site, reason = _site_of(module, kind, itemsize), None
            except _Unfit as error:
                site, reason = None, str(error)
            if site or reason:
                found.append(_Found(name, module, site, reason, kind is _Loss))
                break
    layers = [each for each in found if not each.is_loss]
    taken = {each.name for each in layers if each.site}
    return layers + [_named_by_head(each, taken) for each in found if each.is_loss]


def _named_by_head(loss: _Found, taken: set[str]) -> _Found:
    """But not a loss that is skipped, if its head is swapped as a layer."""
    with contextlib.suppress(Exception):  # The loss's reason says what went wrong.
        head = f"{loss.name}.{_head_name(loss.module)}".lstrip(".")
        if loss.site or head not in taken:
            return loss._replace(name=head)
    return loss


def _width(model: nn.Module) -> int:
    """The input of most of its linear layers. Conv1D calls that nx."""
    modules = [vars(module) for _, module in _outside_adapters(model)]
    found = [each.get("in_features", each.get("nx")) for each in modules]
    widths = [x for x in found if isinstance(x, int) and x]
    return statistics.median_low(widths or [2048])


class _Settings(NamedTuple):
    min_rows: int | None
    loss: bool | str
    width: int

    def applied(self, site: _Site, module: Any, earlier: _Site | None) -> _Site:
        """A setting that is left at its default keeps what an earlier swap chose."""
        if self.min_rows is not None:
            site = replace(site, min_rows=self.min_rows)
        elif earlier:
            site = replace(site, min_rows=earlier.min_rows)
        else:
            site = replace(site, min_rows=site.rows_needed(module, self.width))
        if not isinstance(site, _Loss):
            return site
        if self.loss is True and isinstance(earlier, _Loss) and earlier.when:
            return replace(site, when=earlier.when)
        return replace(site, when=self.loss)


def _skip(report: _Report, name: str, reason: str) -> None:
    """A head may be two sites, and has one entry."""
    if name not in report.swapped:
        other = report.skipped.get(name)
        report.skipped[name] = f"{other}; {reason}" if other else reason


def _take(report: _Report, found: _Found, settings: _Settings) -> None:
    """Installs a site, or notes why not."""
    swap, site, reason = report._swap, found.site, found.reason
    if site and site.kind not in swap.kernels:
        reason = f"swap.py has no module for {site.kind}"
        site = None
    if found.is_loss and not settings.loss:
        reason = "loss=False"

    if earlier := _owner_of(found.module):
        # One that cannot fuse at present takes the new settings too, for when it can.
        site = settings.applied(site or earlier.site, found.module, earlier.site)
        keeps_arithmetic = _arithmetic_of(swap) == _arithmetic_of(earlier.swap)
        has_changed = site != earlier.site or not keeps_arithmetic
        if has_changed and site.kind in swap.kernels:
            _install(found.module, _Owner(site, (*earlier.swaps, swap)))
        elif not reason:
            _skip(report, found.name, "an earlier swap has it, and counts its calls")
            return
    elif site and not reason:
        site = settings.applied(site, found.module, None)
        _install(found.module, _Owner(site, (swap,)))

    if site is None or reason:
        prefix = "no fused loss: " if found.is_loss else ""
        _skip(report, found.name, f"{prefix}{reason}")
    else:
        report.swapped[found.name] = site.kind
        report._limits[site.kind] = site.min_rows
        report.skipped.pop(found.name, None)


def _take_trl_head(report: _Report, name: str, model: Any) -> None:
    """TRL does not call the model's loss, so this takes its line in the report."""
    try:
        head = _TrlHead(model)
        if head.kind not in report._swap.kernels:
            raise _Unfit(f"swap.py has no module for {head.kind}")
    except _Unfit as error:
        report.swapped.pop(name, None)
        report.skipped[name] = f"no fused head for TRL: {error}"
        return
    head.install(model, report._swap)
    report.swapped[name] = head.kind
    report.skipped.pop(name, None)


def _check_arguments(model: Any, where: Any, min_rows: Any, loss: Any) -> None:
    if not isinstance(model, nn.Module):
        wanted = "model must be an nn.Module or a Trainer"
        raise TypeError(f"swap: {wanted}, got {type(model).__name__}")
    if not (where is None or callable(where)):
        raise TypeError(f"swap: where must be a function, got {where!r}")
    if not (min_rows is None or (type(min_rows) is int and min_rows >= 0)):
        raise ValueError(f"swap: min_rows must be an int from 0 up, got {min_rows!r}")
    if loss not in (True, False, "always"):
        raise ValueError(f'swap: loss must be True, False or "always", got {loss!r}')


def _quantise_model(
    report: _Report, model: nn.Module, wanted: _Quantising, is_picked: Callable
) -> None:
    sizes = (None, "row", *wanted.groups)
    if wanted.group_size not in sizes:
        got = wanted.group_size
        raise ValueError(f"swap: group_size must be one of {sizes}, got {got!r}")
    layers = []
    for name, layer, reason in _find_quantisable(model, wanted, report._swap.dtypes):
        if not is_picked(name):
            continue
        if reason:
            _skip(report, name, f"not quantised: {reason}")
        else:
            layers.append(layer)
    generated = report._swap.kernels[wanted.kind]
    _quantise(layers, wanted, generated)
    _accept_quantised_state(model, wanted.kind, generated)
    _save_as_compressed(model)


def _take_layers(
    report: _Report, model: nn.Module, layers: list[_Found], settings: _Settings
) -> None:
    """Those that are quantised."""
    kernels = report._swap.kernels
    served = {x.name for x in layers if x.site and x.site.kind in kernels}
    widening = _why_all_are_widened(model, served)
    for found in layers:
        site = found.site
        if isinstance(site, _Stored) and site.kind in kernels:
            if widening and site.format.is_compressed(found.module):
                found = found._replace(site=None, reason=widening)
            elif site.quantises_activations and not report._swap.math:
                report._swap.notes.add(_ACTIVATIONS_STAY_WIDE)
        _take(report, found, settings)
    if not widening:
        _hold_back_widening(model)
    for module in filter(_is_model, model.modules()):
        method = getattr(module, "quantization_method", None)
        if (method := getattr(method, "value", method)) not in (None, *_SERVED_METHODS):
            report._swap.notes.add(
                f"Layers that {method} has quantised are not served."
            )


def _with_wide_kinds(kernels: dict[str, Any]) -> dict[str, Any]:
    """A block's ops for quantised weights take wide ones too."""
    of_blocks = [x for x in kernels if re.match("block|packed|projection|mlp_", x)]
    wide = {re.sub("_(fp8|int8|int4|nf4)", "", kind): kind for kind in of_blocks}
    missing = {kind: kernels[by] for kind, by in wide.items() if kind not in kernels}
    return kernels | missing if missing else kernels


def _turn_on(
    report: _Report, model: nn.Module, math: _EightBits, min_rows: int | None
) -> None:
    """Without `min_rows`, it keeps the limit that an earlier swap chose."""
    if min_rows is None:
        owners = filter(None, map(_owner_of, model.modules()))
        earlier = (owner.swap.math for owner in owners if owner.swap.math)
        min_rows = next(earlier, math).min_rows
    math = _EightBits(math.name, _with_wide_kinds(math.kernels), min_rows)
    report._swap.math, report._limits[math.kind] = math, math.min_rows
    report._swap.notes.add(math.note)


def _swap_model(
    model: Any, kernels: dict[str, Any], dtypes: Sequence[torch.dtype],
    where: Callable | None, min_rows: int | None, loss: bool | str,
    quantising: _Quantising | None = None, math: _EightBits | None = None,
) -> _Report:  # fmt: skip
    """All that can fail comes before the first change to the model."""
    trainer = model if _is_trainer(model) else None
    model = _models_of(trainer) if trainer else model
    _check_arguments(model, where, min_rows, loss)
    kernels = _with_wide_kinds(kernels)
    report = _Report(_Swap(kernels, dtypes), _has_where=where is not None)
    if math:
        _turn_on(report, model, math, min_rows)
    settings = _Settings(min_rows, loss, _width(model))
    itemsize = min(dtype.itemsize for dtype in dtypes)

    @functools.cache
    def is_picked(name: str) -> bool:
        return where is None or where(name, model.get_submodule(name))

    def picked(kinds: Sequence[type[_Site]]) -> list[_Found]:
        sites = _find(model, itemsize, kernels, kinds)
        return [found for found in sites if is_picked(found.name)]

    sites = picked(_KINDS_OF_SITE)  # So that an error in `where` changes nothing.
    layers = picked(_KINDS_OF_LAYER)
    if quantising:
        _quantise_model(report, model, quantising, is_picked)
        layers = picked(_KINDS_OF_LAYER)
    _take_layers(report, model, layers, settings)
    if layers:
        sites = picked(_KINDS_OF_SITE)
    for found in sites:
        _take(report, found, settings)
    for found in sites:
        if loss and found.is_loss and _trls_forward(found.module)[0]:
            _take_trl_head(report, found.name, found.module)
    if loss and trainer:
        _fuse_label_smoothing(trainer, report._swap)
    return report
