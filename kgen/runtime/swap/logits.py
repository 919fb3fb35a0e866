"""What a model does with its logits

The probe runs the model's forward with a stand-in for its backbone, and follows the
head's result. The loss can be fused if that is only scaled or capped, and then goes
to `loss_function` and into the output.
"""

import inspect
import linecache
import operator
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kgen.runtime.swap.layers import _is_from, _is_model, _own_forward, _Unfit
from kgen.runtime.swap.reads import _op_name, _Probe, _probing, _Reads, _Record
from kgen.runtime.swap.sites.site import _rows_at
from kgen.runtime.swap.view import _view

_MANY_LOGITS = 2**24  # With their copies and gradients, so many take 200 MB.
_SCALINGS = {"mul": operator.mul, "rmul": operator.mul, "div": operator.truediv}
_HARMLESS = "float", "to", "contiguous", "shape", "size", "dtype", "device"
_EXPERT_COUNTS = (
    "num_experts",
    "num_local_experts",
    "n_routed_experts",
    "moe_num_experts",
)


def _rows_for_a_loss(vocabulary: int, width: int) -> int:
    return min(_rows_at(max(width, 1), 3072), _MANY_LOGITS // max(vocabulary, 1))


class _AfterHead(NamedTuple):
    """The logits are scale * x, or cap * tanh(scale * x), for the head's result x."""

    scale: float = 1.0
    cap: float | None = None

    @property
    def kind(self) -> str:
        if self.cap is not None:
            return "capped_loss"
        return "loss" if self.scale == 1 else "scaled_loss"

    @property
    def inputs(self) -> dict[str, float]:
        """Those of its kind's epilogue."""
        scale = {} if self.kind == "loss" else {"scale": self.scale}
        return scale if self.cap is None else scale | {"cap": self.cap}

    def then(self, op: str, others: tuple) -> "_AfterHead":
        if op in _HARMLESS:
            return self
        if op == "tanh" and self.cap is None:
            return _AfterHead(self.scale, 1.0)
        if op not in _SCALINGS or [type(x) for x in others] not in ([int], [float]):
            raise _Unfit(f"the logits also go to {op}")
        if self.cap is None:
            return _AfterHead(_SCALINGS[op](self.scale, others[0]))
        return _AfterHead(self.scale, _SCALINGS[op](self.cap, others[0]))


class _BackboneOutput(tuple):
    """Has the hidden states and a router's logits, and None for anything else."""

    router_logits: tuple | None = None

    def __getattr__(self, name: str) -> Any:
        return self[0] if name == "last_hidden_state" else None


def _backbone_output(config: Any) -> _BackboneOutput:
    width = getattr(config, "hidden_size", 8)
    output = _BackboneOutput([torch.empty(2, 8, width, device="meta")])
    for name in _EXPERT_COUNTS:
        if isinstance(experts := getattr(config, name, None), int) and experts > 0:
            output.router_logits = (torch.zeros(16, experts, device="cpu"),)
    return output


class _LogitsProbe(_Probe):
    runs_own_code = False  # Code that is not known could branch on its arguments.

    def __init__(self, model: Any, training: bool, vocabulary: int) -> None:
        super().__init__(model, training)
        self.output = _backbone_output(model.config.get_text_config(decoder=True))
        self.vocabulary = vocabulary
        self.hidden: Any = None
        self.logits: dict[Tensor, _AfterHead] = {}
        self.endings: list[_AfterHead] = []  # Of those that reach the loss.

    def call(self, child: _Record, args: tuple, kwargs: dict) -> Any:
        if _is_model(child.target):
            return self.output
        if any(map(self.is_logits, tree_leaves((args, kwargs)))):
            child.is_bypassed = True
        return super().call(child, args, kwargs)

    def is_logits(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x in self.logits

    def head(self, hidden: Tensor) -> Tensor:
        self.expect_usual_modes()
        if self.logits:
            raise _Unfit("its head is called twice")
        logits = torch.empty(2, 0, self.vocabulary, device="meta")
        self.hidden, self.logits[logits] = hidden, _AfterHead()
        return logits

    def loss(self, logits: Any, *args: Any, **kwargs: Any) -> Tensor:
        self.expect_usual_modes()
        if not self.is_logits(logits):
            raise _Unfit("its loss is not that of its head's logits")
        self.endings.append(self.logits[logits])
        return torch.zeros((), device="cpu")

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, _op_name(func)
        operands = tree_leaves((args, kwargs))
        if any(x is self.hidden for x in operands if x is not None):
            raise _Unfit("it uses the hidden states again after its head")
        if not any(map(self.is_logits, operands)):
            return func(*args, **kwargs)
        self.expect_usual_modes()
        if not self.is_logits(operands[0]):
            raise _Unfit(f"the logits also go to {name}")
        ending = self.logits[operands[0]].then(name, tuple(operands[1:]))
        if isinstance(result := func(*args, **kwargs), Tensor):
            self.logits[result] = ending
        return result


def _line_of_loss(forward: Any) -> str:
    """Where a forward computes its loss, or else where it starts."""
    code = inspect.unwrap(forward).__code__
    numbers = sorted({line for _, _, line in code.co_lines() if line})
    for number in numbers:
        line = linecache.getline(code.co_filename, number)
        if re.search("loss_function|cross_?entropy", line, re.IGNORECASE):
            return f"{code.co_filename}:{number}"
    return f"{code.co_filename}:{code.co_firstlineno}"


def _expect_stock_forward(model: Any) -> None:
    forward = _own_forward(model)
    stock = inspect.unwrap(forward, stop=lambda x: not _is_from(x, "transformers"))
    if not _is_from(stock, "transformers"):
        cure = f"Call linear_cross_entropy at {_line_of_loss(forward)}"
        raise _Unfit(f"its forward is not transformers' own. {cure}")
    if "loss_function" not in stock.__code__.co_names:
        raise _Unfit("its forward computes the loss without loss_function")


class _Finding(NamedTuple):
    """What a probe found: an ending, or why the logits are needed."""

    ending: _AfterHead | None
    reason: str | None
    reads: _Reads


def _probe_logits(model: Any, head: tuple, vocabulary: int, training: bool) -> _Finding:
    probe = _LogitsProbe(model, training, vocabulary)
    tokens = torch.zeros(2, 8, dtype=torch.int64, device="meta")
    first = (
        "input_ids" if "input_ids" in _argument_names(model) else model.main_input_name
    )
    reason = None
    try:
        view = _view(probe.record.recorder, head, probe.head, loss_function=probe.loss)
        attributes = set(vars(view))
        with _probing(), probe:
            view(**{first: tokens, "labels": tokens})
        if set(vars(view)) != attributes:
            reason = "it keeps state"
        elif len(probe.endings) != 1:
            reason = "its head was not seen to feed loss_function"
    except _Unfit as error:
        reason = str(error)
    except Exception:  # noqa: BLE001  A stand-in can make it raise anything.
        reason = "its forward does not run without its backbone"
    ending = None if reason else probe.endings[0]
    return _Finding(ending, reason, probe.record.finished())


def _argument_names(model: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(_own_forward(model)).parameters)[1:]
