"""swap.py and _kgen_swap.py are generated files like any other."""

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
