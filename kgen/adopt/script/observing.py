"""The first run, which is unchanged. It notes each product, its lines, and what follows it."""

import inspect
import math
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from kgen.adopt import sites
from kgen.adopt.script.records import Failure, Job, Observation, Place, Product
from kgen.adopt.script.watching import Watcher, frames, is_in_backward, module_of, users_file
from kgen.runtime.swap.layers import _is_lora, _is_model, _own_forward
from kgen.runtime.swap.reads import _op_name
from kgen.spec.flags import DTYPE_ALIASES
from kgen.spec.variant import DTYPES

MATRIX_PRODUCTS = "linear", "addmm", "mm", "matmul", "rmatmul", "bmm", "baddbmm"
OTHER_PRODUCTS = r"einsum|conv\w+d|\w+_attention(_forward)?|lstm|gru|bilinear|grouped_mm"
LOSSES = "cross_entropy", "log_softmax"
NO_ARITHMETIC = r"view|reshape|flatten|contiguous|float|to|type_as|transpose|permute|getitem|chunk"
MOST_OPS_WITHOUT_GRADIENTS = 20_000  # An evaluation may come first, and take long.


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return DTYPE_ALIASES.get(name, name)


def place_of(definition: Any) -> Place:
    """Where a class or a function starts."""
    try:
        file, line = inspect.getfile(definition), inspect.getsourcelines(definition)[1]
    except (OSError, TypeError):  # It was made by exec.
        file, line = "unknown", 0
    return Place(Path(file).resolve(), line)


def place_of_forward(module: nn.Module) -> Place:
    if isinstance(module, torch.jit.ScriptModule):  # Its class has no forward to read.
        return place_of(type(module))
    return place_of(inspect.unwrap(_own_forward(module)))


def is_quantised(model: nn.Module) -> bool:
    return any(getattr(x, "quantization_method", None) for x in model.modules() if _is_model(x))


class Seen:
    def __init__(self) -> None:
        self.products: dict[tuple, Product] = {}
        self.lines: set[Place] = set()
        self.ops = 0


class EachOp(torch.overrides.TorchFunctionMode):
    def __init__(self, note: Callable) -> None:
        super().__init__()
        self.note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor | tuple) and hasattr(func, "__name__"):
            operands = [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, Tensor)]
            first = result[0] if isinstance(result, tuple) and result else result
            if operands and isinstance(first, Tensor) and not first.is_nested:
                self.note(_op_name(func), operands, first)
        return result


class Observer(Watcher):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.seen = {False: Seen(), True: Seen()}  # Without gradients, and with them.
        self.sources: Any = WeakIdKeyDictionary()  # The product that a tensor came from.
        self.has_autocast = self.has_ended = False

    def install(self, finish: Callable[[object], None]) -> None:
        super().install(finish)
        EachOp(self.note_op).__enter__()

    def note_op(self, op: str, operands: list[Tensor], result: Tensor) -> None:
        is_running = getattr(self.calls, "is_running", False)
        trains = self.calls.trains if is_running else torch.is_grad_enabled()
        seen = self.seen[trains]
        if not self.models or self.has_ended or is_in_backward():
            return
        seen.ops += 1
        if not trains and seen.ops > MOST_OPS_WITHOUT_GRADIENTS:
            return
        stack, module = self.stack()
        seen.lines.update(place for place, _ in stack)
        if op in MATRIX_PRODUCTS or re.fullmatch(OTHER_PRODUCTS, op):
            if stack:
                self.sources[result] = self.product(seen, op, operands, result, stack, module)
        elif product := next(filter(None, map(self.sources.get, operands)), None):
            self.sources[result] = product
            if op in LOSSES:
                product.loss = product.loss or op
            elif not re.fullmatch(NO_ARITHMETIC, op):
                product.next_op = product.next_op or op

    def stack(self) -> tuple[list[tuple[Place, str]], str]:
        """The user's lines, each with the module that it called, and the innermost module."""
        stack, called, innermost = [], "", None
        for frame in frames():
            name = self.names.get(id(module_of(frame)))
            innermost = name if innermost is None else innermost
            if file := users_file(frame.f_code.co_filename):
                stack.append((Place(file, frame.f_lineno), called))
                called = ""
            elif frame.f_code.co_name == "_call_impl":
                called = name or ""
        return stack, innermost or ""

    def product(
        self, seen: Seen, op: str, operands: list[Tensor], result: Tensor, stack: list, module: str
    ) -> Product:
        matrices = [x for x in operands if x.dim() > 1 and not x.is_nested]
        held = [x for x in matrices if x.dim() == 2 or op not in MATRIX_PRODUCTS]
        weight = next(filter(None, map(self.parameter_of, reversed(held))), None)
        columns = result.shape[-1] if result.dim() else 1
        found = Product(op, module, weight, stack, columns, dtype_name(result.dtype))
        product = seen.products.setdefault((op, module, weight, stack[0][0]), found)
        if op in MATRIX_PRODUCTS:
            self.has_autocast |= torch.is_autocast_enabled("cuda" if result.is_cuda else "cpu")
            first = operands[1] if op in ("addmm", "baddbmm") else operands[0]
            product.flops += 2 * result.numel() * first.shape[-1]
            product.rows.add(math.prod(result.shape[:-1]))
        return product

    def result(self) -> object:
        seen = self.seen[self.has_trained]
        flops: Counter[str] = Counter()
        for product in seen.products.values():
            flops[product.dtype] += product.flops
        if not flops.total():
            return Failure("its model ran no matrix product that kgen has an op for")
        if (dtype := flops.most_common(1)[0][0]) not in DTYPES:
            return Failure(f"its products run in {dtype}, and kgen has {', '.join(DTYPES)}")

        findings, places = sites.Findings(), {}
        models = [self.described(model) for model in self.models]
        self.has_ended = True  # The probes' ops are not the script's.
        for model in self.models:
            has_adapters = any(map(_is_lora, model.modules()))
            found = sites.find(model, dtype, None, has_adapters)
            self.name_new_parts(model)
            # A module that two models share keeps the name that the first gave it.
            modules = model.named_modules(remove_duplicate=False)
            renamed = {name: self.names[id(x)] for name, x in modules}
            findings.include(found, renamed)
            for name in *found.sites, *found.skipped:
                places[renamed[name]] = place_of_forward(model.get_submodule(name))
        products = [*seen.products.values()]
        facts = products, seen.lines, dtype, findings, places
        modes = self.was_compiled, self.has_autocast, any(map(is_quantised, self.models))
        return Observation(self.step, models, *facts, *modes)

    def described(self, model: nn.Module) -> tuple[str, Place, str]:
        dtypes = dict.fromkeys(dtype_name(x.dtype) for x in model.parameters())
        return type(model).__name__, place_of(type(model)), " and ".join(dtypes)
