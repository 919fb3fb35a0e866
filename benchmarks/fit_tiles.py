"""Refits step_ns and tile_ns in templates/tiles.py.jinja to the GPU in this machine.

It times each likely schedule on many shapes, and then moves each tile's two costs until the
planner's own cost model ranks those schedules as well as it can.
"""

import importlib.util
import json
import math
import multiprocessing
import os
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import click
import numpy as np
import torch
from unlisted import unlisted_cases

from kgen.cases.case import Case
from kgen.cases.sheet import read_sheet
from kgen.measure.inputs import ROTATION_BYTES
from kgen.measure.timing import capture, replay_ms

ROOT = Path(__file__).parents[1]
TABLE = ROOT / "templates/tiles.py.jinja"
SUITES = ("decode", "medium", "tall_k", "batched")
SEEDS = range(1000, 1004)  # Not those that `make bench` checks the planner with.
LIKELY = 1.7  # A schedule is timed unless the model thinks it this much slower than the best.


class Timed(NamedTuple):
    case: int
    module: Any
    problem: Any
    schedule: Any
    ns: float


@cache
def load(batched: bool) -> Any:
    name = "bmm_fp16" if batched else "mm_bf16"
    spec = importlib.util.spec_from_file_location(name, ROOT / f"generated/{name}.py")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def operands(case: Case) -> list[torch.Tensor]:
    assert case.k and case.layout
    batch, dtype = ([case.batch], torch.float16) if case.batch else ([], torch.bfloat16)
    found = []
    for shape, order in zip([(case.m, case.k), (case.k, case.n)], case.layout, strict=True):
        stored = shape if order == "N" else shape[::-1]
        x = torch.randn(*batch, *stored, dtype=dtype, device="cuda")
        found.append(x if order == "N" else x.mT)
    return found


def likely_schedules(module: Any, a: torch.Tensor, b: torch.Tensor) -> tuple[Any, list[Any]]:
    with mock.patch.object(module, "_choose", wraps=module._choose) as choose:
        module._plan(a, b, None, None)
    problem, gpu = choose.call_args.args
    costs = {each: module._cost(problem, gpu, each) for each in module._schedules(problem, gpu)}
    return problem, [each for each, cost in costs.items() if cost < LIKELY * min(costs.values())]


def forced(module: Any, schedule: Any) -> Any:
    return mock.patch.multiple(module, _choose=lambda *_: schedule, _PLANS={})


def compile_case(case: Case) -> None:
    module, (a, b) = load(bool(case.batch)), operands(case)
    for schedule in likely_schedules(module, a, b)[1]:
        with forced(module, schedule):
            module._run(a, b, None)
    del a, b
    torch.cuda.empty_cache()


def time_case(index: int, case: Case) -> list[Timed]:
    module, sets = load(bool(case.batch)), [operands(case)]
    count = math.ceil(ROTATION_BYTES / sum(x.nbytes for x in sets[0]))
    sets += [operands(case) for _ in range(min(count, 24) - 1)]
    calls = [lambda each=each: module._run(*each, None) for each in sets] * math.ceil(6 / count)
    problem, schedules = likely_schedules(module, *sets[0])
    found = []
    for schedule in schedules:
        with forced(module, schedule):
            graph = capture(calls)
        ms = replay_ms(graph, max(2, int(3 / replay_ms(graph, 1))))
        found.append(Timed(index, module, problem, schedule, 1e6 * ms / len(calls)))
    torch.cuda.empty_cache()
    return found


def fit(timings: list[Timed], gpu: Any) -> dict[tuple, tuple[float, float]]:
    """Coordinate descent on the time lost to the model's choices, and on its error."""
    case, ns = np.array([t.case for t in timings]), np.array([t.ns for t in timings])
    starts = np.flatnonzero(np.diff(case, prepend=-1))
    best = np.minimum.reduceat(ns, starts)[case]

    def per_case(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, starts)

    def lost(model: np.ndarray, sharpness: float) -> float:
        odds = (np.minimum.reduceat(model, starts)[case] / model) ** sharpness
        return float(np.mean(per_case(odds * np.log(ns / best)) / per_case(odds)))

    def loss(model: np.ndarray) -> float:
        error, weight = np.log(model / ns), (best / ns) ** 2
        offset = (per_case(weight * error) / per_case(weight))[case]
        return lost(model, 30) + float(np.mean(weight * (abs(error - offset) + abs(error) / 10)))

    def key(tile: Any) -> tuple:
        return (*tile[:4], *tile[5:8])  # Without the stages, which the planner may lower.

    def cost(timed: Timed) -> float:
        def refitted(tile: Any) -> Any:
            return tile and tile._make((*tile[:8], *costs[key(tile)]))

        tile, slices, tail = timed.schedule
        return timed.module._cost(timed.problem, gpu, (refitted(tile), slices, refitted(tail)))

    costs = {key(tile): tile[8:] for tile in load(False)._TILES}
    tiles = [{key(tile) for tile in t.schedule[::2] if tile} for t in timings]
    model = np.array([cost(t) for t in timings])
    click.echo(f"Before, the planner loses {lost(model, 1000):.1%} to the best schedule.")
    for step in (1.3, 1.3, 1.15, 1.15, 1.07, 1.07, 1.03, 1.03):
        for tile in costs:
            users = [i for i, used in enumerate(tiles) if tile in used]
            for x, y in ((1, 0), (-1, 0), (0, 2), (0, -2), (1, -2), (-1, 2)):
                old, trial = costs[tile], model.copy()
                costs[tile] = old[0] * step**x, old[1] * step**y
                trial[users] = [cost(timings[i]) for i in users]
                model, costs[tile] = (
                    (trial, costs[tile]) if loss(trial) < loss(model) else (model, old)
                )
    click.echo(f"After, it loses {lost(model, 1000):.1%}.")
    return {tile[:8]: costs[key(tile)] for tile in load(False)._TILES}


@click.command(help=__doc__)
@click.option("--json", "record", type=click.File("w"), help="Write the timings here.")
def main(record: Any) -> None:
    listed = [c for c in read_sheet(ROOT / "benchmarks/speed-cases.csv").cases if c.suite in SUITES]
    cases = listed + [case for seed in SEEDS for case in unlisted_cases(seed, listed)]
    # Forked before CUDA starts, the workers need not import torch again.
    with multiprocessing.get_context("fork").Pool(min(os.cpu_count() or 1, 15)) as pool:
        pool.map(compile_case, cases, chunksize=3)
    timings = [timed for i, case in enumerate(cases) for timed in time_case(i, case)]
    if record:
        json.dump([(cases[t.case].shape, t.problem, t.schedule, t.ns) for t in timings], record)
    text = TABLE.read_text(encoding="utf-8")
    gpu = load(False)._gpu(torch.device("cuda", torch.cuda.current_device()))
    for tile, (step_ns, tile_ns) in fit(timings, gpu).items():
        start = f"_Tile({', '.join(map(str, tile))}, "
        text = re.sub(re.escape(start) + r"\d+, \d+", f"{start}{step_ns:.0f}, {tile_ns:.0f}", text)
    TABLE.write_text(text, encoding="utf-8")
    click.echo(f"Rewrote {TABLE.relative_to(ROOT)}. Run `make generate` and `make bench`.")


if __name__ == "__main__":
    main()
