"""Running a block on random values

Its linear layers, its norms, its MLP and its attention function are not run on them,
and give new random values. Between those, only sums, products and reshaping may come.
So if a value is what a formula says once, it always is.
"""

import contextlib
import inspect
import itertools
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kgen.runtime.swap.blocks.slots import _OTHER_KEYWORDS, _Token
from kgen.runtime.swap.layers import (
    _has_weight,
    _in_checkpoints,
    _instructions,
    _is_from,
    _is_linear,
    _is_lora,
    _own_forward,
    _Unfit,
    _variable,
)
from kgen.runtime.swap.reads import _op_name, _Probe, _Record, _snapshot
from kgen.runtime.swap.sites.stored import _is_plain_linear, _stored_site

_INTERFACES = "ALL_ATTENTION_FUNCTIONS"  # transformers' table of attention functions.
_PROBED_TOKENS = 2, 3
_POLYNOMIAL = "add|mul|neg|cat|view|reshape|transpose|contiguous|getitem|split|chunk"
_POLYNOMIAL += "|unsqueeze|shape|size"
_OF_A_NORM = "r?(add|sub|mul|div)|pow|square|mean|r?sqrt|(layer|rms)_norm|shape"
_OF_A_NORM += "|to|float|type_as|dtype"
_OF_ROPE = f"{_POLYNOMIAL}|sub|stack|flatten|repeat_interleave|to|float|dtype"


class _NormKind(NamedTuple):
    eps: float
    offset: float  # What is added to the weight.
    centered: bool
    has_bias: bool


class _ProbedStep(NamedTuple):
    """A call that the probe did not follow."""

    what: Any  # "layer", "module", "cache", "attention" or a _NormKind.
    name: str  # The child's, or the cache's among the block's parameters.
    inputs: tuple
    output: Any
    kwargs: dict


def _is_attention(module: Any) -> bool:
    code = getattr(inspect.unwrap(_own_forward(module)), "__code__", None)
    return code is not None and _INTERFACES in code.co_names


def _without_wrappers(module: Any) -> tuple[Any, list[str]]:
    """Its forward without wrappers, and the old keywords that those would rename."""
    function = _in_checkpoints(_own_forward(module))
    renamed = []
    while inspect.isfunction(function) and hasattr(function, "__wrapped__"):
        variables = function.__code__.co_freevars
        picks_hub_kernels = _is_from(function, "kernels")  # Those compute the same.
        if _is_from(function, "transformers") and "old_name" in variables:
            renamed.append(_variable(function, "old_name"))
        elif not picks_hub_kernels:
            raise _Unfit("its forward has a wrapper")
        function = function.__wrapped__
    if not _is_from(function, "transformers"):
        raise _Unfit("its forward is not transformers' own")
    return function, renamed


def _plain_forward(module: Any) -> tuple[Any, list[str]]:
    """The same, for a forward that a probe can follow."""
    function, renamed = _without_wrappers(module)
    if "isinstance" in function.__code__.co_names or _reads_keywords(function):
        raise _Unfit("it looks at arguments that swap cannot follow")
    return function, renamed


def _reads_keywords(function: Any) -> bool:
    """Whether it does more with its **kwargs than to pass them on."""
    name = inspect.getfullargspec(function).varkw
    for step, following in itertools.pairwise(_instructions(function.__code__)):
        is_loaded = step.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
        # It is merged into a call's keywords, or is the last value before their names.
        is_named = following.opname == "KW_NAMES" or type(following.argval) is tuple
        is_passed = is_named or following.opname == "DICT_MERGE"
        if is_loaded and step.argval == name and not is_passed:
            return True
    return False


def _with_globals(function: Any, replaced: dict[str, Any]) -> Callable:
    code, scope = function.__code__, function.__globals__ | replaced
    copy = FunctionType(code, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _ArgumentToken(_Token):
    """Any argument of a block may turn out to be its cache."""

    def __init__(self, name: str, trace: "_BlockTrace") -> None:
        super().__init__(name)
        self.update = lambda *args, **kwargs: trace.update(name, args, kwargs)


class _BlockTrace(_Probe):
    """Lists the steps of a block's forward."""

    def __init__(self, block: nn.Module, training: bool) -> None:
        super().__init__(block, training)
        self.steps: list[_ProbedStep] = []
        self.names: dict[int, str] = {}  # Of the values that differ between calls.
        self.allowed = _POLYNOMIAL
        self.generator = torch.Generator("cpu").manual_seed(0)
        self.eager_attention: Any = None
        self.held: list[Any] = []  # An id stands for a value only while that lives.

    def random(self, *shape: int) -> Tensor:
        with torch._C.DisableTorchFunction():
            options: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
            return torch.randn(shape, generator=self.generator, **options)

    def named(self, name: str, value: Any) -> Any:
        self.names[id(value)] = name
        self.held.append(value)
        return value

    def note(
        self, what: Any, name: str, inputs: tuple, output: Any, kwargs: Any = None
    ) -> Any:
        self.expect_usual_modes()
        self.steps.append(_ProbedStep(what, name, inputs, output, kwargs or {}))
        return output

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and not (kwargs["p"] and kwargs["training"]):
            return args[0]
        is_in_place = re.fullmatch(r"[a-z]+_", func.__name__)
        if is_in_place or not re.fullmatch(self.allowed, _op_name(func)):
            raise _Unfit(f"it uses {_op_name(func)}, which swap does not fuse")
        return func(*args, **kwargs)

    def call(self, child: _Record, args: tuple, kwargs: dict) -> Any:
        module, name = child.target, child.path[-1]
        if type(module).__call__ is not nn.Module.__call__:
            raise _Unfit(f"its {name} has a __call__ of its own")
        if _is_attention(module):
            child.is_bypassed = True
            return self.attention(child)(child.recorder, *args, **kwargs)
        if _is_lora(module) or _is_linear(module) or _stored_site(module):
            child.is_bypassed = True
            return self.layer(module, name, *args, **kwargs)
        if any(module.children()):  # An MLP, which has a probe of its own.
            (x,) = args
            return self.note("module", name, args, self.random(*x.shape), kwargs=kwargs)
        child.is_bypassed = True
        if not _has_weight(module):
            return super().call(child, args, kwargs)
        (x,) = args
        kind = self.norm(child, x.shape[-1])
        return self.note(kind, name, args, self.random(*x.shape), kwargs=kwargs)

    def layer(self, module: Any, name: str, x: Tensor) -> Tensor:
        base = module.base_layer if _is_lora(module) else module
        if not _is_plain_linear(base):
            raise _Unfit(f"its {name} is no plain linear layer")
        output = self.random(*x.shape[:-1], base.out_features)
        return self.note("layer", name, (x,), output)

    def norm(self, child: _Record, width: int) -> _NormKind:
        """Runs it on rows of many sizes, of which the small ones show its eps.

        They have more axes than any real input, so only -1 means the same in both.
        """
        with torch._C.DisableTorchFunction():
            sizes = torch.logspace(-8, 4, 13, dtype=torch.float64, device="cpu")
            x = (self.random(13, width) + 1) * sizes[:, None]
        weight = child.stand_ins["weight"] = self.random(width)
        has_bias = isinstance(getattr(child.target, "bias", None), Tensor)
        bias = child.stand_ins.setdefault("bias", self.random(width)) if has_bias else 0
        self.allowed = _OF_A_NORM
        result = super().call(child, (self.with_more_axes(x),), {})
        self.allowed = _POLYNOMIAL

        numbers = [value for value in child.values.values() if type(value) is float]
        with torch._C.DisableTorchFunction():
            if (result.shape, result.dtype) != (self.with_more_axes(x).shape, x.dtype):
                numbers = []
            for eps, offset, centered in itertools.product(numbers, (0.0, 1.0), (0, 1)):
                rows = x - x.mean(1, keepdim=True) * centered
                rows = rows * (rows.square().mean(1, keepdim=True) + eps).rsqrt()
                wanted = rows * (weight + offset) + bias
                error = (result - wanted).abs().amax(-1)  # It may work in float32.
                if (error <= 1e-5 * wanted.abs().amax(1)).all():
                    return _NormKind(eps, offset, bool(centered), has_bias)
        raise _Unfit(f"its {'.'.join(child.path[-1:])} is no norm that swap knows")

    def with_more_axes(self, x: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            return x[None, None, None, None]

    def norm_if_any(self, record: _Record, width: int) -> _NormKind | None:
        with contextlib.suppress(Exception), self:  # A stand-in can make it raise.
            return self.norm(record, width)
        return None

    def attention(self, child: _Record) -> Callable:
        """A copy of its forward, which finds this probe for transformers' table."""
        function, _ = _plain_forward(child.target)
        child.stand_ins["layer_idx"] = self.named("layer_idx", _Token("layer_idx"))
        _note_functions(child, function)
        return _with_globals(function, {_INTERFACES: self})

    def get_interface(self, implementation: str, eager: Callable) -> Callable:
        self.eager_attention = eager
        return self.attend

    def attend(self, attention: Any, *args: Any, **kwargs: Any) -> tuple:
        batch, heads, length, size = args[0].shape
        name = attention._record.path[-1]
        output = self.random(batch, length, heads, size)
        self.note("attention", name, args, output, kwargs=kwargs)
        return output, _Token("weights")

    def update(self, name: str, args: tuple, kwargs: dict) -> tuple:
        output = tuple(self.random(*x.shape) for x in args[:2])
        return self.note("cache", name, args, output, kwargs=kwargs)

    def run(self, x: Tensor, tables: tuple, with_tokens: bool) -> Any:
        """Each argument that is no tensor is a token, or else None."""
        function, _ = _plain_forward(self.record.target)
        _note_functions(self.record, function)
        names = [*_parameters_of(function)][1:]
        given: dict[str, Any] = dict.fromkeys(names)
        if with_tokens:
            names.append(_OTHER_KEYWORDS)
            given = {
                name: self.named(name, _ArgumentToken(name, self)) for name in names
            }
        given["position_embeddings"] = self.named("position_embeddings", tables)
        self.named("cos", tables[0])
        self.named("sin", tables[1])
        with self:
            return function(self.record.recorder, x, **given)


def _parameters_of(function: Callable) -> dict[str, Any]:
    """The default of each that has a name, but for `self`."""
    found = [*inspect.signature(function).parameters.values()][1:]
    return {x.name: x.default for x in found if x.kind is x.POSITIONAL_OR_KEYWORD}


def _note_functions(record: _Record, function: Any) -> None:
    """Notes the globals that it reads, since libraries patch those that apply RoPE."""
    for step in _instructions(function.__code__):
        name = step.argval
        if step.opname != "LOAD_GLOBAL" or name == _INTERFACES:
            continue
        if name not in function.__globals__ or (function, name) in record.variables:
            continue
        if not inspect.ismodule(function.__globals__[name]):
            _note_function(record, function, name)


def _note_function(record: _Record, function: Any, name: str) -> Any:
    """Notes one of its globals, and gives the function that this stands for."""
    found = function.__globals__[name]
    record.variables[function, name] = _snapshot(found)
    if isinstance(found, nn.Module) and type(found).__name__ == "Func":
        found = _variable(type(found).forward, "func")  # Or its like from the hub.
    if _is_from(found, "transformers"):
        if "attention" not in name:  # That one is really called.
            _note_functions(record, found)
    elif not record.can_follow(found):
        raise _Unfit(f"it reads {name}, whose changes swap cannot follow")
    return found
