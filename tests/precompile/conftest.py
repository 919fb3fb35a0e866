"""Compiling needs a process without TRITON_INTERPRET, which the kernel tests set in this one."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
from shim_probes import with_cache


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
