"""What both runs do: find the models, and stop the script after its first backward pass."""

import functools
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

import kgen
from kgen.adopt.script.records import Failure, Job, Step
from kgen.runtime.swap.calls import _Swap
from kgen.runtime.swap.edits.fused import _Fused
from kgen.runtime.swap.report import _Report

SAMPLE = 2**16  # The most values of one tensor that are compared.
LIBRARIES = Path(sysconfig.get_path("stdlib")).resolve(), Path(kgen.__file__).resolve().parent
WRAPPED = {"OptimizedModule": "_orig_mod", "DistributedDataParallel": "module"}
NO_MODEL = (
    "no nn.Module with parameters was called in its process. "
    "If it starts a process for each GPU, give it the arguments for one"
)


@functools.cache
def users_file(name: str) -> Path | None:
    path = Path(name).resolve()
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    is_library = is_installed or any(map(path.is_relative_to, LIBRARIES))
    return path if path.is_file() and not is_library else None


def frames() -> Iterator[FrameType]:
    """From the innermost."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def module_of(frame: FrameType) -> nn.Module | None:
    own = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
    return own if isinstance(own, nn.Module) and "_modules" in vars(own) else None


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def sample(x: Tensor) -> Tensor:
    x = x.detach()
    x = getattr(x, "_local_tensor", x)  # A DTensor's.
    x = (x.coalesce().values() if x.is_sparse else x.values() if x.is_nested else x).flatten()
    return x[:: x.numel() // SAMPLE | 1].real.double().cpu()


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and not x.is_meta]


class Watcher:
    def __init__(self, job: Job) -> None:
        self.job, self.step = job, Step()
        self.models: list[nn.Module] = []
        self.names: dict[int, str] = {}  # Of the models' modules and parameters, by id.
        self.calls = threading.local()
        self.has_trained = self.was_compiled = False
        self.finish: Callable[[object], None] = lambda result: None

    def meet(self, model: nn.Module) -> None:
        """Comes before a model's first call, and again once it has gained modules."""

    def result(self) -> object:
        raise NotImplementedError

    def swap_module(self) -> ModuleType:
        """Stands for swap.py in a script that has been adopted already."""
        module = ModuleType(self.job.swap_module)
        vars(module).update(fused=_Fused(), swap=lambda *_, **__: _Report(_Swap({}, ())))
        return module

    def install(self, finish: Callable[[object], None]) -> None:
        """A hook on every module would make each site step aside, so this wraps their calls."""
        self.finish = finish
        call, backward, compile = nn.Module._call_impl, torch.autograd.backward, torch.compile

        def watched_call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if getattr(self.calls, "is_running", False) or is_in_backward():
                return call(module, *args, **kwargs)
            self.calls.is_running, self.calls.trains = True, torch.is_grad_enabled()
            try:
                return self.outermost(call, module, args, kwargs)
            finally:
                self.calls.is_running = False

        @functools.wraps(backward)
        def watched_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            backward(tensors, *args, **kwargs)
            if self.has_trained and not is_in_backward():
                self.end_of_step(_tensors(tensors)[0])

        @functools.wraps(compile)
        def uncompiled(model: Any = None, **kwargs: Any) -> Any:
            # Some libraries compile a few functions of their own as they are imported.
            is_module = isinstance(getattr(model, "__self__", model), nn.Module)
            is_users_call = users_file(sys._getframe(1).f_code.co_filename) is not None
            self.was_compiled |= is_module or is_users_call
            torch.compiler.set_stance("force_eager")
            return compile(model, **kwargs)

        nn.Module._call_impl = watched_call  # type: ignore[method-assign, assignment]
        torch.autograd.backward, torch.compile = watched_backward, uncompiled
        register_optimizer_step_pre_hook(lambda *_: self.end_of_step(None))

    def outermost(self, call: Callable, module: nn.Module, args: tuple, kwargs: dict) -> Any:
        # A method other than forward, such as a training_step, may be what calls it.
        callers = [x for frame in frames() if (x := module_of(frame)) is not None]
        model = next((x for x in reversed(callers) if module in x.modules()), module)
        while name := WRAPPED.get(type(model).__name__):
            model = getattr(model, name)
        parameters = [*model.parameters()]
        if not parameters:  # Such as a loss.
            return call(module, *args, **kwargs)
        is_first = not self.models or (self.calls.trains and not self.has_trained)
        self.has_trained |= self.calls.trains
        if id(model) not in self.names:
            self.add(model)
        elif self.name_new_parts(model):
            self.meet(model)
        if is_first:
            self.note_start(parameters, (args, kwargs))
        result = call(module, *args, **kwargs)
        if is_first and not self.calls.trains:
            self.note(dict(enumerate(_tensors(result))))
        elif is_first:
            self.step.tensors.clear()
        return result

    def add(self, model: nn.Module) -> None:
        """A later model's names start with its class's, to tell them from the first one's."""
        prefix = f"{type(model).__name__}{len(self.models) + 1}" if self.models else ""
        self.models.append(model)
        self.names[id(model)] = prefix
        self.name_new_parts(model)
        self.meet(model)

    def name_new_parts(self, model: nn.Module) -> bool:
        """Whether it had any. A script may add modules to a model that it has called."""
        prefix, count = self.names[id(model)], len(self.names)
        for name, each in *model.named_modules(prefix=prefix), *model.named_parameters(prefix):
            self.names.setdefault(id(each), name)
        return len(self.names) > count

    def parameter_of(self, x: Any) -> str | None:
        """The name of the parameter that this is, or is a view or a cast of."""
        for each in x, x._base:
            if id(each) in self.names:
                return self.names[id(each)]
        node = x.grad_fn
        while node is not None and len(node.next_functions) == 1:
            node = node.next_functions[0][0]
        return self.names.get(id(getattr(node, "variable", None)))

    def note_start(self, parameters: list, inputs: tuple) -> None:
        held = [x for x in parameters if not nn.parameter.is_lazy(x)]
        with torch._C.DisableTorchFunction():
            self.step.start = [sample(x).nansum().item() for x in _tensors((held, inputs))]
        self.step.device = parameters[0].device.type

    def note(self, tensors: dict[Any, Tensor]) -> None:
        with torch._C.DisableTorchFunction():
            self.step.tensors = {str(name): (sample(x), x.numel()) for name, x in tensors.items()}

    def end_of_step(self, loss: Tensor | None) -> None:
        parameters = [x for model in self.models for x in model.parameters()]
        grads = {self.names.get(id(x)): x.grad for x in parameters if x.grad is not None}
        if self.step.device != "meta":
            self.note(grads)
            self.step.loss = loss.item() if loss is not None and loss.numel() == 1 else None
        self.step.has_backward = True
        self.end()

    def end(self) -> None:
        if not self.models:
            self.finish(Failure(NO_MODEL))
        elif self.step.device == "meta":
            self.finish(Failure("its model is on the meta device, and a step needs values"))
        else:
            self.finish(self.result())
