"""The site of an MLP"""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from kgen.runtime.swap.calls import _ADAPTED, _obstacle, _Swap
from kgen.runtime.swap.install import _owner_of
from kgen.runtime.swap.layers import (
    _is_linear,
    _is_lora,
    _is_model,
    _own_forward,
    _Unfit,
    _weight,
)
from kgen.runtime.swap.reads import _OTHER_MODE, _change, _probing
from kgen.runtime.swap.sites.site import _rows_at, _Site
from kgen.runtime.swap.tracing import _Chain, _chain, _Dropout, _Fusion


def _looks_like_mlp(module: nn.Module) -> bool:
    """Only then is it worth a line in the report, if it cannot be fused."""
    homes = {type(child).__module__.rpartition(".")[2] for child in module.children()}
    return bool(homes & {"activation", "activations"}) or hasattr(module, "gate_proj")


def _rows_for_one_activation(width: int) -> int:
    """In place of one op, a kernel saves the GPU little and costs the host most."""
    return _rows_at(width, 18432)


def _rows_for_an_mlp(kind: str, width: int) -> int:
    return _rows_at(width, 5120 if kind.startswith("gated") else 3072)


@dataclass(frozen=True)
class _Mlp(_Site):
    """A chain of children, in which linear layers are fused with their activation."""

    in_evaluation: _Chain
    in_training: _Chain
    layers: tuple[str, ...]  # The fused ones.

    @classmethod
    def find(cls, module: Any, itemsize: int) -> _Site | None:
        has_layers = any(_is_linear(x) or _is_lora(x) for x in module.children())
        if not has_layers or _is_model(module):
            return None
        try:
            with _probing():
                chains = _chain(module, training=False), _chain(module, training=True)
        except Exception as error:  # A stand-in can make it raise anything.
            if not _looks_like_mlp(module):
                return None
            if isinstance(error, _Unfit):
                raise
            raise _Unfit("it is no chain of layers") from error

        steps = [step for chain in chains for step in chain.steps]
        fusions = [step for step in steps if isinstance(step, _Fusion)]
        if not fusions:
            return None
        if len({fusion.kind for fusion in fusions}) > 1:
            raise _Unfit("it has several kinds of activation")
        layers = tuple(sorted({name for fusion in fusions for name in fusion.layers}))
        site = cls(fusions[0].kind, _own_forward(module), *chains, layers)
        reason = site.flaw(module)
        if reason and not reason.endswith(_OTHER_MODE):  # train() would mend that.
            raise _Unfit(reason)
        return site

    def rows_needed(self, module: Any, width: int) -> int:
        fusions = [x for x in self.in_training.steps if isinstance(x, _Fusion)]
        if all(x.is_one_op for x in fusions):
            return _rows_for_one_activation(width)
        return _rows_for_an_mlp(self.kind, width)

    def chain(self, module: Any) -> _Chain:
        return self.in_training if module.training else self.in_evaluation

    def flaw(self, module: Any) -> str | None:
        """What rules out every call."""
        layers = [module._modules.get(name) for name in self.layers]
        if adapted := [layer for layer in layers if _is_lora(layer)]:
            is_fused = _owner_of(adapted[0]) is not None
            return _ADAPTED if is_fused else "it has adapters: swap it again"
        if reason := _change(module, self.chain(module).reads):
            return reason
        if self.kind.startswith("gated") and any(x.bias is not None for x in layers):
            return "its gate has a bias"
        return None

    def obstacle(self, swap: _Swap, module: Any, *inputs: Any) -> str | None:
        if reason := self.flaw(module):
            return reason
        layers = [module._modules[name] for name in self.layers]
        weights = [x for layer in layers for x in (layer.weight, layer.bias)]
        return _obstacle(swap.dtypes, inputs[0], *weights)

    def fused(self, swap: _Swap, module: Any, *inputs: Any) -> Any:
        x = inputs[0]
        for step in self.chain(module).steps:
            if isinstance(step, _Fusion):
                x = swap.kernels[step.kind](x, *_operands(module, step))
            elif isinstance(step, _Dropout):
                x = F.dropout(x, step.p, step.training)
            else:
                x = module._modules[step](x)
        return x


def _operands(module: Any, fusion: _Fusion) -> list[Tensor]:
    """A weight and its bias, or the gate's weight and the up projection's."""
    layers = [module._modules[name] for name in fusion.layers]
    if len(layers) == 2:
        return [_weight(layer) for layer in layers]
    if fusion.halves:
        both = _weight(layers[0]).chunk(2)
        return [both[half] for half in fusion.halves]
    return [_weight(layers[0]), layers[0].bias]
