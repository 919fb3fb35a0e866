"""The shim as a user runs it, on a machine with no GPU."""

import ast
import os
import re
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from shim_modules import COMMAND_OF, emitted
from shim_probes import cache_hits, command, compile_kernels, shim_of

from kgen.runtime.precompile.damage import _is_whole_file

GENERATED = Path(__file__).parents[2] / "generated"
SMALL = "--gpu h100 --shape 64,128"


def step(module):
    x, y = (torch.empty(s, dtype=torch.bfloat16, requires_grad=True) for s in ((64, 128), (64,)))
    module.mul_relu(x, y).sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("shared", ["", "--shared"])
def test_a_cache_built_in_a_package_serves_another_process(apart, cache, kgen, tmp_path, shared):
    kgen(f"emit mul_relu {shared} -o myapp")
    module = tmp_path / "myapp/mul_relu_bf16"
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


LINEAR, LOSS, EXPERTS = "linear_bf16", "linear_cross_entropy_bf16", "experts_bf16"


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        (LINEAR, "", "required: --shape"),
        (LINEAR, "--gpu h1000 --shape 8,8,8", "h100-pcie"),
        (LINEAR, "--shape=", "give M,N,K"),
        (LINEAR, "--shape 2000000000,2000000000,8", "too large"),
        (LINEAR, "--shape 1-1000000,1-1000000,1-1000000", "a wide range for one size"),
        (LINEAR, "--shape 8,8,8 --frozen mat2", "weight"),
        (LINEAR, "--shape 8,8,8 --tf32", "unrecognized"),
        (LOSS, "--shape 8,8,8 --max-scratch 0", "max_scratch must be an int from 1 up"),
        (LOSS, "--shape 8,8,8 --backward --grad transposed", "invalid choice"),
        (EXPERTS, "--shape 2,8,8,8", "--top must be"),
        (EXPERTS, "--shape 2,8,8,8 --top 0", "top must be"),
        ("linear_int4_bf16", "--shape 8,8,192", "K must be a multiple"),
        ("linear_int4_bf16", "--shape 8,8,8 --scales 16", "invalid choice"),
        ("linear_lora_bf16", "--shape 8,8,8", "required: --rank"),
        ("linear_lora_bf16", "--shape 8,8,8 --rank 0", "rank must be"),
    ],
)
def test_a_mistake_is_refused_before_any_planning(apart, name, flags, message):
    outcome = apart(command, name, f"--gpu h100 {flags}")
    assert outcome[:2] == (2, "")
    assert message in outcome.err and "planning" not in outcome.err


def test_a_gpu_must_be_named_where_there_is_none(apart):
    outcome = apart(command, LINEAR, "--shape 8,8,8")
    assert outcome[:2] == (2, "")
    assert "give --gpu" in outcome.err and "planning" not in outcome.err


def assert_the_example_plans(apart, cache, module):
    docstring = ast.get_docstring(ast.parse(Path(f"{module}_precompile.py").read_text()))
    file, flags = re.search(r"python (\S+) (.*)", docstring.replace("\\\n", "")).groups()
    assert file == f"{module.name}_precompile.py"

    axes = re.search(r"([BMNK,]+):\s+each", apart(command, module, "--help").out)[1]
    assert axes.count(",") == flags.count(",")
    outcome = apart(command, module, f"{flags.replace('1-8192', '128')} --check")
    assert outcome[:2] == (1, f"{cache}\n"), outcome.err


@pytest.mark.parametrize("name", COMMAND_OF)
def test_a_shim_plans_the_example_in_its_docstring(apart, cache, name):
    assert_the_example_plans(apart, cache, emitted(name))


@pytest.mark.parametrize(
    "shim", sorted(GENERATED.rglob("[!_]*_precompile.py")), ids=lambda path: path.stem
)
def test_so_does_each_shim_in_generated(apart, cache, shim):
    assert_the_example_plans(apart, cache, shim.with_name(shim.stem.removesuffix("_precompile")))


def test_the_interpreter_is_refused(apart):
    outcome = apart(command, "mul_relu_bf16", SMALL, TRITON_INTERPRET="1")
    assert outcome.code == 2 and "unset TRITON_INTERPRET" in outcome.err


def test_a_shim_without_its_module_names_the_file(apart, tmp_path):
    shutil.copy(f"{emitted('mul_relu_bf16')}_precompile.py", tmp_path)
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
    with pytest.raises(ValueError, match="layout does not apply to mul_relu"):
        apart(precompile, "8,8", gpu="h100", layout="NT")


@pytest.fixture(scope="module")
def filled_cache(with_cache_at, tmp_path_factory):
    """It has the kernel of SMALL and its launchers. A test that damages it mends it again."""
    cache = tmp_path_factory.mktemp("filled")
    assert with_cache_at(cache, command, "mul_relu_bf16", SMALL).code == 0
    return cache


def replace_with_part(path, share):
    """As a new file, since the process that built a launcher still has it mapped."""
    data = path.read_bytes()
    path.unlink()
    if share is not None:
        path.write_bytes(data[: int(share * len(data))])


@pytest.mark.parametrize("pattern", ["*.cubin", "__grp__*.json", "_[!_]*.json", "cuda_utils*.so"])
def test_check_fails_on_a_lost_or_cut_file_and_precompiling_mends_it(
    with_cache_at, filled_cache, pattern
):
    cache, apart = filled_cache, partial(with_cache_at, filled_cache)
    (path,) = cache.glob(f"*/{pattern}")
    for share in (None, 0, 0.9):
        replace_with_part(path, share)
        files = {file: file.read_bytes() for file in cache.glob("*/*")}
        assert apart(command, "mul_relu_bf16", f"{SMALL} --check")[:2] == (1, f"{cache}\n")
        assert files == {file: file.read_bytes() for file in cache.glob("*/*")}
        assert apart(command, "mul_relu_bf16", SMALL).code == 0
        assert apart(command, "mul_relu_bf16", f"{SMALL} --check").code == 0


@pytest.mark.parametrize("pattern", ["*.cubin", "__grp__*.json", "_[!_]*.json", "*.so"])
def test_a_file_that_is_cut_anywhere_is_not_whole(filled_cache, tmp_path, pattern):
    whole, *_ = filled_cache.glob(f"*/{pattern}")
    assert _is_whole_file(str(whole))
    data, cut = whole.read_bytes(), tmp_path / whole.name
    for size in (*range(100), len(data) // 2, len(data) - 1):
        cut.write_bytes(data[:size])
        assert not _is_whole_file(str(cut)), size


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


def lacked_by_each_call(caches):
    shim, lacked = shim_of("mul_relu_bf16"), []
    for cache in caches:
        with mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(cache), CC="no-such-compiler"):
            lacked.append(shim.precompile("16-17,16", gpu="a100"))
    return lacked


def test_each_call_of_one_shim_fills_the_cache_that_is_set_then(apart, tmp_path):
    caches = [tmp_path / name for name in ("first", "second", "first", "second")]
    assert apart(lacked_by_each_call, caches) == [2, 2, 0, 0]


def stderr_under(version):
    command("mul_relu_bf16", f"{SMALL} --check")  # Triton hashes its true version once.
    with mock.patch("triton.__version__", version):
        return command("mul_relu_bf16", SMALL).err


@pytest.mark.parametrize("version", ["3.6.0", "3.7.1", "3.8.0", "3.10.0"])
def test_the_warning_about_libcudas_folder_starts_with_triton_3_8(
    with_cache_at, filled_cache, version
):
    warned = "may build its launchers again" in with_cache_at(filled_cache, stderr_under, version)
    assert warned == (version not in ("3.6.0", "3.7.1"))
