"""Files that a release wrote pass through `check`, `update` and `emit` whole."""

import shlex

from as_a_user import kgen, python_files, shim_of
from headers import assert_header_is_kept, header_of
from release_records import Stored, for_each_release, for_each_stored


@for_each_stored()
def test_check_finds_it_unedited_and_update_keeps_its_header(stored, tmp_path):
    module = stored.unpack(tmp_path)
    files, headers = python_files(tmp_path), {x: header_of(x) for x in tmp_path.iterdir()}
    assert len(headers[module][2]) == len(stored.recipe.get("tuned", []))

    checked = kgen("check", tmp_path)
    assert "kgen update --force" not in checked.output
    assert python_files(tmp_path) == files

    update = kgen("update", tmp_path)
    assert update.exit_code == 0, update.output
    was_stale = python_files(tmp_path) != files
    assert checked.exit_code == (1 if was_stale else 0), checked.output
    assert kgen("check", *headers).exit_code == 0
    for path, header in headers.items():
        assert_header_is_kept(header, header_of(path))


@for_each_stored(having="tuned")
def test_its_command_emits_the_same_files_and_keeps_their_tuning(stored, tmp_path):
    module = stored.unpack(tmp_path)
    names, header = set(python_files(tmp_path)), header_of(module)
    if "--shared" in stored.recipe["command"]:  # `emit` never changes a folder's runtime.
        assert kgen("update", tmp_path).exit_code == 0
    result = kgen(*shlex.split(stored.recipe["command"])[1:], "-o", tmp_path)
    assert result.exit_code == 0, result.output
    assert set(python_files(tmp_path)) == names
    assert_header_is_kept(header, header_of(module))
    assert kgen("check", tmp_path).exit_code == 0


@for_each_release(storing="mm_bf16")
def test_a_module_and_its_shim_are_updated_in_folders_of_their_own(release, tmp_path):
    module = Stored(release, "mm_bf16").unpack(tmp_path)
    for folder, path in (("module", module), ("shim", shim_of(module))):
        (tmp_path / folder).mkdir()
        moved = path.rename(tmp_path / folder / path.name)
        header = header_of(moved)
        assert kgen("update", moved.parent).exit_code == 0
        assert kgen("check", moved).exit_code == 0
        assert list(moved.parent.iterdir()) == [moved]
        assert_header_is_kept(header, header_of(moved))


@for_each_release(storing="mm_bf16")
def test_an_edit_is_still_seen_and_only_force_discards_it(release, tmp_path):
    module = Stored(release, "mm_bf16").unpack(tmp_path)
    header, edited = header_of(module), module.read_bytes() + b"MY_LIMIT = 3\n"
    module.write_bytes(edited)

    checked = kgen("check", module)
    assert checked.exit_code == 1 and "kgen update --force" in checked.output
    assert kgen("update", module).exit_code == 1
    assert kgen("emit", "mm", "-o", tmp_path).exit_code == 1
    assert module.read_bytes() == edited

    assert kgen("update", "--force", module).exit_code == 0
    assert b"MY_LIMIT" not in module.read_bytes()
    assert_header_is_kept(header, header_of(module))
