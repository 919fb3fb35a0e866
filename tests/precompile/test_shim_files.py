"""How a shim finds its module and its engine, and what its files hold."""

import importlib
import re
import shutil
import sys

import pytest
from shim_probes import command, load, planned, shim_of

SHAPE = "64,128"
CHECK = f"--gpu h100 --shape {SHAPE} --check"
# What a shim of 0.1.0 had at its top level, besides Python's own modules and private names.
RELEASED_NAMES = {
    *("Any", "Callable", "Collection", "GPUTarget", "Iterable", "Iterator", "Path", "Sequence"),
    *("SimpleNamespace", "ThreadPoolExecutor", "cache", "get_cache_invalidating_env_vars"),
    *("mock", "precompile", "torch", "triton"),
}


def copy_of(module, folder):
    return shutil.copytree(module.parent, folder) / module.name


def test_a_renamed_pair_works_and_so_does_a_renamed_shim(apart, form, tmp_path):
    module = copy_of(form("mul_relu_bf16"), tmp_path / "copy")
    expected, renamed = apart(planned, module, SHAPE, gpu="h100"), module.with_name("fast")
    shutil.move(f"{module}_precompile.py", f"{renamed}_precompile.py")
    assert apart(planned, renamed, SHAPE, gpu="h100") == expected
    shutil.move(f"{module}.py", f"{renamed}.py")
    assert apart(planned, renamed, SHAPE, gpu="h100") == expected


@pytest.mark.parametrize("file", ["_kgen_precompile.py", "_kgen_runtime.py"])
def test_a_shared_file_of_another_version_is_refused_in_its_folder_alone(
    apart, shared, tmp_path, file
):
    good = shared("mul_relu_bf16")
    stale = copy_of(good, tmp_path / "stale")
    path = stale.with_name(file)
    path.write_text(re.sub(r'(?m)^_VERSION = "\w+"', '_VERSION = "0"', path.read_text()))
    assert apart(planned, good, SHAPE, gpu="h100")
    with pytest.raises(ImportError, match=f"{re.escape(str(path))} is of another version"):
        apart(planned, stale, SHAPE, gpu="h100")
    assert apart(planned, good, SHAPE, gpu="h100")


def test_a_missing_runtime_is_named(apart, shared, tmp_path):
    module = copy_of(shared("mul_relu_bf16"), tmp_path / "copy")
    module.with_name("_kgen_runtime.py").unlink()
    outcome = apart(command, module, CHECK)
    assert outcome[:2] == (1, "") and "_kgen_runtime" in outcome.err


def call_on_the_cpu_after_precompiling(name):
    import torch

    module = load(name)
    shim = importlib.import_module(f"{module.__name__}_precompile")
    shim.precompile(SHAPE, gpu="h100", check=True)
    module.mul_relu(torch.ones(64, 128).bfloat16(), torch.ones(64).bfloat16())


def test_the_programs_own_module_keeps_its_machine(apart, form):
    with pytest.raises(RuntimeError, match="must be on a GPU"):
        apart(call_on_the_cpu_after_precompiling, form("mul_relu_bf16"))


def public_names(name):
    return {each for each in vars(shim_of(name)) if not each.startswith("_")}


def test_no_name_that_a_release_allowed_is_taken(apart, form):
    assert apart(public_names, form("mm_bf16")) - sys.stdlib_module_names <= RELEASED_NAMES


@pytest.mark.slow
def test_shared_shims_and_their_engine_have_no_long_line(shared):
    names = ("linear_bf16", "linear_gelu_tanh_bf16", "swiglu_bf16", "addmm_row_bf16", "mm_bf16")
    folder, *_ = (shared(name).parent for name in names)
    texts = [(folder / f"{name}_precompile.py").read_text() for name in ("_kgen", *names)]
    lines = "".join(texts).splitlines()
    assert all(len(line) <= 88 for line in lines if not line.startswith("# Generated"))
