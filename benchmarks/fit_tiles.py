"""Fits the planner's cost model to what time_tiles.py wrote. It needs no GPU.

It moves each constant and each tile's pace until the planner's regret is least: the time of its
choice over that of the best schedule. A third of the shapes are held out, and it reports on those.
"""

import json
import re
import zlib
from collections import defaultdict
from statistics import geometric_mean
from typing import Any, NamedTuple
from unittest import mock

import click
import numpy as np
from time_tiles import ROOT

from kgen.runtime.planner import costs
from kgen.runtime.planner.cards import _Gpu
from kgen.runtime.planner.problems import _Problem
from kgen.runtime.planner.tiles import _TILES

MODEL, TABLE = (ROOT / "kgen/runtime/planner" / name for name in ("costs.py", "tiles.py"))
CONSTANT = re.compile(r"^(_[A-Z_]+) = [\d.]+", re.MULTILINE)
PACE = re.compile(r"(?<=\):)( +)[\d.]+(?=,$)", re.MULTILINE)
NOT_FITTED = "_MEMORY_BYTES_PER_NS", "_POINTER_PACE", "_DRIFT"
STEPS = (1.2, 1.1, 1.05, 1.02) * 3
PACE_STEP = 0.01
PACE_WEIGHT = 10  # It holds a pace near 1, where few shapes speak for another.


class Timed(NamedTuple):
    suite: str
    is_held_out: bool
    torch_ns: float
    problem: Any
    schedules: list[Any]  # Those that were timed, and that the planner may choose.
    ns: np.ndarray
    best_ns: float  # Of all that were timed, candidates too.


def read_case(line: str) -> Timed:
    found = json.loads(line)
    gpu, *others = (tuple(x) if isinstance(x, list) else x for x in found["problem"])
    problem = _Problem._make([_Gpu(*gpu), *others])
    times = {(tuple(x), slices, tail and tuple(tail)): ns for x, slices, tail, ns in found["times"]}
    schedules = [x for x in problem.schedules(problem.trusted(_TILES)) if x in times]
    ns = np.array([times[x] for x in schedules])
    is_held_out = zlib.crc32(str(found["sizes"]).encode()) % 3 == 0
    best_ns = min(times.values())
    return Timed(found["suite"], is_held_out, found["torch"], problem, schedules, ns, best_ns)


def estimates(case: Timed) -> np.ndarray:
    return np.array([costs._cost(case.problem, x) for x in case.schedules])


def loss(cases: list[Timed]) -> float:
    """The time lost to the model's picks, a bad one above all, and a little of its error."""
    total = PACE_WEIGHT * float(np.sum(np.log([*costs._PACE_OF_TILE.values()]) ** 2))
    for case in cases:
        model, best = estimates(case), case.ns.min()
        odds = (model.min() / model) ** 50  # A soft pick, so that the loss has a slope.
        lost = np.log(case.ns / best)
        error, weights = np.log(model / case.ns), (best / case.ns) ** 2
        offset = np.average(error, weights=weights)
        spread = np.average(abs(error - offset) + abs(error) / 4, weights=weights)
        counts_double = case.torch_ns > 100_000 or not case.suite.startswith("random")
        weight = 2 if counts_double else 1
        total += weight * (np.average(lost + 5 * lost**2, weights=odds) + spread / 2)
    return total


def fit(cases: list[Timed], names: list[str]) -> None:
    constants, paces, least = vars(costs), costs._PACE_OF_TILE, loss(cases)

    timed = {x.tile[:4] + x.tile[5:] for case in cases for x in case.schedules}

    def try_values(table: dict, key: Any, *values: float) -> None:
        nonlocal least
        old = table[key]
        for value in values:
            table[key] = value
            if (trial := loss(cases)) < least:
                least = trial
                return
        table[key] = old

    for step in STEPS:
        for name in names:
            moved = constants[name] * step, constants[name] / step
            try_values(constants, name, *(float(f"{value:.3g}") for value in moved))
        for tile in sorted(timed):
            try_values(paces, tile, paces[tile] + PACE_STEP, paces[tile] - PACE_STEP)


def report(cases: list[Timed]) -> None:
    ratios, regrets = defaultdict(list), defaultdict(list)
    for case in cases:
        picked = case.ns[estimates(case).argmin()]
        ratios[case.suite].append(case.torch_ns / picked)
        regrets[case.suite].append(picked / case.best_ns)
    for suite, found in sorted(ratios.items()):
        speed = f"{geometric_mean(found):.3f} of torch, worst {min(found):.2f}"
        regret = f"regret {geometric_mean(regrets[suite]):.3f}, worst {max(regrets[suite]):.2f}"
        click.echo(f"{suite:16} {len(found):3} shapes: {speed}; {regret}")


def rewrite_sources() -> None:
    paces = iter(costs._PACE_OF_TILE.values())  # In the table's order.
    for path, pattern, replace in (
        (MODEL, CONSTANT, lambda found: f"{found[1]} = {getattr(costs, found[1]):g}"),
        (TABLE, PACE, lambda found: f"{found[1]}{next(paces):.2f}"),
    ):
        path.write_text(pattern.sub(replace, path.read_text(encoding="utf-8")), encoding="utf-8")


@click.command(help=__doc__)
@click.argument("record", type=click.File())
def main(record: Any) -> None:
    cases = [case for case in map(read_case, record) if case.schedules]
    names = [x for x in CONSTANT.findall(MODEL.read_text(encoding="utf-8")) if x not in NOT_FITTED]
    # Tiles are timed in short turns, which share one clock and so hide what power costs.
    with mock.patch.object(costs, "_POWER_OF_LOADS", 0):
        fit([case for case in cases if not case.is_held_out], names)
    report([case for case in cases if case.is_held_out])
    rewrite_sources()
    click.echo("Rewrote the planner's constants. Run `make generate` and `make bench`.")


if __name__ == "__main__":
    main()
