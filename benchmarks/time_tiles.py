"""Times many tiles on hundreds of shapes, for fit_tiles.py. It needs a Hopper card."""

import importlib.util
import itertools
import json
import math
import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from random import Random
from typing import Any

import click
import torch
from pointer import ARCH
from real_layers import WIDTHS, draw_layer, in_training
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
SEED = 1001  # Not one that `make bench` checks the planner with.
COUNTS = {"medium": 170, "batched": 130, "decode": 40, "tall_k": 16, "models": 30, "pointer": 40}
LAYERS_OF_A_MODEL = 8
MOST_WORK = 5e11  # Multiply-adds. On larger products the same tile always wins.
HOT_WINDOW_MS = 8
LIKELY = 9  # So many of the cost model's best tiles are timed, and half as many cut waves.

# Tiles to time beside the module's own, so that one can join the table with no further run.
CANDIDATES = (
    (192, 256, 64, 8, 4, 1, True, False, False),
    (128, 160, 64, 4, 3, 2, True, False, False),
    (64, 256, 32, 4, 4, 2, True, True, False),
    (128, 256, 64, 8, 3, 1, False, False, False),
)


@cache
def load(batched: bool) -> Any:
    name = "bmm_fp16" if batched else "mm_bf16"
    spec = importlib.util.spec_from_file_location(name, ROOT / f"generated/{name}.py")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def work_of(case: Case) -> int:
    return case.m * case.n * (case.k or 1) * (case.batch or 1)


def fitting_cases() -> list[Case]:
    random, sheet = Random(SEED), read_sheet(ROOT / "benchmarks/speed-cases.csv")
    cases = [case for case in sheet.cases if case.suite in COUNTS]

    def between(low: int, high: int, grain: int = 1) -> int:
        return grain * round(math.exp(random.uniform(math.log(low), math.log(high))) / grain)

    def medium() -> Case:
        while not 1e9 < work_of(case := KINDS["medium"](random)) < 3e10:
            pass
        return case

    def models() -> Case:
        m, n, k = between(48, 2048), between(1024, 16384, 256), between(768, 8192, 256)
        return Case(m, n, k, layout="NT")

    def pointer() -> Case:
        return KINDS[random.choice(("medium", "medium", "batched"))](random)

    draws = {"medium": medium, "models": models, "pointer": pointer}
    for suite, count in COUNTS.items():
        draw = draws.get(suite) or partial(KINDS[suite], random)
        cases += [replace(draw(), suite=f"random_{suite}") for _ in range(count)]
    for widths in [*WIDTHS.values()] * LAYERS_OF_A_MODEL:
        products = in_training(draw_layer(random, *widths))
        cases += [replace(case, suite="random_real") for case in products]
    narrow = itertools.product((256, 512, 1024, 2048), (1024, 4096, 14336))
    cases += [Case(1, n, k, layout="NT", suite="narrow") for n, k in narrow]
    return [case for case in dict.fromkeys(cases) if work_of(case) < MOST_WORK]


def operands(case: Case, device: str = "cuda") -> list[torch.Tensor]:
    assert case.k and case.layout
    batch, dtype = ([case.batch], torch.float16) if case.batch else ([], torch.bfloat16)
    found = []
    for shape, order in zip([(case.m, case.k), (case.k, case.n)], case.layout, strict=True):
        x = torch.randn(*batch, *shape[:: 1 if order == "N" else -1], dtype=dtype, device=device)
        found.append(x if order == "N" else x.mT)
    return found


@contextmanager
def steered(case: Case, choose: Any) -> Iterator[Any]:
    """Yields the case's function, whose schedule comes from `choose`."""
    module = load(bool(case.batch))
    gpu = ARCH if case.suite == "random_pointer" else "sm_90", 132, 232448
    with tools._pretending(module, gpu), tools._choosing(module, choose):
        yield module.bmm if case.batch else module.mm


def forced(case: Case, schedule: Any) -> Any:
    return steered(case, lambda product, planned: schedule)


@cache
def problem_of(case: Case) -> Any:
    module, problems = load(bool(case.batch)), []

    def note(product: Any, planned: Any) -> Any:
        problems.append(product.problem)
        return planned

    with (
        steered(case, note) as multiply,
        tools._on_meta_tensors(module),
        tools._recording(module, lambda *launch: None, run=False),
    ):
        multiply(*operands(case, "meta"))
    return problems[0]


def likely_schedules(case: Case) -> list[Any]:
    """Of a few kinds apart, so that a poor model still shows what each kind can do."""
    problem = problem_of(case)
    cost, tiles = partial(_cost, problem), dict.fromkeys([*_TILES, *map(_Tile._make, CANDIDATES)])
    if problem.gpu.card.has_tma:  # A large tile is never faster by pointers.
        tiles = dict.fromkeys(tile for tile in tiles if tile.tma or tile.m < 64)
    # As the runtime's own type, and not the module's, they can be sent to other processes.
    ranked = sorted(map(_Schedule._make, problem.schedules(list(tiles))), key=cost)
    ranked = [x for x in ranked if cost(x) < 1.5 * cost(ranked[0])]
    whole = [x for x in ranked if x.slices == 1 and not x.tail]
    cut = [x for x in ranked if x not in whole and cost(x) < 1.15 * cost(ranked[0])]
    persistent = [x for x in whole if x.tile.persistent][:4]
    others = whole[LIKELY : 3 * LIKELY]
    by_lot = Random(case.shape).sample(others, min(len(others), 3))
    return list(dict.fromkeys(whole[:LIKELY] + cut[: LIKELY // 2] + persistent + by_lot))


def check(work: list[tuple[Case, _Schedule]]) -> Iterator[str]:
    """Compiles schedules, and says which of them fail or give a wrong result."""
    for case, schedule in work:
        a, b = operands(case)
        try:
            with forced(case, schedule) as multiply:
                error = (multiply(a, b) - a @ b).abs().max().item()
            assert error < 0.05 * a.shape[-1] ** 0.5, f"off by {error}"
        except Exception as failure:
            yield f"{case.shape} {case.layout} {schedule}: {str(failure)[-300:]}"


def check_share(work: list[tuple[Case, _Schedule]]) -> list[str]:
    found = list(check(work))
    torch.cuda.empty_cache()
    return found


def compile_and_check(planned: list[tuple[Case, list]]) -> None:
    # One case for each kernel, grouped so that none is built twice.
    kernels: dict[tuple, dict] = {}
    for case, schedules in planned:
        for schedule in schedules:
            edges = case.n % 16, (case.k or 0) % 16, case.m <= 64, case.m % 16 > 0
            kind = schedule.slices > 1, schedule.tail, problem_of(case)[5:], edges
            group = schedule.tile, bool(case.batch), case.layout
            kernels.setdefault(group, {})[kind] = case, schedule
    shares = sorted((list(x.values()) for x in kernels.values()), key=len, reverse=True)
    # Forked before CUDA starts, the workers need not import torch again.
    with multiprocessing.get_context("fork").Pool(os.cpu_count()) as pool:
        for failures in pool.imap_unordered(check_share, shares):
            for failure in failures:
                click.echo(failure)


def time_case(case: Case, schedules: list[Any]) -> dict[str, Any]:
    sets = [operands(case)]
    read = sum(x.nbytes for x in sets[0])
    count = min(math.ceil(ROTATION_BYTES / read), 24)
    sets += [[x.clone() for x in sets[0]] for _ in range(count - 1)]
    sets *= math.ceil(min(8, 3e11 / work_of(case)) / count)

    def graph_of(function: Any) -> torch.cuda.CUDAGraph:
        return capture([partial(function, *each) for each in sets])

    graphs: dict[Any, torch.cuda.CUDAGraph] = {None: graph_of(torch.matmul)}
    for schedule in schedules:
        try:
            with forced(case, schedule) as multiply:
                graphs[schedule] = graph_of(multiply)
        except Exception as failure:
            click.echo(f"{case.shape} {schedule}: {str(failure)[-100:]}")
    # A card that is kept busy lowers its clock, the more so for a tile that wastes power.
    window_ms = HOT_WINDOW_MS if work_of(case) > 75 * read > 2.5e8 else 1
    replays = {key: math.ceil(window_ms / replay_ms(graph, 1)) for key, graph in graphs.items()}
    replay_ms(graphs[None], 4 * replays[None])
    ns = dict.fromkeys(graphs, 0)
    for _ in range(2):  # Each inherits the clock of the one before it, so they are shuffled.
        for key in Random().sample(list(graphs), len(graphs)):
            ns[key] += round(1e6 * replay_ms(graphs[key], replays[key]) / len(sets) / 2)
    sizes = case.batch, case.m, case.n, case.k
    found = {"suite": case.suite, "sizes": sizes, "layout": case.layout, "torch": ns.pop(None)}
    return found | {"problem": problem_of(case), "times": [[*x, ns[x]] for x in ns]}


@click.command(help=__doc__)
@click.argument("record", type=click.File("w"))
@click.option("--suite", default="", help="Only the suites whose names end so, such as batched.")
def main(record: Any, suite: str) -> None:
    cases = [case for case in fitting_cases() if str(case.suite).endswith(suite)]
    planned = [(case, likely_schedules(case)) for case in cases]
    click.echo(f"{len(planned)} cases, {sum(len(x) for _, x in planned)} schedules")
    compile_and_check(planned)
    click.echo("Compiled")
    Random(SEED).shuffle(planned)  # So that a run that is cut short has every suite.
    for case, schedules in planned:
        print(json.dumps(time_case(case, schedules)), file=record, flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
