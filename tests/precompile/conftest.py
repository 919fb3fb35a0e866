"""Compiling needs a process without TRITON_INTERPRET, which the kernel tests set in this one."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import pytest
from shim_modules import emitted
from shim_probes import with_cache


@pytest.fixture(scope="session")
def with_cache_at():
    """Calls a function in the one process that has no interpreter and no GPU."""
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"):
        os.environ.pop("TRITON_INTERPRET", None)
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        pool.submit(int).result()  # Starts the process while the environment is this one.

    def call(cache, function, /, *args, **keywords):
        return pool.submit(with_cache, cache, function, args, keywords).result()

    with pool:
        yield call


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def apart(with_cache_at, cache):
    """Calls a function in that process, with a cache that is empty when the test starts."""
    return partial(with_cache_at, cache)


@pytest.fixture(params=[False, True], ids=["single", "shared"])
def form(request):
    """Gives a module's path in each of its two forms."""
    return partial(emitted, shared=request.param)
