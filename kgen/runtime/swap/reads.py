"""What a probe reads

A probe runs a module's code once, on stand-ins. What it learns holds for as long as
everything that the code read stays the same. So the code gets a _Recorder for `self`,
and each real call first compares the record with the module.
"""

import contextlib
import dis
import enum
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kgen.runtime.swap.layers import (
    _instructions,
    _is_from,
    _is_swapped,
    _own_forward,
    _Unfit,
    _variable,
    _watcher,
)

_SIMPLE = type(None), int, float, str, bytes, enum.Enum, torch.dtype, torch.device
_USUAL = frozenset([bool, int, float, str, type(None), FunctionType])
_LIBRARIES = "torch", "transformers", "builtins", "math", "operator", "_operator"
# Code that asks for one of these can do something else than it did in the probe.
_MODES = {"is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled"}
_OTHER_MODE = "is in another mode"


class _Mark(enum.Enum):
    """Stands in a record for a value that is not kept."""

    MISSING = enum.auto()
    TENSOR = enum.auto()


class _Reads(NamedTuple):
    """What a probe read of one object."""

    values: tuple[tuple[str, Any], ...]  # Its attributes, as _snapshot gives them.
    objects: tuple[tuple[str, Any], ...]  # Those that have _Reads of their own.
    variables: tuple[tuple[Callable, str, Any], ...]  # Its code's globals and cells.
    forward: Callable | None  # A module's.
    is_bypassed: bool  # Whether a kernel does this module's work in its place.


def _without_layers(reads: _Reads, names: Collection[str]) -> _Reads:
    """For layers that each call examines by itself, so that they may be replaced."""
    objects = tuple(
        (name, inner)
        for name, inner in reads.objects
        if name not in names or inner.values or inner.objects
    )
    return reads._replace(objects=objects)


def _snapshot(value: Any) -> Any:
    """A form that stays as it is, and is equal between a model and its copy."""
    if type(value) in _USUAL:
        return value
    if isinstance(value, Tensor):
        return _Mark.TENSOR
    if isinstance(value, MethodType):
        return value.__func__
    if isinstance(value, functools.partial):
        return _snapshot((value.func, value.args, value.keywords))
    if isinstance(value, dict):
        return tuple((key, _snapshot(value[key])) for key in value)
    if isinstance(value, (list, tuple)):
        return tuple(_snapshot(item) for item in value)
    return value


def _children(module: Any) -> tuple:
    return tuple(name for name in module._modules if module._modules[name] is not None)


def _change(owner: Any, reads: _Reads, path: str = "") -> str | None:
    """How an object now differs from the one that was probed."""
    for name, expected in reads.values:
        if name == "_modules":
            if _children(owner) != expected:
                return f"its {path}children have changed"
        elif _snapshot(getattr(owner, name, _Mark.MISSING)) != expected:
            if name == "training":
                return f"its {path[:-1]} {_OTHER_MODE}"
            return f"its {path}{name} has changed"
    for function, name, expected in reads.variables:
        if _snapshot(_variable(function, name, _Mark.MISSING)) != expected:
            return f"the variable {name} has changed"
    for name, inner in reads.objects:
        child = getattr(owner, name, None)
        is_module = isinstance(child, nn.Module)
        forward = _own_forward(child) if is_module else None
        if child is None or forward is not inner.forward:
            return f"its {path}{name} was replaced"
        if inner.is_bypassed and (reason := _watcher(child)):
            return f"its {path}{name} {reason}"
        if reason := _change(child, inner, f"{path}{name}."):
            return reason
    return None


def _variables_of(function: Any) -> list[str]:
    """The names that a function reads from outside itself."""
    names = [name for name in function.__code__.co_freevars if name != "__class__"]
    for step in _instructions(function.__code__):
        is_nonlocal = step.opname == "STORE_DEREF" and step.argval in names
        if step.opname == "STORE_GLOBAL" or is_nonlocal:
            raise _Unfit("it keeps state")
        is_named = step.opcode in dis.hasname
        if step.opname == "IMPORT_NAME" or (is_named and step.argval in _MODES):
            raise _Unfit(f"it depends on {step.argval}, which swap cannot follow")
        if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
            names.append(step.argval)
    return names


def _is_constant(value: Any) -> bool:
    """Whether it is a library's, or a class of modules or of autograd functions."""
    if inspect.isfunction(value):
        return _is_from(value, "torch", "transformers")
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES
    if not (inspect.isclass(value) or inspect.isroutine(value)):
        return False
    bases = nn.Module, torch.autograd.Function
    if inspect.isclass(value) and issubclass(value, bases):
        return True
    home = getattr(value, "__objclass__", value).__module__ or ""
    return home.partition(".")[0] in _LIBRARIES and not inspect.ismethod(value)


class _Record:
    """The reads of one object, while a probe runs."""

    def __init__(self, target: Any, path: tuple[str, ...], probe: "_Probe") -> None:
        # A record is part of a cycle, which must not keep a deleted model's memory.
        is_module = isinstance(target, nn.Module)
        self.find_target: Any = weakref.ref(target) if is_module else lambda: target
        self.path, self.probe = path, probe
        self.values: dict[str, Any] = {}
        self.objects: dict[str, _Record] = {}
        self.variables: dict[tuple[Callable, str], Any] = {}
        self.stand_ins: dict[str, Any] = {}  # Given in place of these attributes.
        self.is_bypassed = False
        self.recorder: Any = _Recorder(self)

    @property
    def target(self) -> Any:
        return self.find_target()

    def read(self, name: str) -> Any:
        if name in self.stand_ins:
            return self.stand_ins[name]
        is_module = isinstance(self.target, nn.Module)
        if is_module and name == "_modules":
            self.values[name] = _children(self.target)
            return {child: self.read(child) for child in self.values[name]}
        if is_module and name == "training":
            self.values[name] = self.probe.training
            return self.probe.training

        value = getattr(self.target, name, _Mark.MISSING)
        given: Any
        if inspect.ismethod(value) and value.__self__ is self.target:
            given = self.method(name)
        elif isinstance(value, Tensor):
            with torch._C.DisableTorchFunction():  # This is no op of the module's.
                given = torch.empty(value.shape, dtype=value.dtype, device="meta")
        elif self.can_follow(value):
            given = _immutable(value)
        elif hasattr(value, "__dict__") and not inspect.isroutine(value):
            if name not in self.objects:
                self.objects[name] = _Record(value, (*self.path, name), self.probe)
            return self.objects[name].recorder
        else:
            raise _Unfit(f"it reads {name}, whose changes swap cannot follow")
        self.values[name] = _snapshot(value)
        if value is _Mark.MISSING:
            raise AttributeError(name)
        return given

    def can_follow(self, value: Any) -> bool:
        """Whether its snapshot shows every change. A function's variables are noted."""
        if isinstance(value, _SIMPLE) or _is_constant(value):
            return True
        if isinstance(value, functools.partial):
            return self.can_follow((value.func, value.args, value.keywords))
        if isinstance(value, dict):
            return all(map(self.can_follow, value.values()))
        if isinstance(value, list | tuple):
            return all(map(self.can_follow, value))
        if not inspect.isfunction(value):
            return False
        if not self.probe.runs_own_code:
            raise _Unfit(f"it calls {value.__name__}, which is not transformers' own")
        for name in _variables_of(value):
            found = _variable(value, name, _Mark.MISSING)
            is_library = isinstance(found, ModuleType) and _is_constant(found)
            if not is_library and (value, name) not in self.variables:
                self.variables[value, name] = _snapshot(found)
                if not self.can_follow(found):
                    raise _Unfit(f"it reads {name}, whose changes swap cannot follow")
        return True

    def method(self, name: str) -> MethodType:
        """The method, with the recorder for `self`. It may reach others by super()."""
        cls = type(self.target)
        if name == "forward":
            function = _own_forward(self.target)
        else:
            function = getattr(self.target, name).__func__
        for each in function, *(vars(base).get(name) for base in cls.__mro__):
            if inspect.isfunction(each) and not _is_swapped(each):
                self.can_follow(each)
        return MethodType(function, self.recorder)

    def finished(self) -> _Reads:
        is_module = isinstance(self.target, nn.Module)
        return _Reads(
            tuple(self.values.items()),
            tuple((name, inner.finished()) for name, inner in self.objects.items()),
            tuple((*key, value) for key, value in self.variables.items()),
            _own_forward(self.target) if is_module else None,
            self.is_bypassed,
        )


def _immutable(value: Any) -> Any:
    """A probe must not add to a list of the real module's."""
    if isinstance(value, dict):
        return MappingProxyType(value)
    return tuple(value) if isinstance(value, list) else value


class _Recorder:
    """Stands for an object in a probe. Python looks for the special methods here."""

    def __init__(self, record: _Record) -> None:
        vars(self)["_record"] = record

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For isinstance and super.
        return type(self._record.target)

    def __getattr__(self, name: str) -> Any:
        return self._record.read(name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise _Unfit("it keeps state")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self._record.target, nn.Module):
            return self._record.read("__call__")(*args, **kwargs)
        return self._record.probe.call(self._record, args, kwargs)

    def __iter__(self) -> Any:
        return self._record.read("__iter__")()

    def __len__(self) -> int:
        return self._record.read("__len__")()

    def __getitem__(self, key: Any) -> Any:
        return self._record.read("__getitem__")(key)

    def __bool__(self) -> bool:
        if hasattr(self._record.target, "__bool__"):
            return self._record.read("__bool__")()
        return not hasattr(self._record.target, "__len__") or len(self) > 0


class _Probe(torch.overrides.TorchFunctionMode):
    """One run of a module's code. It sees each op, and each call of a child."""

    runs_own_code = True  # Whether the code may be the user's.

    def __init__(self, module: nn.Module, training: bool) -> None:
        super().__init__()
        self.training = training
        self.record = _Record(module, (), self)
        self.autocasts = _autocast_depth()

    def call(self, child: _Record, args: tuple, kwargs: dict) -> Any:
        """Stands in for the call of a child."""
        if type(child.target).__call__ is not nn.Module.__call__:
            raise _Unfit(f"its {child.path[-1]} has a __call__ of its own")
        return child.method("forward")(*args, **kwargs)

    def expect_usual_modes(self) -> None:
        if not torch.is_grad_enabled():  # As in an autograd.Function.
            raise _Unfit("it computes a gradient of its own")
        if _autocast_depth() != self.autocasts:
            raise _Unfit("it sets autocast for itself")


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _op_name(func: Any) -> str:
    is_property = func.__name__ == "__get__"
    return (func.__self__ if is_property else func).__name__.strip("_")


@contextlib.contextmanager
def _probing() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
