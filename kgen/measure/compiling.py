"""Fills Triton's and Inductor's disk caches from parallel processes, before any timing."""

import multiprocessing
import os
import signal
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import suppress
from typing import NamedTuple

import torch
import triton

from kgen.cases.jobs import Job, Target
from kgen.measure.contenders import contender, matmul_precision, step
from kgen.measure.inputs import make_grad, make_inputs, moved_bytes
from kgen.measure.results import describe

MAX_WORKERS = 16
MIN_JOBS = 3  # Fewer compile in less time than workers take to start.
WORKER_BYTES = 2**30  # A CUDA context.
SCRATCH_FACTOR = 3  # A call's peak memory over its inputs and outputs.


class Outcome(NamedTuple):
    error: str | None = None
    worker_lost: bool = False


def compile_ahead(jobs: Sequence[Job], advance: Callable[[], None]) -> dict[Job, str]:
    """Calls each job's functions once. Returns the error of each job whose module raised."""
    pin_triton()
    if len(jobs) < MIN_JOBS:
        return {}
    waiting, errors = _spread(jobs), dict[Job, str]()
    suspects: list[Job] = []
    while waiting:
        suspects += _run_pool(waiting, errors, advance, MAX_WORKERS)
    while suspects:  # A crash ends every job in the pool. Alone, the one to blame shows.
        errors |= dict.fromkeys(_run_pool(suspects, errors, lambda: None, 1), "its process died")
    return errors


def free_memory() -> int:
    return torch.cuda.mem_get_info()[0]


def call_once(job: Job) -> Outcome:
    torch.cuda.synchronize()  # A fault of this worker's last job must not be blamed on this one.
    error = None
    with matmul_precision(job):
        try:
            _call(job, job.target)
        except torch.OutOfMemoryError:
            pass  # It may fit once it has the GPU to itself.
        except Exception as raised:
            error = describe(raised)
        else:
            # Not max-autotune: it would keep choices that it timed on a crowded GPU.
            for baseline in job.baselines:
                if baseline == "compile" or isinstance(baseline, Target):
                    with suppress(Exception):  # It is reported when it is timed.
                        _call(job, baseline)
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except RuntimeError:  # A kernel's fault ruins the whole CUDA context.
        return Outcome(error, worker_lost=True)
    return Outcome(error)


def _call(job: Job, which: Target | str) -> None:
    step(contender(job, which), make_inputs(job, seed=None), make_grad(job, seed=None))
    torch.cuda.synchronize()


def pin_triton() -> None:
    """Inductor moves both on its first compile, after which our kernels would miss the cache."""
    os.environ.setdefault("TRITON_CACHE_DIR", triton.knobs.cache.dir)
    if torch.version.cuda:
        os.environ.setdefault("TRITON_PTXAS_PATH", triton.knobs.nvidia.ptxas.path)


def _start_worker() -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to report.


def _spread(jobs: Sequence[Job]) -> list[Job]:
    """The slowest first, then modules in turn, so that workers seldom compile the same kernel."""
    seen, turns = Counter[Target](), {}
    for job in jobs:
        turns[job] = -1 if "compile" in job.baselines else seen[job.target]
        seen[job.target] += 1
    return sorted(jobs, key=turns.__getitem__)


def _run_pool(
    waiting: list[Job], errors: dict[Job, str], advance: Callable[[], None], most: int
) -> list[Job]:
    """Takes jobs from `waiting` until none is left or a worker is lost. Returns those cut off."""
    free = free_memory()
    workers = min(most, os.cpu_count() or 1, len(waiting), free // (4 * WORKER_BYTES) or 1)
    budget = (free - workers * WORKER_BYTES) * 0.8 / SCRATCH_FACTOR
    running: dict[Future[Outcome], Job] = {}
    healthy, cut_off = True, []
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker) as pool:
        while running or (waiting and healthy):
            if healthy and len(running) < workers:
                room = budget - sum(moved_bytes(job) for job in running.values())
                job = next((j for j in waiting if not running or moved_bytes(j) <= room), None)
                if job:
                    try:
                        running[pool.submit(call_once, job)] = job
                        waiting.remove(job)
                    except BrokenExecutor:
                        healthy = False
                    continue
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job = running.pop(future)
                outcome = Outcome(worker_lost=True) if future.exception() else future.result()
                if outcome.error:
                    errors[job] = outcome.error
                elif outcome.worker_lost:
                    cut_off.append(job)
                healthy &= not outcome.worker_lost
                advance()
    return cut_off
