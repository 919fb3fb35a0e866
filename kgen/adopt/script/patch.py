"""From what the first run saw to edits, and from edits to a patch."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from kgen.adopt.imports import Importing
from kgen.adopt.script import edits
from kgen.adopt.script.records import Observation, Place, Product
from kgen.adopt.script.source import Edit, Source
from kgen.vendor import sections

ACTIVATIONS = "relu", "gelu", "silu"
FEWEST_CLASSES = 32  # A smaller head's logits cost nothing.


class Patch:
    def __init__(self, seen: Observation, importing: Importing) -> None:
        self.seen, self.importing = seen, importing
        files = sorted({place.file for place in seen.lines})
        self.sources = {x.path: x for x in map(_editable, files) if x}
        self.edits: list[Edit] = []
        for edit in self._candidates():
            if self._fits(edit):
                self.edits.append(edit)
        self.edits.sort(key=lambda edit: (edit.place.file, edit.offset))

    def _candidates(self) -> Iterator[Edit]:
        """Those that gain most come first, since one may be in another's way."""
        for source in self.sources.values():
            yield from source.earlier_edits()
        for product in self.seen.products:
            if is_a_head(product) and not self._is_swapped(product, "loss"):
                yield from self._head(product)
        for path, source in self.sources.items():
            lines = {place.line for place in self.seen.lines if place.file == path}
            yield from edits.residuals(source, lines)
            yield from edits.rotations(source, lines)
        for product in self.seen.products:
            place, called = product.stack[0]
            is_open = not self._is_swapped(product, "mlp_", "linear_", "gated_", "block")
            if product.next_op in ACTIVATIONS and is_open and place.file in self.sources:
                yield from edits.activations(self.sources[place.file], place.line, called)

    def _is_swapped(self, product: Product, *kinds: str) -> bool:
        sites = self.seen.findings.sites
        owners = [name for name in sites if is_within(product.module, name)]
        return any(kind in sites[name] for name in owners for kind in kinds)

    def _head(self, head: Product) -> Iterator[Edit]:
        """At its innermost line that no other product shares, as they do a class of layers."""
        others = Counter(x for each in self.seen.products if each is not head for x in each.stack)
        for place, called in head.stack:
            if not others[place, called]:
                source = self.sources.get(place.file)
                yield from filter(None, [source and edits.head(source, place.line, called)])
                return

    def _fits(self, edit: Edit) -> bool:
        """Whether it touches no other edit, and leaves a file that parses."""
        if not edit.changes:
            return True
        others = [x for x in self.edits if x.place.file == edit.place.file]
        changes = [change for other in others for change in other.changes]
        for one, other in itertools.product(edit.changes, changes):
            if one == other or (one.start < other.end and other.start < one.end):
                return False
        patched = self.sources[edit.place.file].with_edits([*others, edit], ["import x"])
        try:
            compile(patched, "patched", "exec", dont_inherit=True)
        except SyntaxError:
            return False
        return True

    def applied(self, chosen: Iterable[Edit]) -> dict[Path, bytes]:
        """The files that change."""
        patched = {}
        for path, group in itertools.groupby(chosen, lambda edit: edit.place.file):
            source = self.sources[path]
            data = source.with_edits(group, self.importing.lines("fused", path))
            if data != source.data:
                patched[path] = data
        return patched

    def places_when_applied(self) -> dict[Edit, Place]:
        """Where each edit's call is, with all of them made."""
        sources = self.sources | {x: Source(x, y) for x, y in self.applied(self.edits).items()}
        calls = [edit for path in sorted(sources) for edit in sources[path].earlier_edits()]
        return {edit: call.place for edit, call in zip(self.edits, calls, strict=True)}

    def text(self, chosen: Iterable[Edit]) -> str:
        lines: list[str] = []
        for path, data in self.applied(chosen).items():
            lines += self.sources[path].diff(data, Path(os.path.relpath(path)).as_posix())
        return "".join(lines)


def is_a_head(product: Product) -> bool:
    return product.loss == "cross_entropy" and product.columns >= FEWEST_CLASSES


def is_within(name: str, owner: str) -> bool:
    return not owner or f"{name}.".startswith(f"{owner}.")


def _editable(path: Path) -> Source | None:
    """`git apply` reaches only the files under the current folder."""
    if not path.is_relative_to(Path.cwd()):
        return None
    data = path.read_bytes()
    try:
        is_generated = sections.has_header(data.decode())
        return None if is_generated else Source(path, data)
    except (UnicodeDecodeError, SyntaxError):  # Code may name any file as its own.
        return None
