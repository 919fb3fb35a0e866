"""Random shapes of the kinds that real models have, to try the planner where it was not tuned."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count, islice
from random import Random

from kgen.cases.case import Case

CASES_PER_KIND = 10
WIDTHS = (384, 512, 640, 768, 896, 1024, 1152, 1280, 1536, 1600, 2048, 2560, 3072)
LLM_WIDTHS = (2048, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192)


def unlisted_cases(seed: int, listed: Collection[Case]) -> list[Case]:
    taken = {case.shape for case in listed}

    def fresh(cases: Iterator[Case]) -> Iterator[Case]:
        for case in cases:
            if case.shape not in taken:
                taken.add(case.shape)
                yield case

    random, found = Random(seed), []
    for kind, draw in KINDS.items():
        for case in islice(fresh(draw(random) for _ in count()), CASES_PER_KIND):
            op = "bmm" if case.batch else "mm"
            found.append(replace(case, suite=f"unlisted_{kind}", op=op, dtype="bf16"))
    return found


def _layer(random: Random, widths: tuple[int, ...]) -> tuple[int, int]:
    """The outputs and inputs of an attention or MLP projection."""
    width = random.choice(widths)
    wide = round(width * random.choice((1, 1.5, 8 / 3, 3, 3.5, 4)) / 128) * 128
    return random.choice(((wide, width), (width, wide)))


def _decode(random: Random) -> Case:
    return Case(round(2 ** random.uniform(0, 6)), *_layer(random, LLM_WIDTHS), layout="NT")


def _medium(random: Random) -> Case:
    return Case(round(2 ** random.uniform(7, 13.5)), *_layer(random, WIDTHS), layout="NT")


def _tall_k(random: Random) -> Case:
    """A weight's gradient, summed over the tokens."""
    tokens = 1024 * round(2 ** random.uniform(3, 7))
    return Case(*_layer(random, (128, 192, 256, 384, 512, 768, 1024)), tokens, layout="TN")


def _batched(random: Random) -> Case:
    """Attention's two products, many tiny interactions, or a mixture of experts."""
    heads = random.choice((8, 12, 16, 32)) * random.choice((2, 4, 8, 16))
    length, head = random.choice((128, 200, 256, 384, 512, 768)), random.choice((64, 80, 96, 128))
    features, tokens = random.randint(16, 64), 64 * random.randint(2, 16)
    return random.choice(
        (
            Case(length, length, head, heads, "NT"),
            Case(length, head, length, heads, "NN"),
            Case(features, features, head, 1024 * random.randint(1, 8), "NT"),
            Case(tokens, *_layer(random, (512, 768, 1024)), random.choice((8, 16, 32)), "NT"),
        )
    )


KINDS = {"decode": _decode, "medium": _medium, "tall_k": _tall_k, "batched": _batched}
