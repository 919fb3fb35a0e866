"""The report"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from kgen.runtime.swap.calls import _FEW_ROWS, _LOGITS_WANTED, _NO_LABELS, _Swap
from kgen.runtime.swap.install import _restore_when_idle
from kgen.runtime.swap.layers import _is_imported
from kgen.runtime.swap.quantised_layer import _STORED_DTYPES

# Norms are many, and gain little. A call that stays wide is fused all the same.
_MINOR = "norm", "rope", "math_int8", "math_fp8"
_UNDER_ZERO_3 = (
    "Under ZeRO-3, set memory_efficient_linear to false, and give the blocks' class "
    "to set_z3_leaf_modules."
)
_CURES = {
    _FEW_ROWS: "Use larger batches, or swap(model, min_rows=0) to fuse them anyway.",
    _NO_LABELS: "Pass labels to the model to have its loss fused.",
    _LOGITS_WANTED: "The loss is fused in training mode, with gradients on.",
    "its tensors are on the cpu": "Move the model to a GPU.",
}


def _grouped(entries: dict[str, str]) -> dict[str, str]:
    """For each value its names, where those that differ only in numbers are one."""
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, value in entries.items():
        groups[value][re.sub(r"\b\d+\b", "*", name)].append(name or "the model")

    def listed(pattern: str, names: list[str]) -> str:
        return names[0] if len(names) == 1 else f"{pattern} ({len(names)})"

    return {
        value: ", ".join(listed(*item) for item in group.items())
        for value, group in groups.items()
    }


def _outside_blocks(sites: dict[str, str]) -> dict[str, str]:
    """Without the parts that serve only what their block leaves."""
    blocks = tuple(f"{name}." for name, kind in sites.items() if kind == "block")

    def is_part(name: str, kind: str) -> bool:
        is_wrapped = name.endswith(".base_layer")  # By peft's adapter.
        is_own_site = kind.startswith("experts") and not is_wrapped
        return name.startswith(blocks) and not is_own_site

    return {name: kind for name, kind in sites.items() if not is_part(name, kind)}


@dataclass(repr=False)
class _Report:
    """What `swap` did. Print it after some steps to see what ran."""

    _swap: _Swap
    swapped: dict[str, str] = field(default_factory=dict)  # A module's name, its kind.
    skipped: dict[str, str] = field(default_factory=dict)  # A module's name, and why.
    _limits: dict[str, int] = field(default_factory=dict)  # min_rows, by kind.
    _has_where: bool = False
    _is_patched: bool = False  # Whether the model has the calls of adopt's patch.

    @property
    def fused(self) -> Counter[str]:
        """The fused calls of each kind. One in a compiled graph counts once."""
        counts = self._swap.counts.items()
        return Counter({kind: n for (kind, reason), n in counts if reason is None})

    @property
    def stepped_aside(self) -> Counter[tuple[str, str]]:
        """The other calls, by kind and reason."""
        counts = self._swap.counts.items()
        return Counter({(kind, reason): n for (kind, reason), n in counts if reason})

    @property
    def rows_left_out(self) -> float:
        """The share of the rows that got no work, in batches with a mask."""
        rows = self._swap.rows
        return rows["left out"] / (rows["all"] or 1)

    def undo(self) -> None:
        """Gives the model its own code back."""
        if self._has_quantised:
            raise RuntimeError("Quantising cannot be undone. Load the model again.")
        self._swap.is_undone = True
        _restore_when_idle(self._swap)

    @property
    def _has_quantised(self) -> bool:
        return any(kind in _STORED_DTYPES for kind in self.swapped.values())

    def __repr__(self) -> str:
        verb = "Swapped and undid" if self._swap.is_undone else "Swapped"
        lines = [f"{verb} {len(self.swapped)} modules"]
        outer = _outside_blocks(self.swapped)
        for kind, names in _grouped(outer).items():
            lines.append(f"  {kind}: {names}")
        if parts := len(self.swapped) - len(outer):
            lines.append(f"  and {parts} parts of the blocks, for what a block leaves")
        if self._has_quantised:
            lines.append("Quantising cannot be undone.")
        lines += sorted(self._swap.notes)
        if self.skipped:
            lines.append(f"Skipped {len(self.skipped)}")
        for reason, names in _grouped(self.skipped).items():
            lines.append(f"  {names}: {reason}")
        if self._swap.counts:
            lines += ["Calls", *self._calls()]
        elif self.swapped or self._is_patched:
            lines.append("No calls yet")
        if rows := self._swap.rows["all"]:
            lines.append(f"Padding: {self.rows_left_out:.0%} of {rows} rows left out")
        for reason, count in self._swap.pads_kept.items():
            lines.append(f"Padding: kept in {count} calls, since {reason}")
        if verdict := self._verdict():
            lines.append(verdict)
        return "\n".join(lines)

    def _calls(self) -> Iterator[str]:
        counted = [kind for kind, _ in self._swap.counts]  # A block counts its MLP too.
        for kind in dict.fromkeys([*_outside_blocks(self.swapped).values(), *counted]):
            limit = self._limits.get(kind)
            if fused := self.fused[kind]:
                yield f"  {kind}: {fused} fused"
            else:
                yield f"  {kind}: 0 fused, so it never ran"
            for (each, reason), count in self.stepped_aside.items():
                if each == kind:
                    has_note = reason == _FEW_ROWS and limit is not None
                    note = f" (min_rows is {limit})" if has_note else ""
                    yield f"    {count} stepped aside: {reason}{note}"

    def _verdict(self) -> str | None:
        """One line, where little or nothing was fused."""
        if not (self.swapped or self._is_patched or self._swap.counts):
            if self.skipped:
                return "This swap fuses nothing, for the reasons above."
            if self._has_where:
                return "This swap fuses nothing, since `where` picked no site."
            return "This model has no site. Try `kgen adopt --script` for a patch."
        aside = Counter(
            {x: n for x, n in self.stepped_aside.items() if x[0] not in _MINOR}
        )
        if aside.total() <= sum(n for x, n in self.fused.items() if x not in _MINOR):
            return None
        (_, reason), _ = aside.most_common(1)[0]
        cure = _CURES.get(reason, "Remove that cause to gain from the swap.")
        if _is_imported("deepspeed") and reason.endswith(
            ("has a hook", "was replaced")
        ):
            cure = _UNDER_ZERO_3
        if reason.endswith("which was not adopted"):
            cure = "Run the model in the adopted dtype, or adopt it with that --dtype."
        return f"{'Little' if self.fused else 'Nothing'} was fused: {reason}. {cure}"
