"""The process in which the script runs: `python -m kgen.adopt.script.child JOB`."""

import linecache
import multiprocessing
import os
import pickle
import random
import sys
import traceback
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source, find_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn

from kgen.adopt.script.overlay import Overlay
from kgen.adopt.script.records import RESULT, Failure, Job


def main(job: Job) -> None:
    Overlay(job.scratch).install()  # First, since libraries keep the functions that it replaces.

    from kgen.adopt.script.observing import Observer
    from kgen.adopt.script.trying import Trier

    watcher = Observer(job) if job.patched is None else Trier(job)
    watcher.install(finish=lambda result: _finish(job, result))
    sys.modules[job.swap_module] = watcher.swap_module()
    _use_sources(job.patched or {})
    _seed()
    try:
        _run(job)
    except SystemExit as ending:
        if ending.code:
            _finish(job, Failure(f"it exited with {ending.code!r}"))
    except Exception as error:  # The script's own.
        traceback.print_exception(type(error), error, _without_own_frames(error))
        _finish(job, Failure(f"{type(error).__name__}: {error}".partition("\n")[0]))
    watcher.end()


def _finish(job: Job, result: object) -> NoReturn:
    """At once, so that no `finally` and no exit handler of the script saves anything."""
    (job.scratch / RESULT).write_bytes(pickle.dumps(result))
    for worker in multiprocessing.active_children():
        worker.terminate()
    for stream in sys.stdout, sys.stderr:
        stream.flush()
    os._exit(0)


def _use_sources(sources: dict[Path, bytes]) -> None:
    """Imports read these in place of the files."""
    read_file = SourceFileLoader.get_code

    def get_code(loader: Any, name: str) -> CodeType | None:
        source = sources.get(Path(loader.path).resolve())
        if source is None:
            return read_file(loader, name)
        lines = [f"{line}\n" for line in decode_source(source).split("\n")]
        linecache.cache[loader.path] = len(source), None, lines, loader.path
        return compile(source, loader.path, "exec", dont_inherit=True)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


def _seed() -> None:
    """So that a script with no seed of its own does the same twice."""
    import torch

    random.seed(0)
    torch.manual_seed(0)
    if find_spec("numpy"):
        import numpy

        numpy.random.seed(0)


def _run(job: Job) -> None:
    """As `python SCRIPT ARGS` would."""
    path, module = os.path.abspath(job.script), ModuleType("__main__")
    module.__file__, module.__loader__ = path, SourceFileLoader("__main__", path)
    sys.argv, sys.path[0] = [job.script, *job.args], os.path.dirname(os.path.realpath(path))
    sys.modules["__main__"] = module
    module.__loader__.exec_module(module)


def _without_own_frames(error: Exception) -> Any:
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_filename.startswith((__file__, "<frozen")):
        entry = entry.tb_next
    return entry


if __name__ == "__main__":
    OWN_MODULE = sys.modules[__name__]  # The script takes its name.
    main(pickle.loads(Path(sys.argv[1]).read_bytes()))
