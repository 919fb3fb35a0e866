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
    """A module, with its shim and its shared files, as a release wrote them."""

    release: Path
    name: str

    @property
    def recipe(self):
        return read_json(self.release / "modules.json")[self.name]

    @property
    def interface(self):
        return read_json(self.release / "interface.json")["modules"][self.name]

    @property
    def files(self):
        flags = self.recipe["command"].split()
        stems = {self.name: f"{self.name}_precompile"}
        if "--shared" in flags:
            stems["_kgen_runtime"] = "_kgen_precompile"
        for_shims = [] if "--no-shim" in flags else stems.values()
        return [f"{stem}.py" for stem in (*stems, *for_shims)]

    def rows(self, table):
        return [rest for name, *rest in read_table(self.release / table) if name == self.name]

    def unpack(self, folder):
        """Returns the module's path."""
        for file in self.files:
            (folder / file).write_bytes(_archive(self.release)[file])
        return folder / f"{self.name}.py"


@dataclass(frozen=True)
class Adopted:
    """A folder, as a release's `kgen adopt` wrote it."""

    release: Path
    name: str

    @property
    def recipe(self):
        return read_json(self.release / "adopted.json")[self.name]

    @property
    def interface(self):
        return read_json(self.release / "interface.json")["adopted"][self.name]

    def unpack(self, folder):
        """Returns the path of swap.py."""
        for name, content in _archive(self.release).items():
            if Path(name).parent.name == self.name:
                (folder / Path(name).name).write_bytes(content)
        return folder / "swap.py"


def stored_modules(release):
    return [Stored(release, name) for name in read_json(release / "modules.json")]


def adopted_folders(release):
    path = release / "adopted.json"
    return [Adopted(release, name) for name in read_json(path)] if path.exists() else []


def _cases(records):
    return [
        pytest.param(
            record,
            id=f"{record.release.name}-{record.name}",
            marks=[pytest.mark.slow] if record.recipe.get("slow") else [],
        )
        for record in records
    ]


def for_each_stored(having=None):
    """Runs a test on each stored module, or on each whose recipe has the key `having`."""
    modules = [stored for release in RELEASES for stored in stored_modules(release)]
    chosen = [stored for stored in modules if having is None or having in stored.recipe]
    return pytest.mark.parametrize("stored", _cases(chosen))


def for_each_adopted(having=None):
    """The same for the adopted folders."""
    folders = [adopted for release in RELEASES for adopted in adopted_folders(release)]
    chosen = [adopted for adopted in folders if having is None or having in adopted.recipe]
    return pytest.mark.parametrize("adopted", _cases(chosen))


def for_each_release(storing=None):
    """Runs a test on each release, or on each that stores the module of that name."""
    chosen = [x for x in RELEASES if storing is None or storing in read_json(x / "modules.json")]
    return pytest.mark.parametrize("release", chosen, ids=lambda path: path.name)
