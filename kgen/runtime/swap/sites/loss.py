"""The site of a head and its loss

The model's own forward runs, on a view of the model. There the head gives a real
tensor with no rows, and `loss_function` computes the fused loss from the head's
input. Everything else, such as a router's loss and the output, is the model's own.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.runtime.swap.calls import (
    _FEW_ROWS,
    _LOGITS_WANTED,
    _NO_LABELS,
    _has_few_rows,
    _obstacle,
)
from kgen.runtime.swap.layers import (
    _has_weight,
    _is_defined_in,
    _is_fsdp_unit,
    _is_linear,
    _is_lora,
    _is_model,
    _loaded,
    _own_forward,
    _sizes,
    _Unfit,
    _watcher,
    _weight,
)
from kgen.runtime.swap.logits import (
    _AfterHead,
    _argument_names,
    _expect_stock_forward,
    _Finding,
    _probe_logits,
    _rows_for_a_loss,
)
from kgen.runtime.swap.no_logits import _NO_LOGITS
from kgen.runtime.swap.padding import _WithoutPads
from kgen.runtime.swap.reads import _change
from kgen.runtime.swap.sites.site import _NEW_FORWARD, _Owner, _Site
from kgen.runtime.swap.view import _View, _view

_LOSSES = "transformers.loss.loss_utils"
_SCRATCH_OF_A_FROZEN_HEAD = 2**28  # No gradient is then summed over the chunks.
_LOGITS_OF_ONE_CHUNK = 2**29  # With the default max_scratch.
_SCRATCH_BESIDE_SUMS = 3 * 2**28  # Several chunks add a gradient in float32.


class _Smoothed(NamedTuple):
    """A trainer's wish for the sum of the smoothed losses, in place of the logits."""

    labels: Tensor
    smoothing: float
    ignore_index: int


_SMOOTHED: ContextVar[_Smoothed | None] = ContextVar("smoothed", default=None)


def _head_name(model: Any) -> str | None:
    """The name of the head, in a model that takes labels."""
    if not _is_model(model) or "labels" not in _argument_names(model):
        return None
    head = model.get_output_embeddings()
    return next((name for name, x in model.named_modules() if x is head), None)


def _descendant(module: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        module = getattr(module, name)
    return module


def _active_copy(head: Any) -> Any:
    """The layer itself, or the one that peft's wrapper for modules_to_save calls."""
    if not isinstance(head, _loaded("peft.utils.other", "ModulesToSaveWrapper") or ()):
        return head
    names = [] if head.disable_adapters else head.active_adapters
    if names and all(name in head.modules_to_save for name in names):
        return head.modules_to_save[names[0]]
    return head.original_module


def _head_flaw(model: Any, path: tuple[str, ...]) -> str | None:
    """Why the head, or a module that holds it, must really be called."""
    module = model
    for name in path[:-1]:
        module = getattr(module, name)
        if reason := _watcher(module):
            return f"its {name} {reason}"
    head = getattr(module, path[-1])
    layer = _active_copy(head)
    if _is_lora(layer):
        return "its head has an adapter"
    if not (_is_linear(layer) and _has_weight(layer)):
        return "its head is no plain linear layer"
    if _is_fsdp_unit(layer):
        if layer._get_fsdp_state()._mp_policy.output_dtype not in (None, torch.float32):
            return "FSDP would round the loss"
        reason = _watcher(layer, allowed_hooks=2)  # FSDP's own.
    else:
        reason = _watcher(layer)
    if head is not layer:
        reason = reason or _watcher(head)
    return f"its head {reason}" if reason else None


def _loss_flaw(model: Any) -> str | None:
    """Why the model's loss may not be the cross entropy that the kernel computes."""
    function = model.loss_function
    causal = _loaded(_LOSSES, "ForCausalLMLoss")
    if function is not causal and function is not _loaded(_LOSSES, "ForMaskedLMLoss"):
        return "the model has a loss_function of its own"
    for each in function, _loaded(_LOSSES, "fixed_cross_entropy"):
        if not _is_defined_in(each, _LOSSES):
            return "transformers' loss was replaced"
    if not _is_defined_in(F.cross_entropy, F.__name__):
        return "F.cross_entropy was replaced"
    return None


@dataclass(frozen=True)
class _Loss(_Site):
    """A model whose head's logits go to transformers' loss, and to nothing else."""

    head: tuple[str, ...]  # Its path.
    argument_names: tuple[str, ...]  # Its forward's.
    findings: tuple[_Finding, ...]  # For training and for evaluation.
    when: bool | str = True  # `swap`'s argument `loss`.
    # A model's settings change, as when its vocabulary grows. It is then probed again.
    later: list[_Finding] = field(default_factory=list, compare=False)

    @classmethod
    def find(cls, module: Any, itemsize: int) -> _Site | None:
        if not (name := _head_name(module)):
            return None
        head = tuple(name.split("."))
        _expect_stock_forward(module)
        if reason := _head_flaw(module, head) or _loss_flaw(module):
            raise _Unfit(reason)
        findings = _examine(module, head, True), _examine(module, head, False)
        if (ending := findings[0].ending) is None:
            raise _Unfit(findings[0].reason)
        names = _argument_names(module)
        return cls(ending.kind, _own_forward(module), head, names, findings)

    def rows_needed(self, module: Any, width: int) -> int:
        vocabulary, _ = _sizes(_active_copy(_descendant(module, self.head)))
        return _rows_for_a_loss(vocabulary, width)

    def finding(self, model: Any) -> _Finding:
        """What a probe finds in the model as it is now."""
        changes = []
        for finding in *self.findings, *self.later:
            changes.append(_change(model, finding.reads))
            if changes[-1] is None:
                return finding
        if torch.compiler.is_compiling():
            reason = f"{changes[0]}: swap it again"
            return _Finding(None, reason, self.findings[0].reads)
        finding = _examine(model, self.head, model.training)
        # A new probe does not mend everything, such as a hook on the logits' way.
        if change := _change(model, finding.reads):
            return _Finding(None, change, finding.reads)
        self.later[:] = finding, *self.later[:3]
        return finding

    def reason_to_keep_logits(self, model: Any, given: dict, skips: Any) -> str | None:
        if skips is None:
            is_training = model.training and torch.is_grad_enabled()
            skips = self.when == "always" or (self.when and is_training)
        if given.get("labels") is None:
            return _NO_LABELS
        if not skips:
            return _LOGITS_WANTED
        # The probe had only the usual labels. Others may bring a loss of their own.
        for name, value in given.items():
            if value is None or not name.endswith("labels"):
                continue
            if name not in ("labels", "shift_labels"):
                return f"it was also given {name}"
            if type(value) is not Tensor or value.dtype != torch.int64:
                return f"its {name} are no plain tensor of int64"
        return _head_flaw(model, self.head) or _loss_flaw(model)

    def call(
        self, owner: _Owner, module: Any, forward: Callable, args: tuple, kwargs: dict
    ) -> Any:
        ending = None
        given = dict(zip(self.argument_names, args, strict=False)) | kwargs
        smoothed = _smoothing_for(module, given)
        if smoothed:
            given["labels"] = smoothed.labels
        reason: str | None
        if _own_forward(module) is not self.forward:  # It may take skip_logits itself.
            reason = _NEW_FORWARD
        else:
            skips = kwargs.pop("skip_logits", None)
            reason = self.reason_to_keep_logits(module, given, skips)
        if reason is None:
            ending, reason, _ = self.finding(module)
        if ending is not None and ending.kind not in owner.swap.kernels:
            reason = f"swap.py has no module for {ending.kind}"
        if reason := owner.decide(module, reason):
            owner.count(reason)
            return forward(module, *args, **kwargs)

        # A checkpoint's second run is fused even where the checks above ended early.
        ending = ending or self.finding(module).ending
        call = _LossCall(owner, module, self.head, ending)
        replaced = {"loss_function": call.loss} | call.backbone(given)
        output = forward(
            _view(module, self.head, call.head, **replaced), *args, **kwargs
        )
        owner.count(call.reason)
        if smoothed:
            if call.reason is None:
                output["logits"] = call.smoothed_sum(smoothed)
            return output
        if call.reason and not call.live:  # Or the logits of the pads are wrong.
            return output
        return _without_logits(output, call.logits)


def _is_causal(model: Any) -> bool:
    return model.loss_function is _loaded(_LOSSES, "ForCausalLMLoss")


def _shifted(labels: Tensor, ignore_index: int) -> Tensor:
    return F.pad(labels[..., 1:], (0, 1), value=ignore_index)


def _smoothing_for(model: Any, given: dict) -> _Smoothed | None:
    if given.get("labels") is not None or torch.compiler.is_dynamo_compiling():
        return None
    smoothed, is_a_dict = _SMOOTHED.get(), given.get("return_dict") is not False
    if smoothed is None or "shift_labels" in given or not _is_causal(model):
        return None
    return smoothed if is_a_dict and model.config.return_dict else None


def _examine(model: Any, head: tuple[str, ...], training: bool) -> _Finding:
    vocabulary, _ = _sizes(_active_copy(_descendant(model, head)))
    return _probe_logits(model, head, vocabulary, training)


class _LossCall:
    """The head and the loss_function of one call's view."""

    def __init__(self, owner: _Owner, model: Any, head: tuple, ending: Any) -> None:
        self.owner, self.model = owner, model
        self.ending: _AfterHead = ending
        self.real_head = _descendant(model, head)
        self.layer = _active_copy(self.real_head)
        self.vocabulary = _sizes(self.layer)[0]
        self.hidden: Any = None
        self.logits: Any = None  # What the head gave.
        self.without_pads: _WithoutPads | None = None
        self.reason: str | None = "its head was not called"

    @property
    def live(self) -> Any:
        return self.without_pads and self.without_pads.live

    def backbone(self, given: dict) -> dict[str, Any]:
        """What stands for the backbone, by its name, if that can leave out the pads."""
        if given.get("attention_mask") is None or torch.compiler.is_dynamo_compiling():
            return {}
        name, labels = self.model.base_model_prefix, given.get("labels")
        backbone = self.model._modules.get(name)
        if backbone is None or not _is_causal(self.model) or labels is None:
            return {}
        if labels.numel() < self.owner.site.min_rows:  # The caller gets the logits.
            return {}
        ignore_index = given.get("ignore_index", -100)
        target = given.get("shift_labels")
        target = _shifted(labels, ignore_index) if target is None else target
        self.without_pads = _WithoutPads(
            self.owner.swap, backbone, target != ignore_index
        )
        return {name: _View(backbone, {}, self.without_pads)}

    def head(self, hidden: Tensor) -> Tensor:
        reason: str | None
        if _has_few_rows(hidden, self.owner.site.min_rows):
            reason = _FEW_ROWS
        elif _is_fsdp_unit(self.layer):  # Its weight is not gathered yet.
            reason = _obstacle(self.owner.swap.dtypes, hidden)
        else:
            weights = self.layer.weight, self.layer.bias
            reason = _obstacle(self.owner.swap.dtypes, hidden, *weights)
        self.reason = self.owner.decide(self.model, reason)
        if self.reason:
            self.logits = self.real_head(hidden)
        else:
            self.hidden = hidden
            self.logits = hidden.new_empty((*hidden.shape[:-2], 0, self.vocabulary))
        return self.logits

    def loss(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.reason:
            return self.model.loss_function(*args, **kwargs)
        return self.fused_loss(*args, **kwargs)

    def fused_loss(
        self, logits: Tensor, labels: Tensor, vocab_size: int,
        num_items_in_batch: Any = None, ignore_index: int = -100,
        shift_labels: Tensor | None = None, **others: Any,
    ) -> Tensor:  # fmt: skip
        """Takes the arguments of transformers' ForCausalLMLoss and ForMaskedLMLoss."""
        if self.model.loss_function is _loaded(_LOSSES, "ForMaskedLMLoss"):
            target = labels
        elif shift_labels is None:
            target = _shifted(labels, ignore_index)
        else:
            target = shift_labels
        reduction = "mean" if num_items_in_batch is None else "sum"
        loss = self.loss_at(target, ignore_index=ignore_index, reduction=reduction)
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch

    def smoothed_sum(self, smoothed: _Smoothed) -> Tensor:
        labels, smoothing, ignore_index = smoothed
        options = {"ignore_index": ignore_index, "label_smoothing": smoothing}
        return self.loss_at(_shifted(labels, ignore_index), reduction="sum", **options)

    def loss_at(self, target: Tensor, **options: Any) -> Tensor:
        hidden, target = self.hidden, target.reshape(-1).to(self.hidden.device)
        if self.live and hidden.shape[:-1] == self.live.shape:
            (hidden,), target = self.live.packed(hidden), target[self.live.places[0]]

        def run(hidden: Tensor) -> Tensor:
            return self.cross_entropy(hidden.flatten(0, -2), target, options)

        if _is_fsdp_unit(self.layer):
            return _in_place_of_forward(self.layer, run, hidden)
        return run(hidden)

    def cross_entropy(self, hidden: Tensor, target: Tensor, options: dict) -> Tensor:
        weight, ending = _weight(self.layer), self.ending
        options |= ending.inputs
        if not weight.requires_grad:
            options["max_scratch"] = _SCRATCH_OF_A_FROZEN_HEAD
        elif not _has_few_rows(hidden, _LOGITS_OF_ONE_CHUNK // len(weight) + 1):
            options["max_scratch"] = _SCRATCH_BESIDE_SUMS
        kernel = self.owner.swap.kernels[ending.kind]
        return kernel(hidden, weight, target, linear_bias=self.layer.bias, **options)


def _in_place_of_forward(layer: Any, function: Callable, x: Tensor) -> Tensor:
    """FSDP2 gathers a layer's weight only while that layer is being called."""
    earlier = layer.__dict__.get("forward")
    layer.forward = function
    try:
        return layer(x)
    finally:
        del layer.forward
        if earlier is not None:
            layer.forward = earlier


def _without_logits(output: Any, logits: Tensor) -> Any:
    """The model may have scaled them, so they go by their shape."""

    def is_logits(x: Any) -> bool:
        return isinstance(x, Tensor) and x.shape == logits.shape

    if isinstance(output, tuple):
        return tuple(_NO_LOGITS if is_logits(x) else x for x in output)
    for name in list(output.keys()):
        if is_logits(output[name]):
            output[name] = _NO_LOGITS
    return output
