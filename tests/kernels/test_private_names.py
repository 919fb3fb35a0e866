"""A torch that lacks a private name either runs a module, or is refused on import with the cure."""

import operator
import re
import shutil
from pathlib import Path

import pytest
import torch
from catalogue import ROW
from subject import Subject
from support import CATALOGUE, import_file

NEEDED = [
    "autograd.forward_ad._current_level",
    "autograd.profiler._is_profiler_enabled",
    "_C._are_functorch_transforms_active",
    "_C._dispatch_isTensorSubclassLike",
    "_C._functorch.peek_interpreter_stack",
    "_C._functorch",
]
FOR_SPEED = [
    "_C._is_tracing",
    "_C._is_any_autocast_enabled",
    "_C._cuda_getDevice",
    "_C._cuda_getCurrentRawStream",
    "_C._dynamo.guards._empty_strided_cuda",
]


def imported_without(path, module, folder):
    """A copy of the module. torch has the name back afterwards, since it needs it too."""
    source, (owner, _, name) = Path(module.__file__), path.rpartition(".")
    copy = shutil.copytree(source.parent, folder / "copy") / source.name
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(operator.attrgetter(owner)(torch), name, raising=False)
        return import_file(copy, f"without_{name}")


@pytest.mark.parametrize("path", NEEDED)
def test_a_needed_name_is_missed_on_import(path, tmp_path):
    module = Subject(ROW).module
    with pytest.raises(ImportError, match=rf"{path}.*torch 2\.11 to 2\.13.*`kgen update`"):
        imported_without(path, module, tmp_path)


@pytest.mark.parametrize("path", FOR_SPEED)
def test_a_name_that_only_saves_time_is_not_missed(path, tmp_path):
    subject = Subject(ROW)
    module = imported_without(path, subject.module, tmp_path)
    for _ in range(2):  # A later call launches by another way.
        subject.check_training(module.addmm, **subject.inputs(requires_grad=True))


def test_no_module_reads_a_private_name_that_its_import_has_not_checked():
    for path in CATALOGUE.glob("*.py"):
        if not path.stem.endswith("_precompile"):
            text = path.read_text()
            checked = re.findall(r'_private\(\s*"([\w.]+)"', text)
            read = re.findall(r"(?<![\w.\"])(?:torch\.|(?=_C\.))([\w.]*?\b_[A-Za-z][\w.]*)", text)
            assert read and set(read) <= set(checked), path.name
