"""How a shim finds its module and its engine, and what its files hold."""

import ast
import importlib
import re
import shutil

import pytest
from shim_modules import COMMAND_OF, emitted, spec_of
from shim_probes import command, load, planned

from kgen.codegen import render
from kgen.spec.names import bound_names

SHAPE = "64,128"
CHECK = f"--gpu h100 --shape {SHAPE} --check"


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
def test_a_shared_file_of_another_version_is_refused_in_its_folder_alone(apart, tmp_path, file):
    good = emitted("mul_relu_bf16", shared=True)
    stale = copy_of(good, tmp_path / "stale")
    path = stale.with_name(file)
    path.write_text(re.sub(r'(?m)^_VERSION = "\w+"', '_VERSION = "0"', path.read_text()))
    assert apart(planned, good, SHAPE, gpu="h100")
    with pytest.raises(ImportError, match=f"{re.escape(str(path))} is of another version"):
        apart(planned, stale, SHAPE, gpu="h100")
    assert apart(planned, good, SHAPE, gpu="h100")


def test_a_missing_runtime_is_named(apart, tmp_path):
    module = copy_of(emitted("mul_relu_bf16", shared=True), tmp_path / "copy")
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


def top_level_names(text):
    return set(bound_names(ast.parse(text)))


@pytest.mark.parametrize(
    ("name", "own_families"),
    [
        ("mm_bf16", set()),
        ("linear_cross_entropy_bf16", {"_LossFamily"}),
        ("linear_lora_bf16", {"_AdapterFamily"}),
        ("linear_int4_lora_bf16", {"_QuantisedFamily", "_AdapterFamily"}),
    ],
)
def test_a_shim_holds_no_family_but_its_own(name, own_families):
    names = top_level_names(render.render_shim(spec_of(name)))
    assert {each for each in names if each.endswith("Family")} == {"_PlainFamily", *own_families}
    assert ("_chunk_rows" in names) == ("_LossFamily" in own_families)


def test_shared_shims_and_their_engine_have_no_long_line():
    shims = [render.render_shim(spec_of(name, shared=True)) for name in COMMAND_OF]
    lines = "".join(map(render.formatted, [render.render_precompile(), *shims])).splitlines()
    assert [line for line in lines if len(line) > 88] == []
