"""Fits the planner's cost model to what time_tiles.py wrote. It needs no GPU.

It moves each constant until the planner's own cost model picks the fastest schedules as often as
it can, and then says what the picks lose to torch and to the best that was timed.
"""

import json
import re
from collections import defaultdict
from statistics import geometric_mean
from typing import Any, NamedTuple

import click
import numpy as np
from time_tiles import ROOT

from kgen.runtime.planner import costs
from kgen.runtime.planner.cards import _Gpu
from kgen.runtime.planner.problems import _Problem
from kgen.runtime.planner.tiles import _TILES

MODEL = ROOT / "kgen/runtime/planner/costs.py"
CONSTANT = re.compile(r"^(_[A-Z_]+) = [\d.]+", re.MULTILINE)
STEPS = (1.3, 1.2, 1.15, 1.1, 1.06, 1.03)
LISTED_WEIGHT = 3  # A case of speed-cases.csv counts as so many random ones.


class Timed(NamedTuple):
    suite: str
    torch_ns: float
    problem: Any
    schedules: list[Any]
    ns: np.ndarray


def read_case(line: str) -> Timed:
    """Keeps the schedules that the planner's own tiles allow."""
    found = json.loads(line)
    problem = _Problem(*found["problem"])
    problem = problem._replace(gpu=_Gpu(*problem.gpu), copies=tuple(problem.copies))
    times = {(tuple(x), slices, tail and tuple(tail)): ns for x, slices, tail, ns in found["times"]}
    schedules = [x for x in problem.schedules(_TILES) if x in times]
    ns = np.array([times[x] for x in schedules])
    return Timed(found["suite"], min(found["torch"]), problem, schedules, ns)


def estimates(case: Timed) -> np.ndarray:
    return np.array([costs._cost(case.problem, x) for x in case.schedules])


def loss(cases: list[Timed]) -> float:
    """The time lost to the model's picks, a bad one above all, and a little of its error."""
    total = 0.0
    for case in cases:
        model, best = estimates(case), case.ns.min()
        odds = (model.min() / model) ** 50  # A soft pick, so that the loss has a slope.
        lost = np.average(np.log(case.ns / best), weights=odds)
        error, weights = np.log(model / case.ns), (best / case.ns) ** 2
        offset = np.average(error, weights=weights)
        spread = np.average(abs(error - offset) + abs(error) / 4, weights=weights)
        weight = 1 if case.suite.startswith("random") else LISTED_WEIGHT
        total += weight * (lost + 5 * lost**2 + spread / 5)
    return total


def fit(cases: list[Timed], names: list[str]) -> None:
    constants, least = vars(costs), loss(cases)
    for step in STEPS:
        for name in names:
            for factor in (step, 1 / step):
                old = constants[name]
                constants[name] = float(f"{old * factor:.3g}")
                if (trial := loss(cases)) < least:
                    least = trial
                    break
                constants[name] = old


def report(cases: list[Timed]) -> None:
    ratios, bests = defaultdict(list), defaultdict(list)
    for case in cases:
        ratios[case.suite].append(case.torch_ns / case.ns[estimates(case).argmin()])
        bests[case.suite].append(case.torch_ns / case.ns.min())
    for suite, found in sorted(ratios.items()):
        mean, best = geometric_mean(found), geometric_mean(bests[suite])
        click.echo(f"{suite:16} {mean:.3f} of torch, worst {min(found):.2f}; best picks {best:.3f}")


@click.command(help=__doc__)
@click.argument("record", type=click.File())
def main(record: Any) -> None:
    cases = [case for case in map(read_case, record) if case.schedules]
    text = MODEL.read_text(encoding="utf-8")
    fit(cases, CONSTANT.findall(text))
    report(cases)
    text = CONSTANT.sub(lambda found: f"{found[1]} = {getattr(costs, found[1]):g}", text)
    MODEL.write_text(text, encoding="utf-8")
    click.echo(f"Rewrote {MODEL.relative_to(ROOT)}. Run `make generate` and `make bench`.")


if __name__ == "__main__":
    main()
