"""benchmarks/: the project's own cases, and their floors."""

import json
from dataclasses import replace

import pytest
import suites
from click.testing import CliRunner
from unlisted import unlisted_cases

from kgen.cases.jobs import has_baseline, misfit
from kgen.cases.sheet import read_sheet
from kgen.measure.results import Result, Timing


def test_every_case_has_a_suite_and_a_module_that_fits(tmp_path, monkeypatch):
    monkeypatch.setattr(suites, "generate", lambda spec: {f"{spec.name}.py": ""})
    jobs = suites.make_jobs(list(suites.SUITES), 0, tmp_path)
    listed = [case for name in suites.CASE_FILES for case in read_sheet(suites.FOLDER / name).cases]
    assert len(set(jobs)) == len(listed) + 40
    assert {job.suite for job in jobs} == set(suites.SUITES)
    assert len({job.target.path for job in jobs}) == len({job.spec for job in jobs})
    for job in jobs:
        assert misfit(job.spec, job.case) is None
        assert all(has_baseline(job, baseline) for baseline in job.baselines)


def test_unlisted_shapes_follow_the_seed_and_avoid_the_listed():
    first = unlisted_cases(1, [])
    assert first == unlisted_cases(1, []) != unlisted_cases(2, [])
    assert not set(first) & set(unlisted_cases(1, first))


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
    monkeypatch.setattr(suites, "unlisted_cases", lambda seed, listed: [])
    monkeypatch.setattr("methods.timeit", lambda call, number: call().requires_grad * 1e-3)
    monkeypatch.setattr("methods.HOST_ROUNDS", 1)
    result = CliRunner().invoke(suites.main, ["--json", tmp_path / "out.json"])
    assert result.exit_code == 1 and result.output.endswith("under a floor: decode\n")
    found = json.loads((tmp_path / "out.json").read_text())["suites"]
    baselines = ["torch", "torch", "copy", "add", "mm_bf16", "torch"]
    assert [suite["baseline"] for suite in found] == baselines
