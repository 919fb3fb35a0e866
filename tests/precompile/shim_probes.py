"""Runs shims and modules with no GPU, and sees which kernels they ask for.

Only this file and tile_probes.py know private names. They import Triton late, since the kernel
tests must set TRITON_INTERPRET first.

A `name` is a module's in generated/, or the absolute path of another without its `.py`.
"""

import importlib.util
import io
import os
import runpy
import sys
import uuid
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import NamedTuple
from unittest import mock

GENERATED = Path(__file__).parents[2] / "generated"


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def with_cache(cache, function, args, keywords):
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(cache)):
        return function(*args, **keywords)


def load(name):
    """In a new package, so that a shared runtime is new too."""
    path, package = GENERATED / f"{name}.py", f"app_{uuid.uuid4().hex}"
    sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(path.parent)]
    spec = importlib.util.spec_from_file_location(f"{package}.{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def shim_of(name):
    return load(f"{name}_precompile")


def _engine(shim):
    return shim._shim.load.__globals__


def known_gpus():
    return _engine(shim_of("mm_bf16"))["_GPUS"]


def command(name, flags, **environment):
    """Runs a shim as a script. An exception that would be a traceback is raised."""
    path, out, err = str(GENERATED / f"{name}_precompile.py"), io.StringIO(), io.StringIO()
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(sys, "argv", [path, *flags.split()]),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as ending:
            return Outcome(ending.code, out.getvalue(), err.getvalue())


def compile_kernels(name, shapes, **flags):
    """Leaves out the launchers, which take as long again."""
    shim = shim_of(name)
    _engine(shim)["_build_launchers"] = mock.Mock()
    return shim.precompile(shapes, **flags)


def planned(name, shapes, **flags):
    """The kernels that a shim would compile."""
    shim, found = shim_of(name), set()
    _engine(shim)["_is_missing"] = lambda kernel, forget: found.add(_identity(*kernel)) or 0
    _engine(shim)["_has_launchers"] = mock.Mock()
    shim.precompile(shapes, check=True, **flags)
    return found


def launched(name, program, gpu="h100"):
    """The kernels that `program(module)` asks Triton for, on real tensors in host memory."""
    found = set()

    def note(source, target, options):
        found.add(_identity(source, target, options))
        return source

    with _never_launching(name, gpu) as module, mock.patch("triton.compiler.compile", note):
        program(module)
    return found


def cache_hits(name, program, libcuda_path, gpu="h100"):
    """Whether the cache held each kernel of `program`. A missing launcher is an error."""
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    hits, kernels, compile_kernel = [], [], triton.compiler.compile

    def keep(*args, **keywords):
        kernels.append(compile_kernel(*args, **keywords))
        return kernels[-1]

    with triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
        with _never_launching(name, gpu) as module, mock.patch("triton.compiler.compile", keep):
            program(module)
    _engine(shim_of(name))["_load_libcuda_stub"]()
    with (
        mock.patch.dict(os.environ, CC="false", TRITON_LIBCUDA_PATH=libcuda_path),
        _driver(CudaDriver()) as driver,
    ):
        for kernel in kernels:
            driver.launcher_cls(kernel.src, kernel.metadata)
    return hits


def compile_every_narrow_tile(kind, gpu):
    """Compiles each tile that this GPU can run, and then the widening. Returns how many tiles."""
    import torch

    x, fitted = torch.empty(256, 1024, dtype=torch.bfloat16), []

    def choose(problem, _, tile):
        fitted.extend(found := [*problem.fitted([tile])])
        return module._Schedule(*found) if found else module._Schedule(fitted[-1])

    with _never_launching(f"linear_{kind}_bf16", gpu) as module:
        weight, scale = module.quantize(x)
        for tile in sorted(module._NARROW_TILES, key=lambda tile: (tile.tma, tile.m)):
            module._machine.plans.clear()
            module._choose_narrow = partial(choose, tile=tile)
            getattr(module, f"linear_{kind}")(x, weight, scale)
        module._widen(weight, scale, x.dtype)
    return len(fitted)


@contextmanager
def _never_launching(name, gpu):
    """The module runs as it would on that GPU, up to the moment of each launch."""
    import triton
    from triton.backends.compiler import GPUTarget

    module, card, run = load(name), known_gpus()[gpu], triton.JITFunction.run
    runtime = getattr(module, "_rt", module)
    runtime._machine.gpu = lambda function, device: runtime._Gpu(*card)
    nvidia = card[0].startswith("sm_")
    target = GPUTarget("cuda", int(card[0][3:]), 32) if nvidia else GPUTarget("hip", card[0], 64)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=int, get_current_stream=int
    )

    def only_compile(kernel, *args, **options):
        run(kernel, *args, **options | {"warmup": True})

    with _driver(driver), mock.patch.object(triton.JITFunction, "run", only_compile):
        yield module


def _driver(driver):
    import triton

    return mock.patch.object(triton.runtime.driver, "_active", driver)


def _identity(source, target, options):
    return source.name, source.hash(), target.arch, str(sorted(options.items()))
