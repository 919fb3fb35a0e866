"""The functions that are timed: a generated module's, and those that it is held against."""

import gc
import importlib.util
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kgen.cases.jobs import WIDENED, Job, Target, eager_baseline
from kgen.measure import scaled
from kgen.measure.blocks import TABLES
from kgen.measure.inputs import Tensors, scalars
from kgen.measure.quantised import as_arguments, frozen
from kgen.measure.reference import Function, baseline

RESULT = "the result"  # No argument can have this name.
RESULTS_OF_QKV = RESULT, "the result k", "the result v"


@cache
def load_module(path: Path) -> ModuleType:
    # Two files may share a stem, and a module names its torch op after itself.
    name = f"kgen_bench_{zlib.crc32(bytes(path.resolve())):08x}"
    found = importlib.util.spec_from_file_location(name, path)
    if found is None or found.loader is None:
        raise ImportError(f"{path} cannot be imported; give it the suffix .py")
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def contender(job: Job, which: Target | str) -> Function:
    """A module's public function, or a baseline by its name."""
    if isinstance(which, Target):
        function, numbers = which.function(load_module(which.path)), scalars(job)
        return lambda tensors: function(**as_arguments(tensors), **numbers)
    if which in ("torch", WIDENED):
        return baseline(job, which)
    if which == "cublaslt":
        return _fused_activation(job)
    # Every reference is the same code object, and dynamo stops recompiling one after a few.
    torch.compiler.reset()
    gc.collect()  # Old kernels must not be unloaded in the middle of a capture.
    tuned = which == "max-autotune"
    options: dict[str, Any] = {
        "max_autotune": tuned,
        "coordinate_descent_tuning": tuned,
        "autotune_local_cache": False,  # It would keep what a worker timed on a crowded GPU.
    }
    eager = baseline(job, eager_baseline(job))
    return torch.compile(eager, fullgraph=True, dynamic=False, options=options)


def step(function: Function, tensors: Tensors, grad: Tensor | None) -> Tensors:
    """The result and, given its gradient, that of each input."""
    if grad is None:
        return _named(function(tensors))
    # New leaves, since autograd ties a leaf to the stream that first used it.
    leaves = {
        name: x.detach().requires_grad_() for name, x in tensors.items() if _trains(name, tensors)
    }
    results = _named(function(tensors | leaves))
    incoming = [grad] if len(results) == 1 else [_as_heads(grad, x) for x in results.values()]
    grads = torch.autograd.grad(
        [*results.values()], [*leaves.values()], incoming, materialize_grads=True
    )
    found = {name: x.detach() for name, x in results.items()}
    return found | dict(zip(leaves, grads, strict=True))


def _named(results: Tensor | tuple[Tensor, ...]) -> Tensors:
    if isinstance(results, Tensor):
        return {RESULT: results}
    if hasattr(results, "log_prob"):  # As the loss, which can then check it.
        return {RESULT: -results.log_prob.mean()}
    return dict(zip(RESULTS_OF_QKV, results, strict=True))


def _trains(name: str, tensors: Tensors) -> bool:
    is_scaled_mm = tensors.keys() >= set(scaled.UNTRAINED)
    untrained = scaled.UNTRAINED if is_scaled_mm else frozen(tensors)
    is_float = tensors[name].is_floating_point()
    return is_float and name not in untrained and not _is_table(name, tensors)


def _is_table(name: str, tensors: Tensors) -> bool:
    """RoPE's get no gradient, but a user's --input of that name does."""
    return name in TABLES and "q_weight" in tensors


def _as_heads(grad: Tensor, like: Tensor) -> Tensor:
    """The gradients of k and v are the first heads of q's."""
    _, heads, length, size = like.shape
    return grad.view(1, length, -1, size)[:, :, :heads].transpose(1, 2)


@contextmanager
def matmul_precision(job: Job) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision == "tf32"
    matmul.allow_tf32 = job.tf32  # The older setter keeps both of torch's getters working.
    try:
        yield
    finally:
        matmul.allow_tf32 = before


def _fused_activation(job: Job) -> Function:
    op, use_gelu = job.spec.op, job.spec.activation == "gelu_tanh"

    def fused(tensors: Tensors) -> Tensor:
        a, b = (tensors[name] for name in op.operands)
        bias = tensors[str(op.bias)]
        return torch._addmm_activation(bias, a, b.mT if op.weighted else b, use_gelu=use_gelu)

    return fused
