"""What an MLP computes

Its forward runs on a row of probe values. A child that holds tensors is not run, and
gives new probe values. The result is then compared with each activation's.
"""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from kgen.runtime.swap.calls import _ADAPTED
from kgen.runtime.swap.layers import _has_weight, _is_linear, _is_lora, _sizes, _Unfit
from kgen.runtime.swap.reads import _op_name, _Probe, _Reads, _Record
from kgen.runtime.swap.sites.stored import _stored_site

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu_squared": lambda x: F.relu(x).square(),
}
_OTHER_ACTIVATION = f"its activation is none of {', '.join(_ACTIVATIONS)}"
# An activation may be spelled out with these. Any other op, such as a clamp, could hide
# a case that no probe meets.
_ARITHMETIC = "r?(add|sub|mul|div|pow)|neg|square|tanh|sigmoid|erf|silu|gelu|relu|chunk"


def _probe_values(turn: int) -> Tensor:
    """Values near zero and up to 1e30, in another order for each turn."""
    large = torch.logspace(1, 30, 59, dtype=torch.float64, device="cpu")
    small = torch.linspace(-12, 12, 482, dtype=torch.float64, device="cpu")
    values = torch.cat([small, large, -large]).roll(137 * turn)
    return values[None].requires_grad_().clone()


def _activation(result: Any, gate: Tensor, up: Any = 1.0) -> str | None:
    """The activation for which `result` is activation(gate) * up."""
    if not isinstance(result, Tensor) or result.shape != gate.shape:
        return None
    for name, function in _ACTIVATIONS.items():
        wanted = function(gate) * up
        size = torch.maximum(wanted.abs(), (gate * up).abs())
        if ((result - wanted).abs() <= 1e-7 * size).all():
            return name
    return None


class _Dropout(NamedTuple):
    p: float
    training: bool


class _Fusion(NamedTuple):
    kind: str
    layers: tuple[str, ...]  # One, or the gate's and the up projection's.
    halves: tuple[int, ...] = ()  # Where these two lie in one layer's weight.
    is_one_op: bool = False  # Whether what follows them is one of torch's ops.


class _Event(NamedTuple):
    step: Any  # A child's name, a _Dropout, or None for arithmetic.
    inputs: list[Tensor]
    output: Any
    turn: int = 0


class _Trace(_Probe):
    """Lists the events of a forward."""

    def __init__(self, module: nn.Module, training: bool, is_whole: bool = False):
        """The kernel of a whole MLP calls no dropout, so it must know its rate."""
        super().__init__(module, training)
        self.events: list[_Event] = []
        self.called = nn.Linear if is_whole else nn.Dropout | nn.Linear

    def is_opaque(self, child: nn.Module) -> bool:
        holds = next(itertools.chain(child.parameters(), child.buffers()), None)
        return holds is not None or isinstance(child, self.called)

    def call(self, child: _Record, args: tuple, kwargs: dict) -> Any:
        if not self.is_opaque(child.target):
            child.is_bypassed = True
            return super().call(child, args, kwargs)
        name = child.path[0]
        is_child = self.record.target._modules.get(name) is child.target
        if not is_child or len(args) != 1 or kwargs:
            raise _Unfit("it is no chain of layers")
        return self.opaque(name, args[0])

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout:
            return self.opaque(_Dropout(kwargs["p"], kwargs["training"]), args[0])
        if not re.fullmatch(_ARITHMETIC, _op_name(func)):
            raise _Unfit(f"it uses {_op_name(func)}, which swap does not fuse")
        # The probe has fewer axes than a real input, so only -1 means the same in both.
        if _op_name(func) == "chunk" and -1 not in (kwargs.get("dim"), *args[2:]):
            raise _Unfit("it uses chunk along another axis than -1")
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if any(x.is_meta for x in tensors):
            raise _Unfit("it computes with a tensor of its own")
        return self.note(_Event(None, tensors, func(*args, **kwargs)))

    def opaque(self, step: Any, x: Any) -> Tensor:
        with torch._C.DisableTorchFunction():
            turn = len(self.events) + 1
            return self.note(_Event(step, [x], _probe_values(turn), turn))

    def note(self, event: _Event) -> Any:
        self.expect_usual_modes()
        self.events.append(event)
        return event.output


def _fusion(
    module: Any, layers: list[_Event], result: Any, takes_adapters: bool
) -> _Fusion:
    """The kernel that gives `result` from these layers' input."""
    outputs = {event.step: _probe_values(event.turn) for event in layers}
    sizes = set()
    for name in outputs:
        child = module._modules.get(name)
        if _is_lora(child):
            if not takes_adapters:
                raise _Unfit(_ADAPTED)
            child = child.base_layer
        # Only the op of a whole MLP takes adapters and quantised weights.
        is_stored = takes_adapters and _stored_site(child) is not None
        if not (is_stored or _is_linear(child)):
            raise _Unfit("its activation follows no plain linear layer")
        if not (is_stored or _has_weight(child)):
            raise _Unfit(f"its {name} has no plain weight")
        sizes.add(_sizes(child))
    if len(sizes) > 1:
        raise _Unfit("its layers differ in size")

    if len(layers) == 1:
        ((name, output),) = outputs.items()
        if found := _activation(result, output):
            return _Fusion(f"linear_{found}", (name,))
        halves = output.chunk(2, -1)
        for gate, up in (0, 1), (1, 0):
            if found := _activation(result, halves[gate], halves[up]):
                return _Fusion(f"gated_{found}", (name,), (gate, up))
    if len(outputs) == 2:
        for names in itertools.permutations(outputs):
            if found := _activation(result, outputs[names[0]], outputs[names[1]]):
                return _Fusion(f"gated_{found}", names)
    raise _Unfit(_OTHER_ACTIVATION)


class _Chain(NamedTuple):
    """A forward in which each step takes the result of the one before."""

    steps: tuple  # A child's name, a _Dropout or a _Fusion.
    reads: _Reads


def _chain(module: Any, training: bool, takes_adapters: bool = False) -> _Chain:
    trace, value = _Trace(module, training, is_whole=takes_adapters), _probe_values(0)
    forward = trace.record.method("forward")
    with trace:
        end = _Event("end", [forward(value)], None)

    operands = {id(x) for e in trace.events if e.step is None for x in e.inputs}
    steps: list[Any] = []
    layers: list[_Event] = []  # Those of the fusion under way,
    known: list[Any] = []  # and what came of them.
    for event in *trace.events, end:
        if event.step is None:
            if not {id(x) for x in event.inputs} <= {id(x) for x in known}:
                raise _Unfit("it computes more than layers and their activation")
            known += tree_leaves(event.output)
            continue
        is_operand = id(event.output) in operands
        if layers and not (is_operand and event.inputs[0] is value):
            value = known[-1]
            fusion = _fusion(module, layers, value, takes_adapters)
            steps.append(fusion._replace(is_one_op=len(known) == len(layers) + 1))
            layers, known = [], []
        if event.inputs[0] is not value:
            raise _Unfit("it computes more than layers and their activation")
        if is_operand:
            layers.append(event)
            known.append(event.output)
        else:
            steps.append(event.step)
            value = event.output

    for step in steps:
        for name in step.layers if isinstance(step, _Fusion) else ():
            trace.record.objects[name].is_bypassed = True
    return _Chain(tuple(steps[:-1]), trace.record.finished())
