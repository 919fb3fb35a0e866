"""Runs shims and modules with no GPU, and sees which kernels they ask for.

Triton is imported late, since the kernel tests must set TRITON_INTERPRET first.

A `name` is a module's in shim_modules.py, or the path of another without its `.py`.
"""

import gc
import importlib.util
import io
import os
import runpy
import sys
import uuid
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import astuple
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from unittest import mock

from shim_modules import COMMAND_OF, emitted

from kgen.runtime.planner.problems import _Schedule
from kgen.runtime.precompile.gpus import _TARGET_GPUS
from kgen.runtime.tools import _choosing, _pretending, _recording


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def with_cache(cache, function, args, keywords):
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(cache)):
        result = function(*args, **keywords)
    # torch keeps each module that was ever loaded, and every collection would walk them all.
    gc.collect()
    gc.freeze()
    return result


def path_of(name):
    return emitted(name) if name in COMMAND_OF else Path(name)


def load(name):
    """In a new package, so that a shared runtime is new too."""
    path, package = Path(f"{path_of(name)}.py"), f"app_{uuid.uuid4().hex}"
    sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(path.parent)]
    spec = importlib.util.spec_from_file_location(f"{package}.{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def shim_of(name):
    return load(f"{path_of(name)}_precompile")


def command(name, flags, **environment):
    """Runs a shim as a script. An exception that would be a traceback is raised."""
    path, out, err = f"{path_of(name)}_precompile.py", io.StringIO(), io.StringIO()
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
    """With no C compiler, it leaves out the launchers, which take as long again."""
    with mock.patch.dict(os.environ, CC="no-such-compiler"):
        return shim_of(name).precompile(shapes, **flags)


def planned(name, shapes, **flags):
    """The kernels that a shim looks for in Triton's cache."""
    from triton.runtime.cache import get_cache_key

    found = set()

    def note(source, backend, options, variables):
        found.add(_identity(source, backend.target, vars(options)))
        return get_cache_key(source, backend, options, variables)

    with mock.patch("triton.runtime.cache.get_cache_key", note):
        shim_of(name).precompile(shapes, check=True, **flags)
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

    from kgen.runtime.precompile.kernels import _as_tritons_driver
    from kgen.runtime.precompile.launchers import _load_libcuda_stub

    hits, kernels, compile_kernel = [], [], triton.compiler.compile

    def keep(*args, **keywords):
        kernels.append(compile_kernel(*args, **keywords))
        return kernels[-1]

    with triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
        with _never_launching(name, gpu) as module, mock.patch("triton.compiler.compile", keep):
            program(module)
    _load_libcuda_stub()
    with (
        mock.patch.dict(os.environ, CC="false", TRITON_LIBCUDA_PATH=libcuda_path),
        _as_tritons_driver(CudaDriver()) as driver,
    ):
        for kernel in kernels:
            driver.launcher_cls(kernel.src, kernel.metadata)
    return hits


def compile_every_quantised_tile(kind, gpu):
    """Compiles the widening, and then each tile that this GPU can run. Returns how many tiles.

    One plain product is compiled too, after the widening.
    """
    import torch

    x, pending, compiled = torch.empty(256, 1024, dtype=torch.bfloat16), [], 0

    def choose(product, planned):
        if not hasattr(product.problem, "weight_bytes"):
            return _Schedule(planned.tile)
        if pending:
            return _Schedule(pending.pop())
        pending.extend(product.problem.fitted(product.problem.trusted(product.tiles)))
        return None

    def call():
        with _choosing(module, choose):
            getattr(module, f"linear_{kind}")(x, *module.quantize(x))

    with _never_launching(f"linear_{kind}_bf16", gpu) as module:
        call()
        while pending:
            call()
            compiled += 1
    return compiled


def compile_tunes_first_candidates(gpu):
    """Whether the planner's choice, and then each that `kgen tune` tries first, loads by TMA."""
    import torch

    x, pending = torch.empty(4096, 4096, dtype=torch.bfloat16), []

    def choose(product, planned):
        if not found:
            schedules = product.problem.schedules(product.tiles)
            whole = [each for each in schedules if each.slices == 1 and not each.tail]
            pending.extend(sorted(whole, key=lambda each: product.cost(product.problem, each))[:3])
        schedule = pending.pop() if found else planned
        found.append(schedule.tile.tma)
        return schedule

    found = []
    with _never_launching("linear_gelu_tanh_bf16", gpu) as module:
        while pending or not found:
            with _choosing(module, choose):
                module.linear_gelu_tanh(x, x, x[0])
    return found


@contextmanager
def _never_launching(name, gpu):
    """The module runs as it would on that GPU, up to the moment of each launch."""
    from kgen.runtime.precompile.kernels import _stand_in_driver

    def only_compile(launch, args):
        launch.kernel.warmup(*args, grid=(launch.programs,), **launch.options)

    module, card = load(name), _TARGET_GPUS[gpu]
    with (
        _stand_in_driver(card),
        _pretending(module, astuple(card)),
        _recording(module, only_compile, run=False),
    ):
        yield module


def _identity(source, target, options):
    return source.name, source.hash(), target.arch, str(sorted(options.items()))
