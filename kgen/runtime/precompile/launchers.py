"""Launchers

Triton launches a kernel through small C extensions. It builds them on a kernel's
first launch, and keeps them in its cache.
"""

import atexit
import ctypes
import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
import triton.runtime.build as _c_build

from kgen.runtime.precompile.damage import _is_whole_file
from kgen.runtime.precompile.gpus import _TargetGpu
from kgen.runtime.precompile.kernels import _as_tritons_driver
from kgen.runtime.precompile.progress import _in_threads, _say

_LAUNCHER_ERRORS = ImportError, OSError, RuntimeError, subprocess.CalledProcessError


def _build_launchers(gpu: _TargetGpu, compiled: Sequence) -> None:
    """Without a C compiler it only says so, since the kernels are still of use."""
    variables = {}
    try:
        if _lacks_libcuda(gpu):
            stub_folder = _load_libcuda_stub()
            variables["LIBRARY_PATH"] = stub_folder
            if not triton.knobs.nvidia.libcuda_path:
                variables["TRITON_LIBCUDA_PATH"] = stub_folder
        _load_launchers(gpu, compiled, variables, _c_build._load_module_from_path)
    except _LAUNCHER_ERRORS as error:
        _say(f"Triton's launchers were not built, so --check will fail: {error}")
        _say("The first call will build them, and needs a C compiler and Python.h.")

    keys_by_libcuda_folder = not triton.__version__.startswith(("3.6.", "3.7."))
    if keys_by_libcuda_folder and "TRITON_LIBCUDA_PATH" in variables:
        _say("This Triton may build its launchers again, and so need a C compiler,")
        _say("unless TRITON_LIBCUDA_PATH names libcuda's folder here and at run time.")


def _has_launchers(gpu: _TargetGpu, compiled: Sequence) -> bool:
    """It builds nothing, and so takes no C compiler."""
    variables, load = {}, _c_build._load_module_from_path
    if _lacks_libcuda(gpu):  # A launcher can then be found, but not loaded.
        libcuda_folder = triton.knobs.nvidia.libcuda_path or os.devnull
        variables["TRITON_LIBCUDA_PATH"] = libcuda_folder
        load = mock.MagicMock()
    absent = FileNotFoundError("one is missing or damaged")
    try:
        with mock.patch.object(_c_build, "_build", side_effect=absent):
            _load_launchers(gpu, compiled, variables, load)
    except _LAUNCHER_ERRORS as error:
        _say(f"Triton's launchers: {error}")
        _say("Precompile with a C compiler and Python.h. From Triton 3.8,")
        _say("also set TRITON_LIBCUDA_PATH as it will be at run time.")
        return False
    return True


def _load_launchers(
    gpu: _TargetGpu, compiled: Sequence, variables: dict[str, str], load: Callable
) -> None:
    """Triton builds each one that `load` cannot load from its cache."""

    def load_if_whole(name: str, path: str) -> Any:
        if not _is_whole_file(path):  # Loading it could crash the process.
            raise ImportError(f"{path} is damaged")
        return load(name, path)

    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(_c_build, "_load_module_from_path", load_if_whole),
    ):
        backend = triton.backends.backends["nvidia" if gpu.is_nvidia else "amd"]
        driver = backend.driver()  # It loads an extension of its own.

        def load_launcher(kernel: Any) -> None:
            driver.launcher_cls(kernel.src, kernel.metadata)

        with _as_tritons_driver(driver):
            _in_threads("launchers", load_launcher, compiled)


def _lacks_libcuda(gpu: _TargetGpu) -> bool:
    has_driver = torch.version.cuda and torch.cuda.is_available()
    return gpu.is_nvidia and not has_driver


@functools.cache
def _load_libcuda_stub() -> str:
    """Gives its folder. To link a launcher takes only the names in NVIDIA's library."""
    header = Path(triton.__file__).parent / "backends/nvidia/include/cuda.h"
    names = set(re.findall(r"\bcu[A-Z]\w+", header.read_text("utf-8")))
    no_device = 100  # CUDA's code for that error.
    code = "".join(f"int {name}() {{ return {no_device}; }}" for name in names)

    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    flags = "-shared -fPIC -Wl,-soname,libcuda.so.1 -o libcuda.so.1 -xc -"
    command = [os.getenv("CC", "cc"), *flags.split()]
    subprocess.run(command, input=code, text=True, cwd=folder.name, check=True)
    ctypes.CDLL(f"{folder.name}/libcuda.so.1")
    return folder.name
