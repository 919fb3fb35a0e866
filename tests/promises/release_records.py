"""Reads the records in releases/."""

import json
import tarfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("releases/*/modules.json"))


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def read_table(path):
    """The rows of a .tsv file, without its heading."""
    return [line.split("\t") for line in path.read_text("utf-8").splitlines()[1:]]


@cache
def _archive(release):
    with tarfile.open(release / "files.tar.xz") as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


@dataclass(frozen=True)
class Stored:
    """A module and its shim, as a release wrote them."""

    release: Path
    name: str

    @property
    def recipe(self):
        return read_json(self.release / "modules.json")[self.name]

    @property
    def interface(self):
        return read_json(self.release / "interface.json")["modules"][self.name]

    def rows(self, table):
        return [rest for name, *rest in read_table(self.release / table) if name == self.name]

    def unpack(self, folder):
        """Returns the module's path."""
        for file in (f"{self.name}.py", f"{self.name}_precompile.py"):
            (folder / file).write_bytes(_archive(self.release)[file])
        return folder / f"{self.name}.py"


def stored_modules(release):
    return [Stored(release, name) for name in read_json(release / "modules.json")]


def for_each_stored(having=None):
    """Runs a test on each stored module, or on each whose recipe has the key `having`."""
    cases = [
        pytest.param(
            stored,
            id=f"{release.name}-{stored.name}",
            marks=[pytest.mark.slow] if stored.recipe.get("slow") else [],
        )
        for release in RELEASES
        for stored in stored_modules(release)
        if having is None or having in stored.recipe
    ]
    return pytest.mark.parametrize("stored", cases)


for_each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
