"""What swap does with a trainer of transformers or TRL"""

from typing import Any

from torch import Tensor, nn

from kgen.runtime.swap.calls import _Swap
from kgen.runtime.swap.layers import _is_defined_in, _loaded
from kgen.runtime.swap.sites.loss import _SMOOTHED, _Smoothed

_KNOWN_TRAINERS = "transformers.trainer", "trl.trainer.sft_trainer"
_FAMILIES = (
    "transformers.models.auto.modeling_auto",
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
)


def _is_trainer(thing: Any) -> bool:
    return isinstance(thing, _loaded("transformers.trainer", "Trainer") or ())


def _models_of(trainer: Any) -> nn.Module:
    """As children with the names of the trainer's attributes, such as ref_model."""
    models = nn.Module()
    for name, value in {"model": trainer.model, **vars(trainer)}.items():
        for i, each in enumerate(value if isinstance(value, list) else [value]):
            if isinstance(each, nn.Module) and name != "model_wrapped":
                models.add_module(f"{name}_{i}" if each is not value else name, each)
    return models


class _Smoother:
    """Stands for a label smoother. In place of logits, it may get their loss."""

    def __init__(self, real: Any) -> None:
        vars(self)["real"] = real

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("real"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.real, name, value)

    def __call__(
        self, output: Any, labels: Tensor, shift_labels: bool = False, **options: Any
    ) -> Tensor:
        summed = output["logits"] if isinstance(output, dict) else output[0]
        if summed.dim():
            return self.real(output, labels, shift_labels=shift_labels, **options)
        count = options.get("num_items_in_batch")
        if count is None:
            count = (labels[..., 1:] != self.ignore_index).sum()
        return summed / (
            count.to(summed.device) if isinstance(count, Tensor) else count
        )


def _smooths_as_usual(trainer: Any) -> bool:
    """Whether the logits of a training step go to transformers' smoother alone."""
    smoother = getattr(trainer.label_smoother, "real", trainer.label_smoother)
    if type(smoother) is not _loaded("transformers.trainer_pt_utils", "LabelSmoother"):
        return False
    model = trainer.model
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    # Under another name, the trainer would not shift the labels.
    is_causal = model._get_name() in _loaded(*_FAMILIES).values()
    is_known = any(
        _is_defined_in(type(trainer).compute_loss, x) for x in _KNOWN_TRAINERS
    )
    return is_causal and is_known and trainer.compute_loss_func is None


def _fuse_label_smoothing(trainer: Any, swap: _Swap) -> None:
    """The trainer keeps the labels from its model, so they must go another way."""
    earlier = vars(trainer).get("compute_loss")
    if not _smooths_as_usual(trainer) or (earlier and not hasattr(earlier, "is_swaps")):
        return

    def compute_loss(
        model: Any,
        inputs: dict,
        return_outputs: bool = False,
        *args: Any,
        **options: Any,
    ) -> Any:
        smoother, labels, smoothed = trainer.label_smoother, inputs.get("labels"), None
        is_ours = isinstance(smoother, _Smoother) and not swap.is_undone
        if (
            labels is not None
            and is_ours
            and not return_outputs
            and _smooths_as_usual(trainer)
        ):
            smoothed = _Smoothed(labels, smoother.epsilon, smoother.ignore_index)
        token = _SMOOTHED.set(smoothed)
        try:
            return type(trainer).compute_loss(
                trainer, model, inputs, return_outputs, *args, **options
            )
        finally:
            _SMOOTHED.reset(token)

    vars(compute_loss)["is_swaps"] = True
    trainer.compute_loss = compute_loss
    if not isinstance(trainer.label_smoother, _Smoother):
        trainer.label_smoother = _Smoother(trainer.label_smoother)
