"""The site of an MLP that is an activation between its layers, and nothing more"""

from dataclasses import dataclass
from typing import Any

from torch import nn

from kgen.runtime.swap.blocks.gathering import _gather_mlp, _mlp_layers, _MlpLayers
from kgen.runtime.swap.calls import _Swap
from kgen.runtime.swap.layers import _is_lora, _is_model, _own_forward
from kgen.runtime.swap.reads import _probing
from kgen.runtime.swap.sites.mlp import _rows_for_an_mlp
from kgen.runtime.swap.sites.site import _rows_at, _Site
from kgen.runtime.swap.sites.stored import _stored_site


@dataclass(frozen=True)
class _WholeMlp(_Site):
    layers: tuple[_MlpLayers, ...]  # In evaluation and in training.

    @classmethod
    def is_served(cls, kernels: Any) -> bool:
        return any(kind.startswith("mlp_") for kind in kernels)

    @classmethod
    def find(cls, module: Any, itemsize: int) -> _Site | None:
        layers = [
            x for x in module.children() if isinstance(x, nn.Linear) or _is_lora(x)
        ]
        if len(layers) < 2 or _is_model(module):
            return None
        with _probing():
            in_evaluation, in_training = (_mlp_layers(module, x) for x in (False, True))
        if not (
            in_evaluation and in_training and in_evaluation.kind == in_training.kind
        ):
            return None
        found = in_evaluation, in_training
        site = cls(in_training.kind, _own_forward(module), found)
        return None if _gather_mlp(module, found[int(module.training)]).reason else site

    def rows_needed(self, module: Any, width: int) -> int:
        # The calls of peft's layers and of quantised ones take far longer.
        if any(_is_lora(x) or _stored_site(x) for x in module.children()):
            return 0
        first = self.layers[0].first
        if first.is_one_op:
            return _rows_at(width, 12288)
        return _rows_for_an_mlp(first.kind, width)

    def obstacle(self, swap: _Swap, module: Any, *inputs: Any) -> str | None:
        call = _gather_mlp(module, self.layers[int(module.training)])
        return call.obstacle(swap, inputs[0])

    def fused(self, swap: _Swap, module: Any, *inputs: Any) -> Any:
        call = _gather_mlp(module, self.layers[int(module.training)])
        return call.run(swap, inputs[0])
