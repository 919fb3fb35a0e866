"""Tuning lives in the header. These tests bring their own entries, as only their text matters."""

from dataclasses import dataclass, replace

import pytest

from kgen import files, stamp
from kgen.errors import Refusal, UsageError


@dataclass(frozen=True)
class Entry:
    rows: int

    def __str__(self):
        return f"rows={self.rows}"

    @classmethod
    def parse(cls, text):
        return cls(int(text.removeprefix("rows=")))


@pytest.fixture
def tuned(module, monkeypatch):
    monkeypatch.setattr(stamp, "Entry", Entry)
    for name in ("render_module", "render_shim"):
        monkeypatch.setattr(files, name, lambda spec: f"TUNED = {[e.rows for e in spec.tuning]}\n")
    monkeypatch.setattr(files, "_stamped_pair", files._stamped_pair.__wrapped__)
    spec = replace(files.read_spec(module), tuning=(Entry(16), Entry(4)))
    files.rewrite(module, spec)
    return spec


def test_tuning_is_stored_in_both_headers(kgen, module, shim, tuned):
    for path in (module, shim):
        assert path.read_text().splitlines()[2:4] == ["# Tuned: rows=16", "# Tuned: rows=4"]
    assert files.read_spec(module) == tuned
    kgen("check")


@pytest.mark.parametrize("command", ["update", "emit MM --dtype bfloat16 --no-backward"])
def test_the_same_command_keeps_tuning(kgen, module, tuned, command):
    original = module.read_text()
    module.write_text(original + "# mine\n")
    kgen(f"{command} --force")
    assert module.read_text() == original


def test_another_command_drops_tuning_only_by_force_and_says_so(kgen, module, tuned, snapshot):
    before = snapshot()
    assert "would drop its tuning" in kgen("emit mm", exit_code=1)
    assert snapshot() == before
    assert "dropped its tuning: # Tuned: rows=16" in kgen("emit mm --force")
    assert files.read_spec(module).tuning == ()


def test_deleting_a_line_of_the_module_drops_that_entry(kgen, module, shim, tuned):
    module.write_text(module.read_text().replace("# Tuned: rows=16\n", ""))
    kgen("update")
    assert "TUNED = [4]" in module.read_text()
    assert "rows=16" not in shim.read_text()


def test_a_damaged_entry_is_named_and_emit_restores_it_from_the_shim(kgen, module, tuned):
    module.write_text(module.read_text().replace("rows=16", "rows=many"))
    assert "# Tuned: rows=many" in kgen("update --force", exit_code=1)
    kgen("emit mm --no-backward --force")
    assert files.read_spec(module) == tuned


@pytest.mark.parametrize("which", ["module", "shim"])
def test_rewrite_loses_no_edit(request, module, tuned, snapshot, which):
    path = request.getfixturevalue(which)
    path.write_text(path.read_text() + "# mine\n")
    before = snapshot()
    with pytest.raises(Refusal, match="edited by hand"):
        files.check_rewritable(module)
    with pytest.raises(Refusal, match="edited by hand"):
        files.rewrite(module, replace(tuned, tuning=(Entry(1),)))
    assert snapshot() == before


def test_rewrite_refuses_a_module_whose_command_has_changed(module, tuned):
    module.write_text(module.read_text().replace(" --no-backward", ""))
    with pytest.raises(Refusal, match="no longer holds"):
        files.rewrite(module, tuned)


def test_rewrite_adds_no_shim(module, shim, tuned):
    shim.unlink()
    written = files.rewrite(module, replace(tuned, tuning=()))
    assert [comparison.path for comparison in written] == [module]


def test_a_shim_is_not_taken_for_its_module(shim):
    with pytest.raises(UsageError, match="Give its module, mm_bf16.py"):
        files.read_spec(shim)
