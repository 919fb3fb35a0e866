"""Takes jobs through compiling, checking and timing."""

import gc
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from kgen.bench.report import Report
from kgen.cases.jobs import Job
from kgen.measure.accuracy import check
from kgen.measure.compiling import compile_ahead
from kgen.measure.contenders import contender, matmul_precision, step
from kgen.measure.inputs import make_sets
from kgen.measure.results import Result, Timing, describe
from kgen.measure.timing import time_eagerly, time_pair

Method = Callable[[Job], Iterator[Timing]]


def device_time(job: Job) -> Iterator[Timing]:
    """Checks the module, then times it against each baseline, one pair at a time."""
    sets = make_sets(job)
    ours = partial(step, contender(job, job.target))
    check(job, ours, *sets[0])
    for baseline in job.baselines:
        theirs = partial(step, contender(job, baseline))
        first, second = ([partial(side, *each) for each in sets] for side in (theirs, ours))
        if job.spec.op.grouped and job.case.dtype != "bf16":  # torch's then waits for the GPU.
            yield Timing(str(baseline), *time_eagerly(first[0], second[0]))
        else:
            yield Timing(str(baseline), *time_pair(first, second))


def measure(jobs: Sequence[Job], report: Report, method: Method = device_time) -> None:
    """Adds each job's result to the report. A job that raises does not stop the rest."""
    with report.progress("Compiling", len(jobs)) as advance:
        errors = compile_ahead(jobs, advance)
    with report.progress("Timing", len(jobs)) as advance:
        for job in jobs:
            # A kernel that faulted in a worker would take this process's CUDA context down too.
            report.add(Result(job, error=errors[job]) if job in errors else attempt(job, method))
            advance()


def attempt(job: Job, method: Method) -> Result:
    result = Result(job)
    try:
        with matmul_precision(job):
            for timing in method(job):
                result.timings.append(timing)
    except Exception as error:
        result.error = describe(error)
    if result.error:
        gc.collect()  # A traceback's cycles hold on to tensors and graphs.
    return result
