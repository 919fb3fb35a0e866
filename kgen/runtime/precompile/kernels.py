"""Kernels in Triton's cache"""

import ast
import dataclasses
import hashlib
import threading
import types
from collections.abc import Sequence
from typing import Any
from unittest import mock

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.runtime import cache

from kgen.runtime.precompile.damage import _is_whole_file
from kgen.runtime.precompile.gpus import _TargetGpu
from kgen.runtime.precompile.progress import _in_threads


@dataclasses.dataclass(frozen=True)
class _WantedKernel:
    """The arguments of triton.compile."""

    source: Any
    target: GPUTarget
    options: dict

    def cache_key(self) -> str:
        """As triton.compile computes it."""
        backend = triton.compiler.make_backend(self.target)
        options = backend.parse_options(self.options)
        variables = get_cache_invalidating_env_vars()
        key = cache.get_cache_key(self.source, backend, options, variables)
        return hashlib.sha256(key.encode()).hexdigest()

    def is_cached(self) -> bool:
        """Whether its metadata and its binary are both there, and whole."""
        name, entry = self.source.name, cache.get_cache_manager(self.cache_key())
        try:
            paths = entry.get_group(f"{name}.json") or {}
        except ValueError:  # Triton 3.6 raises it for a damaged list of files.
            return False
        binary = triton.compiler.make_backend(self.target).binary_ext
        needed = f"{name}.json", f"{name}.{binary}"
        return all(file in paths and _is_whole_file(paths[file]) for file in needed)

    def forget(self) -> None:
        """Triton would take what is left of a damaged kernel for a hit."""
        entry = cache.get_cache_manager(self.cache_key())
        entry.put_group(f"{self.source.name}.json", {})

    def compile(self) -> Any:
        return triton.compile(self.source, self.target, self.options)


def _compile_kernels(gpu: _TargetGpu, kernels: Sequence[_WantedKernel]) -> list:
    """Each compiled kernel. Triton reads those that it has from its cache."""
    lock, parse = threading.RLock(), ast.parse

    def parse_alone(*args: Any, **keywords: Any) -> Any:
        with lock:  # In Python 3.11, two parses at once can raise SystemError.
            return parse(*args, **keywords)

    with _stand_in_driver(gpu), mock.patch.object(ast, "parse", parse_alone):
        return _in_threads("kernels", _WantedKernel.compile, kernels)


def _stand_in_driver(gpu: _TargetGpu) -> Any:
    """While this is entered, Triton takes `gpu` for the one in the machine."""
    if gpu.is_nvidia:
        target = GPUTarget("cuda", int(gpu.arch.removeprefix("sm_")), warp_size=32)
    else:
        warp_size = 64 if gpu.arch.startswith("gfx9") else 32
        target = GPUTarget("hip", gpu.arch, warp_size)
    driver = types.SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: gpu,  # Triton keeps each device's kernels apart.
        get_current_stream=lambda device: 0,
    )
    return _as_tritons_driver(driver)


def _as_tritons_driver(driver: Any) -> Any:
    return mock.patch.object(triton.runtime.driver, "_active", driver)
