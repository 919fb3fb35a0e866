"""Finding the kernels that a module would launch"""

import dataclasses
import importlib.util
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from kgen.runtime.precompile.calls import _make_call
from kgen.runtime.precompile.families.plain import _PlainFamily
from kgen.runtime.precompile.flags import _FlagValues
from kgen.runtime.precompile.gpus import _TargetGpu
from kgen.runtime.precompile.kernels import _stand_in_driver, _WantedKernel
from kgen.runtime.precompile.progress import _in_threads
from kgen.runtime.precompile.requests import _Sample
from kgen.runtime.tools import (
    _machine_of,
    _on_meta_tensors,
    _pretending,
    _recording,
    _replaced,
)


def _private_copy(path: Path) -> types.ModuleType:
    """Planning spoils a module's kernels, so it never gets the one that you use."""
    # In a package of its own, it also imports its own copy of a shared runtime.
    package = types.ModuleType("_kgen_private")
    package.__path__ = [str(path.parent)]
    sys.modules["_kgen_private"] = package
    sys.modules.pop("_kgen_private._kgen_runtime", None)

    spec: Any = importlib.util.spec_from_file_location("_kgen_private.module", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _gpu_in_the_machine(module: types.ModuleType, function: str) -> _TargetGpu:
    try:
        device = torch.device("cuda", torch.cuda.current_device())
        gpu = _machine_of(module).gpu(function, device)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"give --gpu, since no GPU answers: {error}") from None
    return _TargetGpu(gpu.arch, gpu.sms, gpu.shared)


def _wanted_kernels(
    module: types.ModuleType,
    family: _PlainFamily,
    samples: Sequence[_Sample],
    gpu: _TargetGpu,
    flags: _FlagValues,
) -> list[_WantedKernel]:
    """Makes the samples' calls, and notes each kernel that Triton would compile."""
    kernels: dict[str, _WantedKernel] = {}

    def make_calls(sample: _Sample) -> None:
        for call in family.calls(sample):
            function = getattr(module, call.function or family.facts.function)
            _make_call(function, call, sample.flags)

    def specialise(launch: Any, args: list) -> None:
        launch.kernel.device_caches[gpu]  # Its first use would reset `compile`.
        launch.kernel.compile = note
        launch.kernel.warmup(*args, grid=(launch.programs,), **launch.options)

    def note(source: Any, target: Any, options: dict) -> Any:
        kernel = _WantedKernel(source, target, options)
        kernels[kernel.cache_key()] = kernel
        return source  # Triton remembers this, and so asks once for each kernel.

    with (
        _stand_in_driver(gpu),
        _pretending(module, dataclasses.astuple(gpu)),
        _on_meta_tensors(module),
        _recording(module, specialise, run=False),
        _replaced(module, allows_tf32=lambda: flags.tf32),
        _replaced(module, is_deterministic=lambda: flags.deterministic),
        # A new thread has none of the caller's modes and hooks, but this one is global.
        torch.autograd.set_detect_anomaly(False),
    ):
        _in_threads("planning", make_calls, samples, threads=1)
    return list(kernels.values())
