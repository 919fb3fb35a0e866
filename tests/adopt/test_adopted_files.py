"""swap.py and _kgen_swap.py are generated files like any other."""

import subprocess
import sys
from pathlib import Path

import pytest

from kgen.spec.adoption import SITES, Adoption
from kgen.vendor import adopted, stamp
from kgen.vendor.comparison import read_stamped

ADOPTION = Adoption("bf16", ("gated_silu",))


@pytest.fixture
def folder(kgen):
    adopted.write(ADOPTION, "m,n,k\n1,8,8\n", Path("app"))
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


@pytest.mark.slow
def test_a_repos_checks_find_nothing(kgen):
    sites = tuple(site for site in SITES if site.endswith(("loss", "tanh", "int4", "unaligned")))
    adopted.write(Adoption("any", sites), "", Path("app"))
    checks = "mypy --ignore-missing-imports", "ruff check --isolated --extend-select B,I,UP"
    for check in *checks, "ruff format --isolated --check", "pyupgrade --py310-plus":
        command = [sys.executable, "-m", *check.split(), *Path("app").glob("*.py")]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
