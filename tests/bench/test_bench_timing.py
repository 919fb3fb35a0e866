"""The order and the arithmetic of timing, on a fake clock; and the sharing out of compiles."""

import threading
import time
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch

from kgen.measure import compiling, timing
from kgen.measure.compiling import Outcome
from kgen.measure.inputs import moved_bytes


def test_short_calls_are_repeated_in_a_graph_and_reported_singly(fake_gpu):
    first, second = ([partial(fake_gpu.spend, ms)] * 3 for ms in (0.02, 0.01))
    assert timing.time_pair(first, second) == pytest.approx((20, 10))
    assert min(fake_gpu.replayed[-40:]) >= timing.GRAPH_MS


def test_slow_calls_get_few_rounds_and_take_turns_to_start(fake_gpu):
    timing.time_pair([partial(fake_gpu.spend, 180)], [partial(fake_gpu.spend, 90)])
    assert fake_gpu.replayed == [180, 90] + [180, 90, 90, 180, 180, 90]


@pytest.fixture
def pools(monkeypatch):
    """Threads stand in for the worker processes."""
    started = []

    def pool(workers, context, initializer):
        started.append(ThreadPoolExecutor(workers))
        return started[-1]

    monkeypatch.setattr(compiling, "ProcessPoolExecutor", pool)
    monkeypatch.setattr(compiling, "free_memory", lambda: 80 * 2**30)
    monkeypatch.setattr(compiling, "pin_triton", lambda: None)
    monkeypatch.setattr(compiling.os, "cpu_count", lambda: 4)
    return started


def test_huge_cases_compile_alone(job_of, pools, monkeypatch):
    jobs = [job_of("mm", f"{m},65536,65536") for m in (1, 60_000, 60_001, 2, 10**6)]
    running, crowds, lock = [], [], threading.Lock()

    def call_once(job):
        with lock:
            running.append(job)
            crowds.append(list(running))
        time.sleep(0.02)
        running.remove(job)
        return Outcome()

    monkeypatch.setattr(compiling, "call_once", call_once)
    assert compiling.compile_ahead(jobs, lambda: None) == {}
    assert {crowd[-1] for crowd in crowds} == set(jobs)
    assert all(len(crowd) == 1 or sum(map(moved_bytes, crowd)) < 25 * 2**30 for crowd in crowds)


def test_a_lost_worker_is_replaced_and_its_case_reported(job_of, pools, monkeypatch):
    jobs, done = [job_of("mm", f"{m},8,8") for m in range(1, 10)], []

    def call_once(job):
        return Outcome("fault", worker_lost=True) if job is jobs[0] else Outcome()

    monkeypatch.setattr(compiling, "call_once", call_once)
    monkeypatch.setattr(compiling.os, "cpu_count", lambda: 1)
    assert compiling.compile_ahead(jobs, lambda: done.append(1)) == {jobs[0]: "fault"}
    assert (len(done), len(pools)) == (9, 2)


def test_only_the_case_that_kills_its_worker_is_blamed(job_of, pools, monkeypatch):
    jobs, crashed = [job_of("mm", f"{m},8,8") for m in range(1, 5)], threading.Event()

    def call_once(job):
        if job is jobs[0]:
            crashed.set()
        if job is jobs[0] or (len(pools) == 1 and crashed.wait()):
            raise BrokenExecutor
        return Outcome()

    monkeypatch.setattr(compiling, "call_once", call_once)
    assert compiling.compile_ahead(jobs, lambda: None) == {jobs[0]: "its process died"}


@pytest.mark.parametrize(
    ("raised", "error"),
    [("ValueError('no tile')", "ValueError: no tile"), ("torch.OutOfMemoryError()", None)],
)
def test_a_worker_reports_errors_but_not_a_crowded_gpu(job_of, fake_gpu, tmp_path, raised, error):
    path = tmp_path / "broken.py"
    path.write_text(f"import torch\ndef mm(input, mat2): raise {raised}")
    job = job_of("mm --dtype fp32", "8,8,8")
    job = replace(job, target=replace(job.target, path=path), tf32=True)
    assert compiling.call_once(job) == Outcome(error)
    assert torch.backends.cuda.matmul.fp32_precision != "tf32"
