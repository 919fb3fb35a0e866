"""Runs `kgen tune` in Triton's interpreter, against a clock that each test sets."""

import shlex
import sys
from functools import cache
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

from kgen.cli import main
from kgen.codegen.render import formatted, render_module

sys.path.append(str(Path(__file__).parents[1] / "kernels"))

if not torch.cuda.is_available():
    import interpreter_patch

    interpreter_patch.apply()

render_once, format_once = cache(render_module), cache(formatted)


@pytest.fixture
def kgen(tmp_path, monkeypatch):
    """Runs a command in an empty folder, asserts its exit code, and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run(command, exit_code=0):
        result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.output

    return run


@pytest.fixture
def clock(monkeypatch):
    """A call takes 1 ms on the planner's choice, and `clock.ms(schedule)` on a candidate.

    With `clock.offered`, those schedules are the candidates. Otherwise a few real ones are.
    """
    if torch.cuda.is_available():
        pytest.skip("its schedules are made for the interpreter's four SMs")
    from kgen.measure import inputs, machine, timing
    from kgen.tune import run, search, space, trial

    clock = SimpleNamespace(ms=lambda schedule: 1.0, offered=None, errors=lambda jobs: {})
    real_contender, real_candidates = search.contender, run.candidates

    def contender(job, target):
        function = real_contender(job, target)
        function.entries = getattr(target, "entries", ())
        return function

    def capture(calls):
        entries = calls[0].args[0].entries
        return len(calls) * (clock.ms(entries[0].schedule) if entries else 1.0)

    monkeypatch.setattr(search, "contender", contender)
    monkeypatch.setattr(search, "_seeds", count(1000))  # Whatever tests ran before.
    monkeypatch.setattr(timing, "capture", capture)
    monkeypatch.setattr(timing, "replay_ms", lambda graph, count: graph)
    monkeypatch.setattr(trial, "render_module", render_once)
    monkeypatch.setattr(trial, "formatted", format_once)
    monkeypatch.setattr(machine, "require_gpu", lambda: None)
    monkeypatch.setattr(inputs, "MAX_SETS", 1)
    monkeypatch.setitem(space.SPACES, "default", (2, 1))
    monkeypatch.setattr(run, "compile_ahead", lambda jobs, advance: clock.errors(jobs))
    monkeypatch.setattr(run, "candidates", lambda *args: clock.offered or real_candidates(*args))
    return clock
