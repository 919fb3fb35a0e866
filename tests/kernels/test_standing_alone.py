"""A module does nothing on import, leans on no torch product, and disturbs no other module."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from catalogue import EVERY, FULL, LINEAR, LINEAR_GELU, MM
from paths import launches
from subject import Subject, gradients
from support import CATALOGUE, import_file, run_script
from torch.fx.experimental.proxy_tensor import make_fx


def test_import_does_nothing_and_cpu_tensors_are_refused(tmp_path):
    outside = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    assert "--cpu torch" in run_script("script_import.py", CATALOGUE, **outside)
    assert not list(tmp_path.iterdir())


def torch_products_in(function, inputs):
    # A dispatch mode would not see inside the module's own op.
    with torch.autograd.profiler.profile() as profile:
        result = function(**inputs)
        if result.requires_grad:
            gradients(result, torch.ones_like(result), inputs)
    product = re.compile(r"aten::\w*(mm|mv|dot|matmul|linear|einsum)(_\w*)?")
    return {event.name for event in profile.function_events if product.fullmatch(event.name)}


@pytest.mark.parametrize("command", EVERY)
def test_no_torch_product_is_dispatched(command):
    subject = Subject(command)
    inputs = subject.inputs(requires_grad=command != FULL)
    assert bool(torch_products_in(subject.by_torch, inputs)) == subject.op.product
    assert not torch_products_in(subject, inputs)


def traced_as_ops(function, inputs):
    return make_fx(lambda *tensors: function(*tensors))(*inputs.values())


def test_two_copies_each_run_their_own_kernels(tmp_path):
    subject = Subject(MM)
    source = Path(subject.module.__file__)
    first, second = (
        import_file(shutil.copytree(source.parent, tmp_path / p) / source.name, f"{p}.mm_bf16")
        for p in ("one", "two")
    )
    inputs = subject.inputs()
    for used, unused in (first, second), (second, first):
        with launches(used) as of_used, launches(unused) as of_unused:
            traced = traced_as_ops(used.mm, inputs)
            subject.check_result(traced(*inputs.values()), **inputs)
        assert of_used
        assert not of_unused


def test_two_modules_of_one_name_each_give_their_own_result():
    subjects = Subject(LINEAR), Subject(LINEAR_GELU)
    modules = [import_file(subject.module.__file__, "same_name") for subject in subjects]
    for subject, module in zip(subjects, modules, strict=True):
        inputs, function = subject.inputs(), getattr(module, subject.spec.function)
        traced = traced_as_ops(function, inputs)
        subject.check_result(traced(*inputs.values()), **inputs)
