"""`kgen bench` as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from kgen.cli import main
from kgen.measure import contenders, machine
from kgen.spec.flags import parse_command
from kgen.vendor.files import emit, generate
from kgen.vendor.stamp import stamp

FAULTY_MM = """
def mm(input, mat2):
    if len(input) == 2:
        raise RuntimeError("no tile fits")
    return input @ mat2 + (len(input) == 3)
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    contenders.load_module.cache_clear()


def bench(arguments):
    return CliRunner().invoke(main, ["bench", *arguments.split()], catch_exceptions=False)


def write(command, body=None):
    """The real module, or another body under its header."""
    spec = parse_command(command)
    path = Path(f"{spec.name}.py")
    path.write_text(generate(spec)[path.name] if body is None else stamp(spec, body))
    return path


def timings():
    return [case["timings"] for case in json.loads(Path("out.json").read_text())["cases"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shape 2,8,8,8", "mm_bf16 takes M,N,K"),
        ("--layout NX", "one of NN, NT, TN, TT"),
        ("--dtype fp32", "no FILE takes --dtype fp32"),
        ("--bias row", "no FILE was made for --bias row"),
        ("--backward", "without --no-backward"),
        ("--tf32", "needs an fp32 product"),
        ("--baseline cublaslt", "relu or gelu_tanh"),
        ("--cases other.csv", "other.csv, line 2: mm_bf16 is not the op bmm"),
        ("--json missing/out.json", "no folder missing"),
        ("--json mm_bf16.py", "would overwrite"),
        ("--json .", "is a directory"),
        ("--plot out.txt", ".png, .svg, .pdf"),
    ],
)
def test_mistakes_are_reported_before_the_gpu_is_missed(arguments, message):
    Path("other.csv").write_text("op,m,n,k\nbmm,8,8,8")
    result = bench(f"{write('mm --no-backward', '')} {arguments}")
    assert result.exit_code == 2 and message in result.output


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = bench(f"{write('mm', '')} --json out.json")
    assert result.exit_code == 1 and "needs a GPU" in result.output
    assert not Path("out.json").exists()


def test_without_the_extra_it_says_what_to_install():
    hide = f"import sys; sys.modules.update(dict.fromkeys({machine.EXTRA}))"
    code = f"{hide}; from kgen.cli import main; main()"
    arguments = ["bench", write("mm", "").absolute(), "--shape", "8,8,8"]
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, cwd=root)
    assert done.returncode == 1 and b'pip install ".[bench]"' in done.stderr


@pytest.mark.slow
def test_failed_cases_are_reported_and_the_rest_are_timed(fake_gpu):
    Path("cases.csv").write_text("m,n,k,dtype\n2,8,8,\n3,8,8,\n4,8,8,\n5,8,8,fp32")
    result = bench(f"{write('mm', FAULTY_MM)} --cases cases.csv --json out.json --plot out.svg")
    assert result.exit_code == 1
    for text in ("no tile fits", "the result is off", "2 of 3 cases failed", "Skipped cases.csv"):
        assert text in result.output
    assert [len(each) for each in timings()] == [0, 0, 1]
    assert "mm_bf16 4x8x8 NN vs torch" in Path("out.svg").read_text()


def test_the_figures_follow_from_the_times(fake_gpu, monkeypatch):
    times = iter([(8.0, 2.0), (2.0, 2.0)])
    monkeypatch.setattr("kgen.bench.run.time_pair", lambda first, second: next(times))
    result = bench(f"{write('mm', FAULTY_MM)} --shape 100,200,50 --shape 8,8,8 --json out.json")
    rows = [line.split() for line in result.output.splitlines()]
    assert ["mm_bf16", "100x200x50", "NN", "torch", "8.0", "2.0", "4.00", "1.0", "35"] in rows
    assert ["mm_bf16", "torch", "2", "2.000", "1.000", "mm_bf16", "8x8x8", "NN"] in rows
    assert result.exit_code == 0 and timings()[0][0]["ratio"] == 4


def test_a_cut_off_run_keeps_its_results(fake_gpu):
    body = FAULTY_MM.replace("RuntimeError", "KeyboardInterrupt")
    result = bench(f"{write('mm', body)} --shape 8,8,8 --shape 2,8,8 --json out.json")
    assert result.exit_code == 1 and "8x8x8" in result.output and len(timings()) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("baddbmm --dtype any", "--shape 2,24,32,16 --bias row --dtype fp16 --layout TN"),
        ('mm --name f --epilogue "c * x * y" --input c:scalar --input y:row', "--shape 24,32,16"),
    ],
)
def test_generated_modules_pass_with_backward(fake_gpu, command, arguments):
    result = bench(f"{write(command)} {arguments} --backward")
    assert result.exit_code == 0, result.output


@pytest.mark.slow
def test_shared_modules_run_on_their_own_folders_runtime(fake_gpu):
    for folder in ("one", "two"):
        emit(parse_command("mm --shared"), Path(folder))
    with Path("two/_kgen_runtime.py").open("a") as runtime:
        runtime.write("_machine.launch = lambda *args: 1 / 0\n")
    result = bench("one/mm_bf16.py two/mm_bf16.py --shape 24,32,16 --backward --json out.json")
    assert "ZeroDivisionError" in result.output and [len(each) for each in timings()] == [1, 0]


@pytest.mark.gpu
@pytest.mark.parametrize(("flags", "baselines"), [("--baseline cublaslt", 2), ("--backward", 1)])
def test_on_a_gpu(flags, baselines):
    module = write("linear --activation gelu_tanh")
    result = bench(f"{module} --shape 300,512,256 {flags} --json out.json")
    assert result.exit_code == 0, result.output
    assert [len(each) for each in timings()] == [baselines]
