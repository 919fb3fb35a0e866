"""Runs in the script's process, and tells `kgen scan` of each product, as a line of JSON.

It wraps torch's own kernels in the dispatcher, and so sees every thread. A torch mode would see
one, and would change the results: under a mode, fast paths and torch.compile are switched off.
"""

import functools
import json
import math
import os
import sys
import sysconfig
import threading
from collections.abc import Callable
from contextlib import suppress
from runpy import run_path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

_C: Any = torch._C
Kernel = Callable[..., Tensor]
Product = dict[str, Any]  # The fields of kgen.scan.rows.Product.

# torch's ops, each with kgen's name for it and the order of its first arguments. Those that
# are not read are called _.
OPS = {
    "linear": ("linear", "a b bias"),
    "mm": ("mm", "a b"),
    "mv": ("mm", "a b"),
    "_int_mm": ("scaled_mm", "a b"),
    "_scaled_mm": ("scaled_mm", "a b scale_a scale_b bias"),
    "_scaled_mm_v2": ("scaled_mm", "a b scale_a _ _ scale_b _ _ bias"),
    "addmm": ("addmm", "bias a b"),
    "addmm_": ("addmm", "bias a b"),
    "_addmm_activation": ("addmm", "bias a b"),
    "bmm": ("bmm", "a b"),
    "baddbmm": ("baddbmm", "bias a b"),
    "baddbmm_": ("baddbmm", "bias a b"),
    "_grouped_mm": ("grouped_mm", "a b offs"),
}
MATHS = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}
ACTIVATIONS = "relu", "relu_", "gelu", "gelu_", "silu", "silu_"
FOLDER = os.path.dirname(__file__)
STDLIB = sysconfig.get_path("stdlib")
TORCH = os.path.dirname(torch.__file__)
# These come after autocast, and before `linear` falls apart into other ops.
AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradMeta")
ALL_KEYS = _C._dispatch_keyset_full()
BELOW_BACKEND_SELECT = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)


def describe(
    op: str, result: Tensor, a: Tensor, b: Tensor, bias: Any = None, **others: Any
) -> Product:
    operands = {"a": a, "b": b, "bias": bias}
    trained = [name for name, x in operands.items() if x is not None and x.requires_grad]
    if op == "linear":
        sizes = linear_sizes(a, b)
    elif op == "grouped_mm":
        sizes = grouped_sizes(a, b, others.get("offs"))
    else:
        sizes = matrix_sizes(a, b)
    dtype, kind_of_math = a.dtype, None
    if op == "scaled_mm":  # Its dtype is its result's. Whoever gets int32 goes on to scale it.
        dtype = torch.bfloat16 if result.dtype == torch.int32 else result.dtype
        kind_of_math = math_of(a, b, others.get("scale_a"), others.get("scale_b"))
    return {
        "op": op,
        **sizes,
        "dtype": str(dtype).removeprefix("torch."),
        "math": kind_of_math,
        "bias": "none" if bias is None else "column" if op == "linear" else bias_form(bias),
        "grads": " ".join(trained) if torch.is_grad_enabled() else "",
    }


def math_of(a: Tensor, b: Tensor, scale_a: Any, scale_b: Any) -> str | None:
    """The --math of the scaled_mm that takes these, if one does."""
    scales_fit = is_plain_scale(scale_a, a.shape[0]) and is_plain_scale(scale_b, b.shape[1])
    return MATHS.get(a.dtype) if scales_fit and a.dtype == b.dtype else None


def is_plain_scale(scale: Tensor | list[Tensor] | None, count: int) -> bool:
    """One value or `count` of them, and not one for each block. F.scaled_mm passes a list."""
    if scale is None:
        return True
    levels = scale if isinstance(scale, list) else [scale]
    return all(x.dtype == torch.float32 and x.numel() in (1, count) for x in levels)


def line_of_caller(frame: Any) -> str:
    """The innermost line that is neither torch's nor Python's."""
    while frame:
        file = frame.f_code.co_filename
        is_standard = file.startswith(STDLIB) and "-packages" not in file
        if not (is_standard or file.startswith((TORCH + os.sep, FOLDER, "<"))):
            return f"{os.path.abspath(file)}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def matrix_sizes(a: Tensor, b: Tensor) -> Product:
    return {
        "batch": a.shape[0] if a.dim() == 3 else None,
        "m": a.shape[-2],
        "n": b.shape[-1] if b.dim() > 1 else 1,
        "k": a.shape[-1],
        "layout": layout(a) + layout(b),
    }


def linear_sizes(input: Tensor, weight: Tensor) -> Product:
    # Leading dimensions are folded by a copy, unless their rows are already in order.
    rows = layout(input) if math.prod(input.shape[:-2]) == 1 else "N"
    return {
        "batch": None,
        "m": math.prod(input.shape[:-1]),
        "n": math.prod(weight.shape[:-1]),
        "k": input.shape[-1],
        "layout": rows + ("T" if layout(weight) == "N" else "N"),
    }


def grouped_sizes(a: Tensor, b: Tensor, offs: Any) -> Product:
    """As the shim takes them: `m` is the size that the groups divide."""
    sizes = matrix_sizes(a, b)
    if offs is None:
        return sizes | {"op": "bmm"}
    sizes["batch"] = offs.shape[0]
    if a.dim() == 3:
        return sizes | {"layout": None}  # The groups divide N, which no layout describes.
    if b.dim() == 2:
        return sizes | {"m": sizes["k"], "k": sizes["m"], "layout": "TN"}
    return sizes | {"layout": "N" + layout(b)}


def layout(x: Tensor) -> str:
    return "T" if x.dim() > 1 and x.stride(-2) == 1 and x.stride(-1) != 1 else "N"


def bias_form(bias: Tensor) -> str:
    varies = [size > 1 and step > 0 for size, step in zip(bias.shape, bias.stride(), strict=True)]
    *_, by_row, by_column = False, False, *varies
    return "column" if not by_row else "full" if by_column else "row"


def is_dense(x: Tensor) -> bool:
    """A subclass or a tensor of vmap's is passed over, for the plain products that it runs."""
    subclass = _C._dispatch_keys(x).has(_C.DispatchKey.Python)
    wraps = subclass or _C._functorch.is_functorch_wrapped_tensor(x)
    return not wraps and not x.is_nested and x.layout == torch.strided


def hide_own_frames(error: BaseException) -> None:
    while error.__traceback__ and error.__traceback__.tb_frame.f_globals is globals():
        error.__traceback__ = error.__traceback__.tb_next


def uncompiled(function: Callable) -> Callable:
    """Or torch.compile would take it for a function of the script's."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


class Recorder(threading.local):
    # While a product runs: the autograd nodes of the products that it is made of.
    nodes: list[Any] | None = None
    # The last product that has no autograd graph to show what follows it, and its memory.
    latest: tuple[Product, StorageWeakRef] | None = None

    def __init__(self, pipe: int) -> None:
        self.pipe = pipe

    def watch(self, op: str, roles: str, original: Kernel, allowed_keys: Any) -> Kernel:
        def kernel(keys: Any, *args: Any, **keywords: Any) -> Tensor:
            operands = dict(zip(roles.split(), args, strict=False))
            outermost = self.nodes is None and self.is_real(operands)
            try:
                if outermost:
                    self.nodes = []
                result = original(keys & allowed_keys, *args, **keywords)
                with _C.DisableTorchFunction():  # The script's modes see nothing of this.
                    if self.nodes is not None and op != "linear" and result.grad_fn:
                        self.nodes.append(result.grad_fn)
                    if outermost:
                        product = describe(op, result, **operands)
                        self.record(product, result, sys._getframe().f_back)
                return result
            except BaseException as error:
                hide_own_frames(error)
                raise
            finally:
                if outermost:
                    self.nodes = None

        return uncompiled(kernel)

    def watch_activation(self, name: str, original: Kernel) -> Kernel:
        def kernel(keys: Any, x: Tensor, **keywords: Any) -> Tensor:
            if self.latest and self.is_real({"x": x}):
                with _C.DisableTorchFunction():
                    if StorageWeakRef(x.untyped_storage()) == self.latest[1]:
                        is_tanh = keywords.get("approximate") == "tanh"
                        self.send("fusion", self.latest[0], "gelu_tanh" if is_tanh else name)
            return original(keys & BELOW_BACKEND_SELECT, x, **keywords)

        return uncompiled(kernel)

    def watch_backward(self, original: Callable) -> Callable:
        fusions = run_path(os.path.join(FOLDER, "fusions.py"))["fusions"]

        @functools.wraps(original)
        def backward(tensors: Any, *args: Any, **keywords: Any) -> None:
            with _C.DisableTorchFunction():
                roots = tensors if isinstance(tensors, list | tuple) else [tensors]
                for product, fusion in fusions([getattr(x, "grad_fn", None) for x in roots]):
                    self.send("fusion", product, fusion)
            try:
                original(tensors, *args, **keywords)
            except BaseException as error:
                hide_own_frames(error)
                raise

        return uncompiled(backward)

    def is_real(self, operands: dict[str, Any]) -> bool:
        if torch._guards.CompileContext.try_get():
            self.send("compiled", None, None)
            return False
        with _C.DisableTorchFunction():
            return all(is_dense(x) for x in operands.values() if isinstance(x, Tensor))

    def record(self, product: Product, result: Tensor, caller: Any) -> None:
        product["line"] = line_of_caller(caller)
        node = _C._current_autograd_node()
        # A hook, or a checkpoint that runs its forward again, has a Python frame of its own.
        by_formula = node and (caller is None or caller.f_code.co_name == "_engine_run_backward")
        owner = node.metadata.get("kgen") if by_formula else None
        if by_formula or (node and not torch.is_grad_enabled()):
            self.send("backward", product, owner)
        else:
            self.send("forward", product, None)
            owner = product
            memory = StorageWeakRef(result.untyped_storage())
            self.latest = None if result.grad_fn else (product, memory)
        for own_node in self.nodes or ():
            own_node.metadata["kgen"] = owner

    def send(self, event: str, product: Product | None, detail: Product | str | None) -> None:
        """At once and in one write, so that a crash loses nothing and processes do not mix."""
        with suppress(OSError):  # This process has outlived the scan.
            os.write(self.pipe, json.dumps([event, product, detail]).encode() + b"\n")


def start(pipe: int) -> torch.library.Library:
    recorder, library = Recorder(pipe), torch.library.Library("aten", "IMPL")
    for name, (op, roles) in OPS.items():
        packet = getattr(torch.ops.aten, name)
        for overload in (getattr(packet, each) for each in packet.overloads()):
            for key in AUTOGRAD_KEYS:
                original = torch.library.get_kernel(overload, key).call_boxed
                kernel = recorder.watch(op, roles, original, ALL_KEYS)
                library.impl(overload, kernel, key, with_keyset=True)
            # Inference mode skips autograd's keys, but nothing skips this one.
            redispatch = overload._handle.redispatch_boxed
            kernel = recorder.watch(op, roles, redispatch, BELOW_BACKEND_SELECT)
            library.impl(overload, kernel, "BackendSelect", with_keyset=True)
    for name in ACTIVATIONS:
        overload = getattr(torch.ops.aten, name).default
        kernel = recorder.watch_activation(name.rstrip("_"), overload._handle.redispatch_boxed)
        library.impl(overload, kernel, "BackendSelect", with_keyset=True)
    torch.autograd.backward = recorder.watch_backward(torch.autograd.backward)
    return library


with suppress(OSError):  # This process began after the scan's end, or was not told of its pipe.
    PIPE = os.open(os.getenv("KGEN_SCAN_PIPE", ""), os.O_WRONLY | os.O_NONBLOCK)
    os.set_blocking(PIPE, True)
    LIBRARY = start(PIPE)  # Its kernels last as long as it does.
