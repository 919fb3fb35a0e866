"""Compiling needs a process without TRITON_INTERPRET, which the kernel tests set in this one."""

import multiprocessing
import os
import shlex
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
from click.testing import CliRunner
from shim_probes import GENERATED, with_cache

from kgen.cli import main


@pytest.fixture(scope="session")
def worker():
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"):
        os.environ.pop("TRITON_INTERPRET", None)
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        pool.submit(int).result()  # Starts the process while the environment is this one.
    with pool:
        yield pool


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def apart(worker, cache):
    """Calls a function in a process that has no interpreter, no GPU and an empty cache."""

    def call(function, *args, **keywords):
        return worker.submit(with_cache, cache, function, args, keywords).result()

    return call


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """Emits a module of generated/ again with --shared, and returns its path without `.py`."""
    folder = tmp_path_factory.mktemp("shared")

    def emit(name):
        if not (folder / f"{name}.py").exists():
            header = (GENERATED / f"{name}.py").read_text().partition("\n")[0]
            words = shlex.split(header.partition(": kgen ")[2])
            result = CliRunner().invoke(main, [*words, "--shared", "-o", str(folder)])
            assert result.exit_code == 0, result.output
        return folder / name

    return emit


@pytest.fixture(params=["single", "shared"])
def form(request, shared):
    """A module of generated/ in each of its two forms."""
    return shared if request.param == "shared" else GENERATED.joinpath
