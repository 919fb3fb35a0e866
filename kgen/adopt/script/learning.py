"""Both runs, and what they show together."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kgen.adopt.imports import Importing
from kgen.adopt.script import checking, runs
from kgen.adopt.script.patch import Patch
from kgen.adopt.script.records import Job, Observation, Outcome, Trial
from kgen.adopt.script.source import Edit
from kgen.adopt.sites import Findings
from kgen.runtime.swap.edits.residual import _rows_for_a_half
from kgen.runtime.swap.logits import _rows_for_a_loss
from kgen.runtime.swap.sites.mlp import _rows_for_one_activation


@dataclass
class Lesson:
    seen: Observation
    of_swap: Outcome
    of_edits: dict[Edit, Outcome]
    patch: str
    check: checking.Check

    @property
    def findings(self) -> Findings:
        """Those of swap's own sites, and of the edits that fused."""
        findings = Findings()
        findings.include(self.seen.findings)
        for outcome in self.of_edits.values():
            for kind, case in outcome.cases:
                findings.add(kind, [case] if case else [], rows_needed(outcome))
        return findings

    @property
    def fused_weights(self) -> set[str]:
        return self.of_swap.weights.union(*(x.weights for x in self.of_edits.values()))

    @property
    def tokens(self) -> range:
        """From the fewest rows that a layer had, to the most."""
        products = [x for x in self.seen.products if x.weight in self.fused_weights]
        rows = [count for x in products or self.seen.products for count in x.rows if count]
        return range(min(rows, default=1), max(rows, default=1) + 1)


def rows_needed(outcome: Outcome) -> int:
    """From how many rows an edit's call is fused by default."""
    limits = []
    for kind, case in outcome.cases:
        if case and case.k and kind.endswith("loss"):
            limits.append(_rows_for_a_loss(case.n, case.k))
        elif case and case.k and kind.startswith("linear_"):
            limits.append(_rows_for_one_activation(case.k))
        elif case and case.k and kind.startswith(("block", "mlp_")):
            limits.append(_rows_for_a_half(case.k, "centered" in (case.given or "").split()))
    return min(limits, default=0)


def learn(
    script: str, args: Sequence[str], importing: Importing, tell: Callable[[str], None]
) -> Lesson:
    with tempfile.TemporaryDirectory(prefix="kgen-adopt-") as folder:
        first, second = (Path(folder, name).resolve() for name in "12")
        job = Job(script, tuple(args), importing.module, first)
        tell(f"Running {script} up to its first backward pass.")
        seen: Observation = runs.run(job)
        patch = Patch(seen, importing)
        tell("Running it again, with the edits and with swap.")
        patched = patch.applied(patch.edits)
        trial: Trial = runs.run(job._replace(scratch=second, patched=patched, dtype=seen.dtype))
    of_edits = {
        edit: trial.of_edits.get((place, edit.method), Outcome())
        for edit, place in patch.places_when_applied().items()
    }
    useful = [edit for edit, outcome in of_edits.items() if outcome.fused]
    check = checking.compare(seen.step, trial.step, seen.dtype)
    return Lesson(seen, trial.of_swap, of_edits, patch.text(useful), check)
