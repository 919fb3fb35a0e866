"""An edit in a file that a release wrote is shown alone, and is carried to this version."""

import re
import subprocess

import pytest
import torch
from as_a_user import DEVICE, kgen, load, python_files, shim_of
from headers import assert_header_is_kept, header_of
from release_records import Stored, for_each_adopted, for_each_release


@pytest.fixture
def put_in_git(tmp_path, monkeypatch):
    for name in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE"):  # As in a hook.
        monkeypatch.delenv(name, raising=False)

    def put():
        for command in ("git init", "git add ."):
            subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)

    return put


def replace_once(path, old, new):
    text = path.read_text("utf-8")
    assert text.count(old) == 1
    path.write_text(text.replace(old, new), "utf-8")


def shown_edits(folder):
    return re.findall(r"(?m)^(?!\+\+\+ |--- )[-+].*", kgen("check", folder).output)


@for_each_release(storing="mm_bf16")
def test_an_accepted_edit_is_merged_into_a_module_that_runs(release, tmp_path, put_in_git):
    module = Stored(release, "mm_bf16").unpack(tmp_path)
    header = header_of(module)
    put_in_git()
    replace_once(module, "\nimport triton\n", "\nimport triton\nimport csv as mine\n")
    assert shown_edits(tmp_path) == ["+import csv as mine"]
    assert kgen("accept", module).exit_code == 0

    before = python_files(tmp_path)
    assert kgen("update", tmp_path).exit_code == 1 and python_files(tmp_path) == before
    assert kgen("update", "--merge", tmp_path).exit_code == 0
    assert kgen("check", module, shim_of(module)).exit_code == 0
    assert_header_is_kept(header, header_of(module))
    ones = torch.ones(16, 16, dtype=torch.bfloat16, device=DEVICE)
    assert load(module).mine.excel and torch.equal(load(module).mm(ones, ones), 16 * ones)


@for_each_release(storing="mm_bf16")
def test_an_edit_in_code_that_is_gone_is_a_conflict_that_shows_it(release, tmp_path, put_in_git):
    module = Stored(release, "mm_bf16").unpack(tmp_path)
    put_in_git()
    line = re.search(r".*_[0-9a-f]{8}\".*", module.read_text("utf-8"))[0]  # It has the code's hash.
    replace_once(module, line, f"{line}  # mine")
    assert kgen("update", "--merge", tmp_path).exit_code == 1
    assert shown_edits(tmp_path) == [f"-{line}", f"+{line}  # mine"]


@for_each_adopted(having="tuned")
def test_an_adopted_folder_keeps_its_edits_and_imports(adopted, tmp_path, put_in_git):
    swap, runtime = adopted.unpack(tmp_path), tmp_path / "_kgen_runtime.py"
    put_in_git()
    replace_once(swap, "min_rows: int | None = None", "min_rows: int | None = 7")
    replace_once(runtime, "\nimport triton\n", "\nimport triton\nimport csv as mine\n")
    assert len(shown_edits(tmp_path)) == 3

    assert kgen("update", "--merge", tmp_path).exit_code == 0
    assert len(shown_edits(tmp_path)) == 3
    assert kgen("accept", swap, runtime).exit_code == kgen("check", tmp_path).exit_code == 0
    assert load(swap).swap.__kwdefaults__["min_rows"] == 7
    assert load(swap)._load(runtime.stem).mine.excel
