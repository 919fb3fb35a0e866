"""The shim as a user runs it, on a machine with no GPU."""

import ast
import os
import re
import shutil
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
from shim_probes import GENERATED, cache_hits, command, compile_kernels, shim_of

SMALL = "--gpu h100 --shape 64,128"


def step(module):
    x, y = (torch.empty(s, dtype=torch.bfloat16, requires_grad=True) for s in ((64, 128), (64,)))
    module.mul_relu(x, y).sum().backward()


@pytest.mark.slow
def test_a_cache_built_in_a_package_serves_another_process(apart, cache, tmp_path, form):
    module = form("mul_relu_bf16")
    shutil.copytree(module.parent, tmp_path / "myapp")
    flags = f"{SMALL} --backward --grad sum"
    assert apart(command, module, f"{flags} --check").code == 1

    driver_folder = str(tmp_path / "mounted-at-run-time")
    environment = os.environ | {
        "TRITON_CACHE_DIR": str(cache),
        "TRITON_LIBCUDA_PATH": driver_folder,
        "CUDA_VISIBLE_DEVICES": "",
    }
    environment.pop("TRITON_INTERPRET", None)
    run = [sys.executable, "-W", "error", "-m", "myapp.mul_relu_bf16_precompile", *flags.split()]
    done = subprocess.run(run, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{cache}\n"), done.stderr
    assert "kernels: 2/2" in done.stderr and "launchers: 2/2" in done.stderr
    assert "Warning" not in done.stderr

    environment["CC"] = "no-such-compiler"
    assert subprocess.run([*run, "--check"], cwd=tmp_path, env=environment).returncode == 0
    assert apart(command, module, f"{flags} --frozen y --check").code == 1
    assert apart(cache_hits, module, step, driver_folder) == [True, True]
    # Each must ask for the real driver library by its name, and not for the stub by its path.
    libraries = [path.read_bytes() for path in cache.glob("*/*.so")]
    assert libraries and all(b"\0libcuda.so.1\0" in library for library in libraries)


@pytest.mark.slow
def test_check_plans_a_million_rows_from_a_few_thousand_and_compiles_nothing(apart, cache):
    outcome = apart(command, "mm_bf16", "--gpu h100 --shape 1-1000000,4096,4096 --check")
    assert outcome[:2] == (1, f"{cache}\n")
    assert int(re.search(r"planning: \d+/(\d+)", outcome.err)[1]) < 5000
    assert re.search(r"(\d+) kernels, \1 missing", outcome.err)
    assert not [path for path in cache.rglob("*") if path.is_file()]


@pytest.mark.slow
def test_a_cache_built_without_a_c_compiler_fails_the_check_until_one_mends_it(apart):
    outcome = apart(command, "mul_relu_bf16", SMALL, CC="no-such-compiler")
    assert outcome.code == 0
    assert "needs a C compiler and Python.h" in outcome.err
    checked = apart(command, "mul_relu_bf16", f"{SMALL} --check")
    assert checked.code == 1 and "Precompile with a C compiler" in checked.err
    assert apart(command, "mul_relu_bf16", SMALL).code == 0
    assert apart(command, "mul_relu_bf16", f"{SMALL} --check", CC="no-such-compiler").code == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu h100", "required: --shape"),
        ("--shape 8,8,8", "give --gpu"),
        ("--gpu h1000 --shape 8,8,8", "h100-pcie"),
        *(
            (f"--gpu h100 --shape={shape}", "give M,N,K")
            for shape in ("8,8", "8,8,8,8", "0,8,8", "9-8,8,8", "-8,8,8", "8x8x8", "1-,8,8", "")
        ),
        (f"--gpu h100 --shape 1-{10**30},8,8", "too large"),
        ("--gpu h100 --shape 2000000000,2000000000,8", "too large"),
        ("--gpu h100 --shape 1-1000000,1-1000000,1-1000000", "a wide range for one size"),
        ("--gpu h100 --shape 8,8,8 --frozen mat2", "weight"),
        ("--gpu h100 --shape 8,8,8 --fp32 bias", "needs --out-dtype fp32"),
        ("--gpu h100 --shape 8,8,8 --tf32", "unrecognized"),
    ],
)
def test_a_mistake_is_refused_before_any_planning(apart, flags, message):
    outcome = apart(command, "linear_bf16", flags)
    assert outcome[:2] == (2, "")
    assert message in outcome.err and "planning" not in outcome.err


def test_the_interpreter_is_refused(apart):
    outcome = apart(command, "mul_relu_bf16", SMALL, TRITON_INTERPRET="1")
    assert outcome.code == 2 and "unset TRITON_INTERPRET" in outcome.err


def test_a_shim_without_its_module_names_the_file(apart, tmp_path):
    shutil.copy(GENERATED / "mul_relu_bf16_precompile.py", tmp_path)
    outcome = apart(command, tmp_path / "mul_relu_bf16", SMALL)
    assert outcome.code == 1 and str(tmp_path / "mul_relu_bf16.py") in outcome.err


def precompile(*shapes, **flags):
    return shim_of("mul_relu_bf16").precompile(shapes, **flags)


def test_the_function_counts_missing_kernels_and_raises_for_mistakes(apart):
    assert apart(precompile, (range(16, 18), 128), gpu="h100", check=True) == 2
    with pytest.raises(ValueError, match="gpu takes a100, "):
        apart(precompile, "8,8", gpu="h1000")
    with pytest.raises(ValueError, match="give M,N"):
        apart(precompile, 8, 8, gpu="h100")
    with pytest.raises(ValueError, match="rising range"):
        apart(precompile, (range(8, 0, -1), 8), gpu="h100")
    with pytest.raises(ValueError, match="layout does not apply to mul_relu"):
        apart(precompile, "8,8", gpu="h100", layout="NT")


def replace_with_part(path, share):
    """As a new file, since the process that built a launcher still has it mapped."""
    data = path.read_bytes()
    path.unlink()
    if share is not None:
        path.write_bytes(data[: int(share * len(data))])


@pytest.mark.parametrize("pattern", ["*.cubin", "__grp__*.json", "_[!_]*.json", "cuda_utils*.so"])
def test_check_fails_on_a_lost_or_cut_file_and_precompiling_mends_it(apart, cache, pattern):
    assert apart(command, "mul_relu_bf16", SMALL).code == 0
    (path,) = cache.glob(f"*/{pattern}")
    for share in (None, 0, 0.9):
        replace_with_part(path, share)
        files = {file: file.read_bytes() for file in cache.glob("*/*")}
        assert apart(command, "mul_relu_bf16", f"{SMALL} --check")[:2] == (1, f"{cache}\n")
        assert files == {file: file.read_bytes() for file in cache.glob("*/*")}
        assert apart(command, "mul_relu_bf16", SMALL).code == 0
        assert apart(command, "mul_relu_bf16", f"{SMALL} --check").code == 0


def most_parses_at_once():
    parse, active, counts = ast.parse, [], []

    def slow_parse(*args, **keywords):
        active.append(None)
        time.sleep(0.02)
        counts.append(len(active))
        active.pop()
        return parse(*args, **keywords)

    with mock.patch("ast.parse", slow_parse):
        assert compile_kernels("mul_relu_bf16", "16-17,16-17", gpu="a100") > 1
        assert ast.parse is slow_parse
    return max(counts)


def test_threads_never_parse_at_once(apart):
    """In Python 3.11 that raises SystemError, but only now and then."""
    assert apart(most_parses_at_once) == 1


def compile_forty_times(caches):
    for i in range(40):
        with mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(caches / str(i))):
            compile_kernels("mul_relu_bf16", "16-17,16-17", gpu="a100")


@pytest.mark.slow
def test_forty_calls_with_empty_caches(apart, tmp_path):
    apart(compile_forty_times, tmp_path)


def stderr_under(version):
    command("mul_relu_bf16", f"{SMALL} --check")  # Triton hashes its true version once.
    with mock.patch("triton.__version__", version):
        return command("mul_relu_bf16", SMALL).err


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.6.0", "3.7.1", "3.8.0", "3.10.0"])
def test_the_warning_about_libcudas_folder_starts_with_triton_3_8(apart, version):
    warned = "may build its launchers again" in apart(stderr_under, version)
    assert warned == (version not in ("3.6.0", "3.7.1"))
