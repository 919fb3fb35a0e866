"""The shim as a user runs it, on a machine with no GPU."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from shim_probes import GENERATED, cache_hits, command, shim_of

SMALL = "--gpu h100 --shape 64,128"


def step(module):
    x, y = (torch.empty(s, dtype=torch.bfloat16, requires_grad=True) for s in ((64, 128), (64,)))
    module.mul_relu(x, y).sum().backward()


def test_a_cache_built_in_a_package_serves_another_process(apart, cache, tmp_path):
    package = tmp_path / "myapp"
    package.mkdir()
    for name in ("mul_relu_bf16.py", "mul_relu_bf16_precompile.py"):
        shutil.copy(GENERATED / name, package)
    flags = f"{SMALL} --backward --grad sum"
    assert apart(command, "mul_relu_bf16", f"{flags} --check").code == 1

    driver_folder = str(tmp_path / "mounted-at-run-time")
    environment = os.environ | {
        "TRITON_CACHE_DIR": str(cache),
        "TRITON_LIBCUDA_PATH": driver_folder,
        "CUDA_VISIBLE_DEVICES": "",
    }
    environment.pop("TRITON_INTERPRET", None)
    run = [sys.executable, "-m", "myapp.mul_relu_bf16_precompile", *flags.split()]
    done = subprocess.run(run, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{cache}\n"), done.stderr
    assert "kernels: 2/2" in done.stderr and "launchers: 2/2" in done.stderr

    assert apart(command, "mul_relu_bf16", f"{flags} --check")[:2] == (0, f"{cache}\n")
    assert apart(command, "mul_relu_bf16", f"{flags} --deterministic --check").code == 1
    assert apart(cache_hits, "mul_relu_bf16", step, driver_folder) == [True, True]
    # Each must ask for the real driver library by its name, and not for the stub by its path.
    libraries = [path.read_bytes() for path in cache.glob("*/*.so")]
    assert libraries and all(b"\0libcuda.so.1\0" in library for library in libraries)


def test_check_plans_a_million_rows_from_a_few_thousand_and_compiles_nothing(apart, cache):
    outcome = apart(command, "mm_bf16", "--gpu h100 --shape 1-1000000,4096,4096 --check")
    assert outcome[:2] == (1, f"{cache}\n")
    assert int(re.search(r"planning: \d+/(\d+)", outcome.err)[1]) < 5000
    assert re.search(r"(\d+) kernels, \1 missing", outcome.err)
    assert not [path for path in cache.rglob("*") if path.is_file()]


def test_without_a_c_compiler_it_says_what_the_image_needs(apart):
    outcome = apart(command, "mul_relu_bf16", SMALL, CC="no-such-compiler")
    assert outcome.code == 0
    assert "needs a C compiler and Python.h" in outcome.err
    assert apart(command, "mul_relu_bf16", f"{SMALL} --check").code == 0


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
    outcome = apart(command, "mul_relu_bf16", SMALL, tmp_path)
    assert outcome.code == 1 and str(tmp_path / "mul_relu_bf16.py") in outcome.err


def precompile(*shapes, **flags):
    return shim_of("mul_relu_bf16").precompile(shapes, **flags)


def test_the_function_counts_missing_kernels_and_raises_for_mistakes(apart):
    assert apart(precompile, (range(16, 18), 128), gpu="h100", check=True) == 2
    with pytest.raises(ValueError, match="gpu takes a100, "):
        apart(precompile, "8,8", gpu="h1000")
    with pytest.raises(ValueError, match="give M,N"):
        apart(precompile, 8, 8, gpu="h100")
