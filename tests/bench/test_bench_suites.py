"""benchmarks/: the project's own cases, and their floors."""

import json
import pickle
from collections import Counter
from dataclasses import replace
from random import Random

import methods
import paths
import pytest
import suites
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from unlisted import draw_batched, draw_medium, unlisted_cases

from kgen.cases.jobs import has_baseline, misfit
from kgen.cases.sheet import read_sheet
from kgen.errors import Refusal
from kgen.measure.contenders import contender, load_module
from kgen.measure.inputs import make_inputs
from kgen.measure.results import Result, Timing
from kgen.spec.flags import parse_command
from kgen.vendor.stamp import stamp


def test_every_case_has_a_suite_and_a_module_that_fits(tmp_path, monkeypatch):
    monkeypatch.setattr(suites, "generate", lambda spec: {f"{spec.name}.py": ""})
    jobs = suites.make_jobs(list(suites.SUITES), 0, suites.Modules(tmp_path))
    listed = [case for name in suites.CASE_FILES for case in read_sheet(suites.FOLDER / name).cases]
    assert len(set(jobs)) == len(listed) + 68 + 72 + 5 * 12
    models = [job for name in suites.SUITES for job in suites.model_jobs(name, ())]
    assert {job.suite for job in jobs + models} == set(suites.SUITES)
    assert all(job.config.is_file() for job in models)
    assert len({job.target.path for job in jobs}) == len({job.target for job in jobs})
    for job in jobs:
        assert misfit(job.spec, job.case) is None
        assert all(has_baseline(job, baseline) for baseline in job.baselines)


def test_unlisted_shapes_follow_the_seed_and_avoid_the_listed():
    first = unlisted_cases(1, [])
    assert first == unlisted_cases(1, []) != unlisted_cases(2, [])
    assert not set(first) & set(unlisted_cases(1, first))


def test_draws_span_their_ranges():
    medium, batched = (
        [draw(Random(i)) for i in range(999)] for draw in (draw_medium, draw_batched)
    )
    assert all(256 <= case.m <= 16384 for case in medium)
    assert {size for case in medium for size in (case.n, case.k)} == set(range(512, 6145, 128))
    sizes = {size for case in batched for size in (case.m, case.n, case.k)}
    assert (min(sizes), max(sizes)) == (64, 1536) and any(size % 64 for size in sizes)
    assert all(16 <= case.batch <= 200 for case in batched)


def test_a_mid_sized_case_is_kept_by_torchs_time():
    def torch_us(case):
        assert case.suite == "unlisted_medium"
        return case.m * case.n * case.k / 3e8

    cases = unlisted_cases(0, [], torch_us)
    counts = Counter((case.suite, case.layout) for case in cases)
    for suite in ("unlisted_medium", "unlisted_batched"):
        assert counts[suite, "NT"] == counts[suite, "NN"] == 12
        alone = unlisted_cases(0, [], torch_us, [suite])
        assert alone == [case for case in cases if case.suite == suite]
    assert all(8 <= torch_us(case) <= 75 for case in cases if case.suite == "unlisted_medium")
    with pytest.raises(Refusal, match="too few shapes"):
        unlisted_cases(0, [], lambda case: 100)


def test_ready_made_modules_run_on_the_timed_draw(fake_gpu, tmp_path, monkeypatch):
    def run(suite):
        return CliRunner().invoke(suites.main, ["--modules", tmp_path, "--suite", suite])

    body = "def mm(input, mat2):\n    return input @ mat2\n"
    (tmp_path / "mm_bf16.py").write_text(stamp(parse_command("mm"), body))
    monkeypatch.setattr("unlisted._log_uniform", lambda random, *_: random.randint(8, 32))
    monkeypatch.setattr("kgen.bench.run.time_pair", lambda first, second: (9, 10))
    monkeypatch.setattr("kgen.measure.timing.capture", len)
    monkeypatch.setattr("kgen.measure.timing.replay_ms", lambda calls, count: 0.02 * calls)
    result = run("unlisted_medium")
    assert result.output.endswith("under a floor: unlisted_medium\n"), result.output
    assert result.output.count("10.0   0.90") == 24
    for suite, message in (("batched", "kgen emit bmm --dtype bf16"), ("pointer", "cannot run")):
        result = run(suite)
        assert result.exit_code == 2 and message in result.output


@pytest.mark.slow
def test_the_pointer_suite_takes_no_tma_and_leaves_other_suites_alone(tmp_path):
    jobs = suites.make_jobs(["pointer", "awkward"], 0, suites.Modules(tmp_path))
    for job in (jobs[0], jobs[-1]):
        job = replace(job, case=replace(job.case, m=2048, n=2048, k=2048))
        job = pickle.loads(pickle.dumps(job))  # As a worker gets it.
        function, module = contender(job, job.target), load_module(job.target.path)
        with paths.launches(module, run=False) as launched:
            function(make_inputs(job, seed=None))
        if job.suite == "pointer":
            assert not any(x.by_tma or "launch_pdl" in dict(x.options) for x in launched)
        assert launched and ("gpu" in vars(module._machine)) == (job.suite == "pointer")


@pytest.mark.slow
@pytest.mark.parametrize("suite", ["layer", "layer_grad"])
def test_a_layer_is_timed_on_one_token(fake_gpu, tmp_path, monkeypatch, suite):
    def timeit(call, number):
        result = call()
        assert result.shape == (1, 1, 64) and result.requires_grad == (suite == "layer_grad")
        return number * (2e-5 if type(call.func) is torch.nn.Linear else 1e-5)

    job = suites.make_jobs([suite], 0, suites.Modules(tmp_path))[0]
    monkeypatch.setattr(methods, "timeit", timeit)
    monkeypatch.setattr(methods, "HOST_ROUNDS", 1)
    (timing,) = suites.by_method(replace(job, case=replace(job.case, n=64, k=32)))
    assert timing.ratio == pytest.approx(2) and torch.is_grad_enabled()


@pytest.fixture
def torch_loss(fake_gpu, tmp_path, monkeypatch):
    cases = tmp_path / "cases.csv"
    cases.write_text("suite,op,dtype,m,n,k\nloss_torch,linear_cross_entropy,bf16,24,72,16\n")
    monkeypatch.setattr(suites, "CASE_FILES", [cases])
    return lambda: CliRunner().invoke(suites.main, ["--suite", "loss_torch"])


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs torch 2.13")
def test_torchs_own_loss_is_timed_whole_and_in_chunks(torch_loss, monkeypatch):
    def time_eagerly(theirs, ours):
        torch.testing.assert_close(theirs(), ours(), atol=0.02, rtol=0.02)
        return 12, 10

    monkeypatch.setattr(methods, "time_eagerly", time_eagerly)
    result = torch_loss()
    assert result.exit_code == 0 and result.output.count("10.0   1.20") == 2, result.output
    assert "torch_op_chunked" in result.output


def test_a_torch_without_that_loss_skips_its_suite(torch_loss, monkeypatch):
    monkeypatch.delattr(F, "linear_cross_entropy", raising=False)
    assert "Skipped loss_torch: torch " in torch_loss().output


def test_a_name_chooses_its_family():
    assert suites.choose_suites(["host", "gelu", "host_grad"]) == ["host", "host_grad", "gelu"]
    result = CliRunner().invoke(suites.main, ["--suite", "lar"])
    assert result.exit_code == 2 and "large_full" in result.output


@pytest.mark.parametrize(
    ("ratios", "verdict"),
    [
        ((1.2, 1.2), "goal met"),
        ((0.9, 1.3), "floor met"),
        ((1.0, 1.0), "UNDER THE FLOOR"),
        ((0.8, 2.0), "1 UNDER THE CASE FLOOR"),
    ],
)
def test_a_suite_is_judged_by_its_mean_and_each_case(job_of, ratios, verdict):
    job = job_of("mm", "1,8,8")
    job = replace(job, case=replace(job.case, suite="decode"))
    rows, missed = suites.judge([Result(job, [Timing("torch", ratio, 1)]) for ratio in ratios])
    assert [row[-1] for row in rows] == [verdict]
    assert missed == (["decode"] if verdict.isupper() else [])


@pytest.mark.slow
def test_each_method_runs_and_a_missed_floor_exits_1(fake_gpu, tmp_path, monkeypatch):
    cases = tmp_path / "cases.csv"
    cases.write_text(
        "suite,op,dtype,m,n,k,bias\n"
        "host_grad,addmm,bf16,8,8,8,column\n"
        "mul_relu_backward,mul_relu,bf16,8,8,,\n"
        "batch_invariant,mm,bf16,8,8,8,\n"
        "decode,mm,bf16,8,8,8,\n"
    )
    monkeypatch.setattr(suites, "CASE_FILES", [cases])
    monkeypatch.setattr(suites, "unlisted_cases", lambda *args: [])
    monkeypatch.setattr(suites, "real_cases", lambda *args: [])
    monkeypatch.setattr(suites, "model_jobs", lambda *args: [])
    monkeypatch.setattr("methods.timeit", lambda call, number: call().requires_grad * 1e-3)
    monkeypatch.setattr("methods.HOST_ROUNDS", 1)
    result = CliRunner().invoke(suites.main, ["--json", tmp_path / "out.json"])
    assert result.exit_code == 1 and result.output.endswith("under a floor: decode\n")
    found = json.loads((tmp_path / "out.json").read_text())["suites"]
    baselines = ["torch", "torch", "copy", "add", "mm_bf16", "torch"]
    assert [suite["baseline"] for suite in found] == baselines


def test_a_long_case_has_a_floor_of_its_own(job_of):
    job = job_of("mm", "1,8,8")
    job = replace(job, case=replace(job.case, suite="real_layers"))
    fast = [Result(job, [Timing("torch", 120, 100)])] * 3
    for torch_us, verdict in (85, "goal met"), (170, "1 LONG UNDER 0.87"):
        rows, _ = suites.judge([*fast, Result(job, [Timing("torch", torch_us, torch_us / 0.85)])])
        assert [row[-1] for row in rows] == [verdict]


@pytest.mark.slow
@pytest.mark.parametrize("suite", ["new_rows", "new_rows_training", "new_rows_lora"])
def test_each_case_of_changing_rows_runs(fake_gpu, tmp_path, monkeypatch, suite):
    monkeypatch.setattr(methods, "HOST_ROUNDS", 1)
    monkeypatch.setattr(methods, "SHORT_BURST", 2)
    for job in suites.make_jobs([suite], 0, suites.Modules(tmp_path)):
        (timing,) = suites.by_method(replace(job, case=replace(job.case, m=24, n=64, k=128)))
        assert timing.baseline == "fixed" and timing.ratio > 0


@pytest.mark.slow
def test_a_bias_is_timed_against_kgens_own_mm_and_then_against_torch(fake_gpu, tmp_path):
    job = suites.make_jobs(["real_addmm_column"], 0, suites.Modules(tmp_path))[0]
    timings = suites.by_method(replace(job, case=replace(job.case, m=8, n=16, k=16)))
    assert [timing.baseline for timing in timings] == ["mm", "torch"]
