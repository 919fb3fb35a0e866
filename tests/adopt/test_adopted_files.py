"""swap.py and _kgen_swap.py are generated files like any other."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from kgen.errors import Refusal
from kgen.spec.adoption import SITES, Adoption
from kgen.vendor import adopted, stamp
from kgen.vendor.comparison import read_stamped

ADOPTION = Adoption("bf16", ("gated_silu",))
CASES = "m,n,k\n1,8,8\n"
OTHER_CAP = (
    "linear_cross_entropy --name capped_loss --epilogue 'cap * tanh(x / cap)' --input cap:scalar"
)


@pytest.fixture
def folder(kgen):
    adopted.write(ADOPTION, CASES, Path("app"))
    return Path("app")


def texts(folder):
    return {path.name: path.read_text() for path in folder.glob("*.py")}


@pytest.mark.parametrize("name", ["_kgen_swap.py", "swiglu_bf16.py"])
def test_what_a_swap_needs_is_missed_and_restored(kgen, folder, name):
    before = texts(folder)
    (folder / name).unlink()
    assert f"{name} is missing" in kgen("check app/swap.py", 1)
    kgen("update app/swap.py")
    assert texts(folder) == before


def test_check_and_update_need_no_torch(folder):
    (folder / "_kgen_swap.py").unlink()
    code = "import sys; sys.modules.update(torch=None); from kgen.cli import main; main()"
    for command in "update", "check":
        subprocess.run([sys.executable, "-c", code, command], check=True)
    assert (folder / "_kgen_swap.py").exists()


def test_an_engine_of_another_version_is_refused_until_updated(kgen, folder):
    engine, before = folder / "_kgen_swap.py", texts(folder)
    found = read_stamped(engine)
    body = found.body.replace('_VERSION = "', '_VERSION = "old')
    engine.write_text(stamp.header(found.recipe, body) + body)
    done = subprocess.run([sys.executable, "app/swap.py"], capture_output=True, text=True)
    assert "is of another version. Run `kgen update`" in done.stderr
    assert "is stale" in kgen("check app", 1)
    kgen("update app/swap.py")
    assert texts(folder) == before


@pytest.mark.parametrize(
    "change",
    [
        ("gated_silu", "gated_silu,nothing"),
        ("bf16", "int8"),
        ("gated_silu", "$(id)"),
        (" --c", " -"),
    ],
    ids=str,
)
def test_a_bad_header_is_refused(kgen, folder, snapshot, change):
    swap = folder / "swap.py"
    swap.write_text(swap.read_text().replace(*change, 1))
    before = snapshot()
    assert "command is not valid" in kgen("update app", 1) and snapshot() == before


def test_an_engine_without_a_swap_may_go(kgen, folder):
    (folder / "swap.py").unlink()
    assert "Nothing needs app/_kgen_swap.py" in kgen("emit mm --shared -o app")


@pytest.mark.parametrize(
    ("command", "site"),
    [
        ("linear --batch-invariant", "unaligned"),
        ("linear --cpu torch --no-shim", "unaligned"),
        ("swiglu --batch-invariant --shared", "gated_silu"),
    ],
)
@pytest.mark.parametrize("force", [False, True])
def test_a_users_module_that_can_serve_is_kept_as_it_is(kgen, command, site, force):
    kgen(f"emit {command} -o app")
    before = texts(Path("app"))
    adopted.write(Adoption("bf16", (site,)), CASES, Path("app"), force=force)
    assert before.items() <= texts(Path("app")).items()
    assert "all current" in kgen("check app")


@pytest.mark.parametrize(
    ("command", "site"),
    [
        (OTHER_CAP, "capped_loss"),
        ("linear --no-backward", "unaligned"),
        ("mul_relu --name linear_bf16", "unaligned"),
    ],
)
def test_a_users_module_that_cannot_serve_is_replaced_only_by_force(kgen, snapshot, command, site):
    kgen(f"emit {command} -o app")
    before = snapshot()
    with pytest.raises(Refusal, match=f"holds `kgen emit {command.split()[0]} (.|\\n)*--force"):
        adopted.write(Adoption("bf16", (site,)), CASES, Path("app"))
    assert snapshot() == before
    adopted.write(Adoption("bf16", (site,)), CASES, Path("app"), force=True)
    assert "all current" in kgen("check app")


@pytest.mark.parametrize(
    ("earlier", "later", "message"),
    [
        (("gated_silu",), Adoption("bf16", ("gated_silu", "int8")), "int8 in place of wide"),
        (("int8",), Adoption("bf16", ("gated_silu",)), "wide in place of int8"),
        (("int8",), Adoption("bf16", ("fp8",)), "fp8 in place of int8"),
        (("gated_silu",), Adoption("fp16", ("gated_silu",)), "fp16 in place of bf16"),
    ],
)
def test_a_second_adopt_changes_a_models_swap_only_by_force(
    kgen, snapshot, earlier, later, message
):
    adopted.write(Adoption("bf16", earlier), CASES, Path("app"))
    before = snapshot()
    with pytest.raises(Refusal, match=message):
        adopted.write(later, CASES, Path("app"))
    assert snapshot() == before
    adopted.write(later, CASES, Path("app"), force=True)
    assert later.command in Path("app/swap.py").read_text()


def test_a_second_adopt_may_add_sites_and_change_the_cases(folder):
    more = Adoption("bf16", ("gated_silu", "unaligned"))
    assert adopted.write(more, f"{CASES}2,8,8\n", folder).cases == "Replaced"
    assert more.command in (folder / "swap.py").read_text()


def test_two_models_share_a_folder_and_force_leaves_it_to_the_last(kgen, folder):
    other, cases = Adoption("bf16", ("unaligned",)), "m,n,k\n1,9,9\n"
    assert not adopted.write(other, cases, folder).left_over
    assert "--sites gated_silu,unaligned " in (folder / "swap.py").read_text()
    assert (folder / "cases.csv").read_text() == f"{CASES}1,9,9\n"
    again = adopted.write(ADOPTION, CASES, folder)
    assert (again.changed, again.cases) == ([], "Unchanged") and "all current" in kgen("check")
    assert adopted.write(other, cases, folder, force=True).left_over == [folder / "swiglu_bf16.py"]
    assert (folder / "cases.csv").read_text() == cases


def test_the_modules_flags_reach_earlier_later_and_lost_modules(kgen, folder):
    adopted.write(Adoption("bf16", (), cpu="torch", shim=False), CASES, folder)
    adopted.write(Adoption("bf16", ("unaligned",)), CASES, folder)
    before = texts(folder)
    for name in "swiglu_bf16.py", "linear_bf16.py":
        assert "--cpu torch --shared --no-shim\n" in before[name]
        (folder / name).unlink()
    kgen("update")
    assert texts(folder) == before and not [*folder.glob("*bf16_precompile.py")]


def test_a_patch_is_replaced_unless_it_was_edited(folder):
    path = folder / "adopt.patch"
    for text in "first\n", "second\n":
        adopted.write(ADOPTION, CASES, folder, patch=text)
        assert path.read_text().endswith(text)
    path.write_text(f"{path.read_text()}mine\n")
    with pytest.raises(Refusal, match="adopt.patch was edited"):
        adopted.write(ADOPTION, CASES, folder, patch="third\n")
    assert path.read_text().endswith("mine\n")


@pytest.mark.parametrize(
    ("site", "command"),
    [
        ("capped_loss", OTHER_CAP),
        ("gated_silu", "swiglu --no-backward --shared"),
        ("gated_silu", "swiglu --activation gelu --name swiglu_bf16"),
    ],
)
def test_a_module_that_its_swap_cannot_use_is_refused_or_fails_the_check(
    kgen, snapshot, site, command
):
    adopted.write(Adoption("bf16", (site,)), CASES, Path("app"))
    fresh, before = texts(Path("app")), snapshot()
    assert "app/swap.py loads" in kgen(f"emit {command} -o app", 1) and snapshot() == before
    kgen(f"emit {command} -o app --force")
    assert "app/swap.py loads" in kgen("check app", 1)
    kgen(re.search("`kgen (emit [^`]*)` writes", kgen("check app/swap.py", 1))[1])
    assert texts(Path("app")) == fresh


def test_update_follows_no_header_that_the_swap_cannot_use(kgen, folder, snapshot):
    module = folder / "swiglu_bf16.py"
    module.write_text(module.read_text().replace("--dtype bf16", "--dtype fp16", 1))
    before = snapshot()
    assert "app/swap.py loads" in kgen("update --force", 1) and snapshot() == before


def test_a_module_widened_to_any_dtype_still_serves(kgen, folder):
    module = folder / "swiglu_bf16.py"
    module.write_text(module.read_text().replace("--dtype bf16", "--dtype any", 1))
    kgen("update")
    assert adopted.write(ADOPTION, CASES, folder).changed == []
    kgen("check")


@pytest.mark.parametrize("name", ["swap.py", "swiglu_bf16.py", "_kgen_swap.py"])
@pytest.mark.parametrize("command", ["check", "update"])
def test_an_emptied_file_is_noticed(kgen, folder, name, command):
    (folder / "swiglu_bf16_precompile.py").unlink()
    (folder / name).write_text("")
    assert f"{folder / name} has no kgen header" in kgen(command, 1)


def test_a_module_that_the_user_took_over_is_passed_by(kgen, folder):
    kgen("emit swiglu --no-shim -o app")
    module = folder / "swiglu_bf16.py"
    module.write_text(read_stamped(module).body)
    assert "all current" in kgen("check")


def test_a_lost_module_is_restored_with_its_own_flags(kgen, folder):
    kgen("emit swiglu --batch-invariant --shared -o app")
    before = texts(folder)
    (folder / "swiglu_bf16.py").unlink()
    kgen("update")
    assert texts(folder) == before


def test_cases_in_another_encoding_are_the_users(folder):
    (folder / "cases.csv").write_text(CASES, "utf-16")
    with pytest.raises(Refusal, match="cases.csv was edited"):
        adopted.write(ADOPTION, CASES, folder)
    assert adopted.write(ADOPTION, CASES, folder, force=True).cases == "Replaced"


@pytest.mark.slow
def test_a_repos_checks_find_nothing(kgen):
    sites = tuple(site for site in SITES if site.endswith(("loss", "tanh", "int4", "unaligned")))
    adopted.write(Adoption("any", sites), "", Path("app"))
    checks = "mypy --ignore-missing-imports", "ruff check --isolated --extend-select B,I,UP"
    for check in *checks, "ruff format --isolated --check", "pyupgrade --py310-plus":
        command = [sys.executable, "-m", *check.split(), *Path("app").glob("*.py")]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_adopting_again_carries_an_accepted_edit(kgen, folder):
    swap = folder / "swap.py"
    swap.write_text(swap.read_text().replace("import os\n", "import os  # mine\n"))
    kgen(f"accept {swap}")
    adopted.write(Adoption("bf16", ("gated_silu", "loss")), CASES, folder)
    assert "# mine" in swap.read_text() and '"loss"' in swap.read_text()
    assert "needs its original" not in kgen("check")
