"""The cases of the suites that run a whole model."""

import csv
from dataclasses import dataclass
from pathlib import Path

from kgen.cases.case import Case
from kgen.spec.variant import MATHS

FOLDER = Path(__file__).parent
PADDED_LENGTHS = [1024, 700, 560, 450, 400, 330, 270, 210]  # 48% of 8 x 1024.
TORCHAO_RECIPES = {"torchao_tensorwise": "tensorwise", "torchao_rowwise": "rowwise"}


@dataclass(frozen=True)
class ModelJob:
    """Has what the report reads of a Job. The case's m and n are the batch and the length."""

    target: str  # A config in models/.
    case: Case
    # Of fp32, nf4, lora, checkpointed, generate, compiled, padded, masked (with no pad) and liger.
    # Also one of MATHS, or one of TORCHAO_RECIPES, which then takes kgen's place.
    choices: tuple[str, ...]
    # Of unchanged, compile, liger, and three that are swapped: unmasked, wide and bf16.
    baselines: tuple[str, ...]
    tf32 = False

    @property
    def config(self) -> Path:
        return FOLDER / "models" / f"{self.target}.json"

    @property
    def suite(self) -> str:
        return str(self.case.suite)

    @property
    def backward(self) -> bool:
        return self.case.n > 1 and "generate" not in self.choices

    @property
    def math(self) -> str | None:
        return next((choice for choice in self.choices if choice in MATHS), None)

    @property
    def torchao_recipe(self) -> str | None:
        return next((TORCHAO_RECIPES[x] for x in self.choices if x in TORCHAO_RECIPES), None)

    @property
    def label(self) -> str:
        return " ".join([self.target, self.case.shape, *self.choices])


def model_jobs(suite: str, baselines: tuple[str, ...]) -> list[ModelJob]:
    with (FOLDER / "model-cases.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["suite"] == suite]
    return [
        ModelJob(
            row["model"],
            Case(int(row["batch"]), int(row["length"]), suite=suite),
            tuple(row["with"].split()),
            baselines,
        )
        for row in rows
    ]
