"""How a program imports from swap.py."""

import keyword
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple


class Importing(NamedTuple):
    folder: Path  # It holds swap.py.
    root: Path  # The folder that Python searches first: the script's, or the current one.

    @property
    def module(self) -> str:
        return ".".join([*(self._package or ()), "swap"])

    def lines(self, name: str, file: Path | None = None) -> list[str]:
        """What imports a name in `file`, or else in a program that runs from the current folder."""
        last = f"from {self.module} import {name}"
        if self._package is not None:
            return [last]
        if file is None:
            return ["import sys", f"sys.path.append({str(self.folder)!r})", last]
        way = os.path.relpath(self.folder.resolve(), file.parent)
        folder = f"os.path.join(os.path.dirname(__file__), {way!r})"
        return ["import os", "import sys", f"sys.path.append({folder})", last]

    @property
    def _package(self) -> tuple[str, ...] | None:
        parts = Path(os.path.relpath(self.folder.resolve(), self.root)).parts
        are_names = all(part.isidentifier() and not keyword.iskeyword(part) for part in parts)
        return parts if are_names and not self._is_hidden(parts) else None

    def _is_hidden(self, parts: tuple[str, ...]) -> bool:
        """Whether Python finds something else by one of these folders' names."""
        if parts and parts[0] in sys.stdlib_module_names:
            return True
        search = [str(self.root), *sys.path]
        for depth, part in enumerate(parts, 1):
            found, own = PathFinder.find_spec(part, search), self.root.joinpath(*parts[:depth])
            # A folder that is yet to be written loses only to a package with an __init__.py.
            if not own.exists():
                return found is not None and found.origin is not None
            search = list(found.submodule_search_locations or []) if found else []
            if str(own) not in search:
                return True
        return False
