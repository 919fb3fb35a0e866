"""A file of the user's, and edits to it that leave all its other bytes alone."""

import ast
import codecs
import difflib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kgen.adopt.script.records import Place

METHODS = "head", "residual", "activated", "rope"  # Those of `fused`.


class Change(NamedTuple):
    start: int
    end: int
    text: str


class Edit(NamedTuple):
    method: str
    place: Place
    changes: tuple[Change, ...]  # The first has the call of `fused`. An earlier patch's has none.
    offset: int  # Where that call is.
    lines: range  # Those whose ops it takes over.


class Source:
    def __init__(self, path: Path, data: bytes) -> None:
        self.path, self.data, self.tree = path, data, ast.parse(data)
        self.starts = [0, *itertools.accumulate(len(line) + 1 for line in data.split(b"\n"))]
        self.starts[0] = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
        self.newline = "\r\n" if b"\r\n" in data else "\n"
        self.nodes: list[Any] = [*ast.walk(self.tree)]
        self.parents = {child: x for x in self.nodes for child in ast.iter_child_nodes(x)}
        self.imported = self._imported_name()
        self.fused = self.imported or ("kgen_fused" if self.has_name("fused") else "fused")

    def _imported_name(self) -> str | None:
        for node in self.tree.body:
            if isinstance(node, ast.ImportFrom) and f".{node.module}".endswith(".swap"):
                for alias in node.names:
                    if alias.name == "fused":
                        return alias.asname or alias.name
        return None

    def has_name(self, name: str) -> bool:
        """Whether any scope of the file binds or reads it."""
        named = [x for x in self.nodes if not isinstance(x, ast.keyword)]
        return any(getattr(x, key, None) == name for x in named for key in ("id", "arg", "name"))

    def start(self, node: Any) -> int:
        return self.starts[node.lineno - 1] + node.col_offset

    def end(self, node: Any) -> int:
        return self.starts[node.end_lineno - 1] + node.end_col_offset

    def between(self, start: int, end: int) -> str:
        return self.data[start:end].decode()

    def text(self, node: Any) -> str:
        return self.between(self.start(node), self.end(node))

    def replacing(self, node: Any, text: str) -> Change:
        return Change(self.start(node), self.end(node), text)

    def without(self, statement: Any) -> Change | None:
        """Removes its lines, if they hold no other statement."""
        start, end = self.starts[statement.lineno - 1], self.starts[statement.end_lineno]
        before = self.between(start, self.start(statement))
        after = self.between(self.end(statement), end).partition("#")[0]
        return None if (before + after).strip() else Change(start, end, "")

    def edit(self, method: str, nodes: Sequence[Any], *changes: Change) -> Edit:
        lines = range(min(x.lineno for x in nodes), max(x.end_lineno for x in nodes) + 1)
        return Edit(method, Place(self.path, lines[0]), changes, changes[0].start, lines)

    def earlier_edits(self) -> list[Edit]:
        """The calls of `fused` that the file has, in their order."""
        edits = []
        for node in self.nodes:
            match node:
                case ast.Attribute(ast.Name(self.imported), method) if method in METHODS:
                    place, lines = (
                        Place(self.path, node.lineno),
                        range(node.lineno, node.lineno + 1),
                    )
                    edits.append(Edit(method, place, (), self.start(node), lines))
        return sorted(edits, key=lambda edit: edit.offset)

    def with_edits(self, edits: Iterable[Edit], import_lines: Sequence[str]) -> bytes:
        changes = [change for edit in edits for change in edit.changes]
        if changes and not self.imported:
            # First, so that it stays above a decorator that goes in the same place.
            changes.insert(0, self._import(import_lines, min(changes).start))
        data = self.data
        for start, end, text in sorted(changes, key=lambda x: x[:2])[::-1]:
            data = data[:start] + text.encode() + data[end:]
        return data

    def _import(self, lines: Sequence[str], first_use: int) -> Change:
        """After the last import that comes before any edit, or else before the first edit."""
        *lines, last = lines
        lines.append(last if self.fused == "fused" else f"{last} as {self.fused}")
        before = [x for x in self.tree.body if self.end(x) <= first_use]
        imports = [x for x in before if isinstance(x, ast.Import | ast.ImportFrom)]
        earlier: Any = (imports or before or [None])[-1]
        place = self.starts[earlier.end_lineno if earlier else 0]
        if isinstance(earlier, ast.ImportFrom | ast.Import):
            lines.insert(0, "")
        return Change(place, place, "".join(line + self.newline for line in lines))

    def diff(self, new: bytes, name: str) -> Iterator[str]:
        """Without git's own header, so that its paths start from the current folder."""
        old_lines, new_lines = _lines(self.data), _lines(new)
        tab = "\t" if " " in name else ""
        for line in difflib.unified_diff(old_lines, new_lines, f"a/{name}{tab}", f"b/{name}{tab}"):
            yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _lines(data: bytes) -> list[str]:
    """As git cuts them, which is not at a form feed."""
    *whole, last = data.decode().split("\n")
    return [*(f"{line}\n" for line in whole), *filter(None, [last])]
