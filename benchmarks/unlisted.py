"""Random shapes, to try the planner where it was not fitted."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import islice
from math import exp, log
from random import Random
from typing import NamedTuple

from kgen.cases.case import Case
from kgen.errors import Refusal

LLM_WIDTHS = (2048, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192)
MEDIUM_US = (8, 75)  # What torch may take for a mid-sized case.
MOST_DRAWS = 1000


class Quota(NamedTuple):
    layouts: tuple[str, ...]
    each: int  # Cases for each layout.
    torch_us: tuple[float, float] | None = None


def unlisted_cases(
    seed: int,
    listed: Collection[Case],
    torch_us: Callable[[Case], float] | None = None,
    suites: Collection[str] | None = None,
) -> list[Case]:
    """Without `torch_us`, which times torch on a case, cases of any duration are kept."""
    taken = {case.shape for case in listed}

    def kept(kind: str, layout: str) -> Iterator[Case]:
        suite, limits = f"unlisted_{kind}", QUOTAS[kind].torch_us
        # A stream of its own, so that a case timed at the edge of the range shifts no others.
        random = Random(f"{seed} {suite} {layout}")
        for _ in range(MOST_DRAWS):
            case = KINDS[kind](random)
            op = "bmm" if case.batch else "mm"
            case = replace(case, layout=layout, suite=suite, op=op, dtype="bf16")
            if case.shape not in taken:
                taken.add(case.shape)
                if not (limits and torch_us) or limits[0] <= torch_us(case) <= limits[1]:
                    yield case
        raise Refusal(f"too few shapes of {suite} take torch {limits} us on this GPU")

    return [
        case
        for kind, quota in QUOTAS.items()
        if suites is None or f"unlisted_{kind}" in suites
        for layout in quota.layouts
        for case in islice(kept(kind, layout), quota.each)
    ]


def draw_medium(random: Random) -> Case:
    n, k = (_log_uniform(random, 512, 6144, 128) for _ in "nk")
    return Case(_log_uniform(random, 256, 16384), n, k, layout=random.choice(("NT", "NN")))


def draw_batched(random: Random) -> Case:
    """Rows stay multiples of 16 bytes: on others torch is slow, which would flatter us."""
    m, n, k = (_log_uniform(random, 64, 1536, random.choice((64, 64, 8))) for _ in "mnk")
    return Case(m, n, k, _log_uniform(random, 16, 200), random.choice(("NT", "NN")))


def _log_uniform(random: Random, least: int, most: int, grain: int = 1) -> int:
    return grain * round(exp(random.uniform(log(least), log(most))) / grain)


def _layer(random: Random, widths: tuple[int, ...]) -> tuple[int, int]:
    """The outputs and inputs of an attention or MLP projection."""
    width = random.choice(widths)
    wide = round(width * random.choice((1, 1.5, 8 / 3, 3, 3.5, 4)) / 128) * 128
    return random.choice(((wide, width), (width, wide)))


def _decode(random: Random) -> Case:
    return Case(round(2 ** random.uniform(0, 6)), *_layer(random, LLM_WIDTHS), layout="NT")


def _tall_k(random: Random) -> Case:
    """A weight's gradient, summed over the tokens."""
    tokens = 1024 * round(2 ** random.uniform(3, 7))
    return Case(*_layer(random, (128, 192, 256, 384, 512, 768, 1024)), tokens, layout="TN")


KINDS = {"decode": _decode, "medium": draw_medium, "tall_k": _tall_k, "batched": draw_batched}
QUOTAS = {
    "decode": Quota(("NT",), 10),
    "medium": Quota(("NT", "NN"), 12, MEDIUM_US),
    "tall_k": Quota(("TN",), 10),
    "batched": Quota(("NT", "NN"), 12),
}
