"""Layers that cast their weights to their input's dtype, in place of autocast"""

import contextlib
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from kgen.runtime.swap.edits.functions import _probed, _Verdict
from kgen.runtime.swap.layers import _is_linear, _Unfit
from kgen.runtime.swap.reads import _op_name, _Probe


class _CastTrace(_Probe):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not re.fullmatch("to|type|type_as|dtype|linear", _op_name(func)):
            raise _Unfit(f"it uses {_op_name(func)}")
        self.expect_usual_modes()
        return func(*args, **(kwargs or {}))


def _probe_casting(holder: Any) -> _Verdict:
    layer, is_casting = holder.function, False
    with torch.autocast("cpu", enabled=False), contextlib.suppress(Exception):
        trace = _CastTrace(holder, layer.training)
        values = torch.arange(12, dtype=torch.float64, device="cpu").sin().view(4, 3)
        x, weight = values[:1].float(), values[1:]
        bias = None if layer.bias is None else values[0]
        function = trace.record.read("function")
        trace.record.objects["function"].stand_ins |= {"weight": weight, "bias": bias}
        with trace:
            result = function(x)
        wanted = F.linear(x, weight.float(), None if bias is None else bias.float())
        is_casting = torch.equal(result, wanted)
    return _Verdict(is_casting, trace.record.finished())


def _shell(cls: type, module: Any, **replaced: Any) -> Any:
    """It shares all else with the module, hooks too."""
    shell = object.__new__(cls)  # type: ignore[var-annotated]
    vars(shell).update(vars(module), **replaced)
    return shell


def _is_casting(layer: Any) -> bool:
    is_other = isinstance(layer, nn.Linear) and not _is_linear(layer)
    return is_other and bool(_probed(layer, _probe_casting))


def _as_plain_layer(layer: Any, dtype: torch.dtype) -> Any:
    """For a casting layer, the nn.Linear that computes the same in this call."""
    if not _is_casting(layer):
        return layer
    cast = {
        name: x if x is None else x.to(dtype) for name, x in layer._parameters.items()
    }
    return _shell(nn.Linear, layer, _parameters=cast)


def _has_casting_layers(module: Any) -> bool:
    return any(map(_is_casting, module._modules.values()))


def _with_plain_layers(module: Any, dtype: torch.dtype) -> Any:
    """The module itself, if it has no casting layer."""
    if not _has_casting_layers(module):
        return module
    children = {name: _as_plain_layer(x, dtype) for name, x in module._modules.items()}
    return _shell(type(module), module, _modules=children)
