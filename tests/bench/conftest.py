"""A stand-in for the GPU's clock, so that all of `kgen bench` runs on the CPU."""

import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / "benchmarks"), str(ROOT / "tests" / "kernels")]

if not torch.cuda.is_available():
    import interpreter_patch

    interpreter_patch.apply()


class FakeCuda:
    """A graph takes as long as its calls said with `spend`, or else 1 ms."""

    def __init__(self):
        self.now, self.spent, self.graphs, self.replayed = 0.0, 0.0, [], []
        self.synchronize = self.empty_cache = lambda: None
        self.stream = nullcontext

    def spend(self, ms):
        self.spent += ms

    def CUDAGraph(self):
        def begin():
            self.spent = 0.0

        def end():
            graph.ms = self.spent or 1.0

        def replay():
            self.now += graph.ms
            self.replayed.append(graph.ms)

        graph = SimpleNamespace(capture_begin=begin, capture_end=end, replay=replay)
        self.graphs.append(graph)
        return graph

    def Event(self, enable_timing):
        event = SimpleNamespace(synchronize=self.synchronize)
        event.record = lambda: setattr(event, "at", self.now)
        event.elapsed_time = lambda end: end.at - event.at
        return event


@pytest.fixture
def fake_gpu(monkeypatch):
    from kgen.bench import run as measure
    from kgen.measure import inputs, machine, timing

    cuda = FakeCuda()
    monkeypatch.setattr(timing, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(timing, "_side_stream", lambda: None)  # The real one is cached.
    monkeypatch.setattr(machine, "require_gpu", lambda: None)
    monkeypatch.setattr(measure, "compile_ahead", lambda jobs, advance: {})
    monkeypatch.setattr(inputs, "MAX_SETS", 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Fake GPU")
    monkeypatch.setattr(torch.cuda, "synchronize", cuda.synchronize)
    return cuda


@pytest.fixture
def job_of():
    """Makes a job from an emit command and a shape, with no file behind it."""
    from dataclasses import replace

    from kgen.cases.case import parse_shape
    from kgen.cases.jobs import Target, make_job
    from kgen.spec.flags import parse_command

    def make(command, shape, backward=False, **choices):
        spec = parse_command(command)
        job = make_job(Target(Path(f"{spec.name}.py"), spec), parse_shape(shape), **choices)
        return replace(job, backward=backward)

    return make
