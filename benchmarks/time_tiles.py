"""Times many tiles on hundreds of shapes, for fit_tiles.py. It needs an H100."""

import importlib.util
import itertools
import json
import math
import multiprocessing
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from random import Random
from typing import Any

import click
import torch
from unlisted import KINDS

from kgen.cases.case import Case
from kgen.cases.sheet import read_sheet
from kgen.measure.inputs import ROTATION_BYTES
from kgen.measure.timing import capture, replay_ms
from kgen.runtime import tools
from kgen.runtime.planner.costs import _cost
from kgen.runtime.planner.problems import _Schedule
from kgen.runtime.planner.tiles import _TILES, _Tile

ROOT = Path(__file__).parents[1]
SEED = 1001  # Not the one that `make bench` checks the planner with.
COUNTS = {"medium": 240, "batched": 100, "decode": 60, "tall_k": 25, "models": 50}
H100 = "sm_90", 132, 232448
HOT_WINDOW_MS = 14
LIKELY = 6  # So many of the cost model's best schedules are timed, of each kind.

# Tiles to time beside the module's own, so that one can join the table with no further run.
CANDIDATES = (
    (128, 64, 64, 4, 3, 2, True, True, False),
    (256, 128, 64, 8, 4, 1, True, True, False),
    (160, 128, 64, 4, 6, 1, True, False, True),
)


@cache
def load(batched: bool) -> Any:
    name = "bmm_fp16" if batched else "mm_bf16"
    spec = importlib.util.spec_from_file_location(name, ROOT / f"generated/{name}.py")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def fitting_cases() -> list[Case]:
    random, sheet = Random(SEED), read_sheet(ROOT / "benchmarks/speed-cases.csv")
    cases = [case for case in sheet.cases if case.suite in COUNTS]

    def between(low: int, high: int, grain: int = 1) -> int:
        return grain * round(math.exp(random.uniform(math.log(low), math.log(high))) / grain)

    def medium() -> Case:
        while True:
            m, n, k = between(256, 16384), between(512, 6144, 128), between(512, 6144, 128)
            if 1e9 < m * n * k < 3e10:
                return Case(m, n, k, layout=random.choice(("NT", "NN")))

    def batched() -> Case:
        sizes = (between(64, 1536, random.choice((8, 16, 64, 64))) for _ in "mnk")
        return Case(*sizes, between(16, 200), random.choice(("NT", "NN")))

    def models() -> Case:
        m, n, k = between(48, 12000), between(1024, 16384, 256), between(768, 8192, 256)
        return Case(m, n, k, layout="NT")

    draws = {"medium": medium, "batched": batched, "models": models}
    for suite, count in COUNTS.items():
        draw = draws.get(suite) or partial(KINDS[suite], random)
        cases += [replace(draw(), suite=f"random_{suite}") for _ in range(count)]
    narrow = itertools.product((256, 512, 1024, 2048), (1024, 4096, 14336))
    cases += [Case(1, n, k, layout="NT", suite="narrow") for n, k in narrow]
    large = sorted({(c.m, c.n, c.k) for c in sheet.cases if c.suite == "large_column"})
    return cases + [Case(*x, layout="NN", suite="large") for x in large if math.prod(x) < 6e11]


def operands(case: Case, device: str = "cuda") -> list[torch.Tensor]:
    assert case.k and case.layout
    batch, dtype = ([case.batch], torch.float16) if case.batch else ([], torch.bfloat16)
    found = []
    for shape, order in zip([(case.m, case.k), (case.k, case.n)], case.layout, strict=True):
        x = torch.randn(*batch, *shape[:: 1 if order == "N" else -1], dtype=dtype, device=device)
        found.append(x if order == "N" else x.mT)
    return found


def multiply(case: Case) -> Any:
    return load(True).bmm if case.batch else load(False).mm


def problem_of(case: Case) -> Any:
    module, problems = load(bool(case.batch)), []

    def note(product: Any, planned: Any) -> Any:
        problems.append(product.problem)
        return planned

    with (
        tools._pretending(module, H100),
        tools._on_meta_tensors(module),
        tools._choosing(module, note),
        tools._recording(module, lambda *launch: None, run=False),
    ):
        multiply(case)(*operands(case, "meta"))
    return problems[0]


def likely_schedules(case: Case) -> list[Any]:
    """Of a few kinds apart, so that a poor model still shows what each kind can do."""
    problem = problem_of(case)
    cost, tiles = partial(_cost, problem), map(_Tile._make, CANDIDATES)
    ranked = sorted(problem.schedules([*_TILES, *tiles]), key=cost)
    whole = [x for x in ranked if x.slices == 1 and not x.tail]
    found = ranked[:LIKELY] + whole[:LIKELY] + [x for x in whole if x.tile.persistent]
    return [x for x in dict.fromkeys(found) if cost(x) < 1.5 * cost(ranked[0])]


def forced(module: Any, schedule: Any) -> Any:
    return tools._choosing(module, lambda product, planned: schedule)


def check(work: list[tuple[Case, tuple]]) -> Iterator[str]:
    """Compiles schedules, and says which of them fail or give a wrong result."""
    for case, (tile, slices, tail) in work:
        module, (a, b) = load(bool(case.batch)), operands(case)
        schedule = _Schedule(_Tile(*tile), slices, tail and _Tile(*tail))
        try:
            with forced(module, schedule):
                error = (multiply(case)(a, b) - a @ b).abs().max().item()
            assert error < 0.05 * a.shape[-1] ** 0.5, f"off by {error}"
        except Exception as failure:
            yield f"{case.shape} {case.layout} {tile} {slices}: {str(failure)[-300:]}"


def check_share(share: int) -> list[str]:
    found = list(check(WORK[share]))
    torch.cuda.empty_cache()
    return found


WORK: list[list] = []


def time_case(case: Case, schedules: list[Any]) -> dict[str, Any]:
    module, sets = load(bool(case.batch)), [operands(case)]
    count = min(math.ceil(ROTATION_BYTES / sum(x.nbytes for x in sets[0])), 24)
    sets += [[x.clone() for x in sets[0]] for _ in range(count - 1)]
    sets *= math.ceil(min(8, 3e11 / (case.m * case.n * case.k * (case.batch or 1))) / count)

    def graph_of(function: Any) -> torch.cuda.CUDAGraph:
        return capture([partial(function, *each) for each in sets])

    graphs: dict[Any, torch.cuda.CUDAGraph] = {None: graph_of(torch.matmul)}
    for schedule in schedules:
        try:
            with forced(module, schedule):
                graphs[schedule] = graph_of(multiply(case))
        except Exception as failure:
            click.echo(f"{case.shape} {schedule}: {str(failure)[-100:]}")
    # A card that is kept busy lowers its clock, the more so for a tile that wastes power.
    flops = 2 * case.m * case.n * case.k * (case.batch or 1)
    window_ms = HOT_WINDOW_MS if flops > 150 * sum(x.nbytes for x in sets[0]) > 5e8 else 1
    ms = dict.fromkeys(graphs, 0.0)
    replays = {key: math.ceil(window_ms / replay_ms(graph, 2)) for key, graph in graphs.items()}
    replay_ms(graphs[None], replays[None])
    for key in [*graphs, *reversed(graphs)]:
        ms[key] += replay_ms(graphs[key], replays[key]) / 2
    torch_ns, *others = (round(1e6 * each / len(sets)) for each in ms.values())
    times = [[*schedule, ns] for schedule, ns in zip(list(graphs)[1:], others, strict=True)]
    sizes = case.batch, case.m, case.n, case.k
    found = {"suite": case.suite, "sizes": sizes, "layout": case.layout, "times": times}
    return found | {"problem": problem_of(case), "torch": [torch_ns]}


@click.command(help=__doc__)
@click.argument("record", type=click.File("w"))
@click.option("--suite", default="", help="Only the suites whose names end so, such as batched.")
def main(record: Any, suite: str) -> None:
    cases = [case for case in fitting_cases() if str(case.suite).endswith(suite)]
    planned = [(case, likely_schedules(case)) for case in cases]
    # One case for each kernel, grouped so that none is built twice.
    kernels: dict[tuple, dict] = {}
    for case, schedules in planned:
        for tile, slices, tail in schedules:
            edges = case.n % 16, case.m <= 64, case.m % 16 > 0
            kind = slices > 1, tail, problem_of(case)[5:], edges
            plain = tuple(tile), slices, tail and tuple(tail)
            kernels.setdefault((tile, bool(case.batch), case.layout), {})[kind] = case, plain
    WORK.extend(sorted((list(x.values()) for x in kernels.values()), key=len, reverse=True))
    click.echo(f"{len(planned)} cases, {sum(len(x) for _, x in planned)} schedules")
    # Forked before CUDA starts, the workers need not import torch again.
    with multiprocessing.get_context("fork").Pool(os.cpu_count()) as pool:
        for failures in pool.imap_unordered(check_share, range(len(WORK))):
            for failure in failures:
                click.echo(failure)
    click.echo("Compiled")
    Random(SEED).shuffle(planned)  # So that a run that is cut short has every suite.
    for case, schedules in planned:
        print(json.dumps(time_case(case, schedules)), file=record, flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
