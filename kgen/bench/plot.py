"""A picture of the ratios: a line for each case, or for each suite when there are many."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullLocator, StrMethodFormatter

from kgen.errors import Refusal
from kgen.measure.results import Result

MAX_CASE_LINES = 30
TICKS = (0.05, 0.1, 0.25, 0.5, 0.67, 0.8, 1, 1.25, 1.5, 2, 3, 5, 10, 20)


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    by_case = len(results) <= MAX_CASE_LINES
    ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
    for result in results:
        for timing in result.timings:
            name = result.job.label if by_case else result.job.suite
            ratios[name, timing.baseline].append(timing.ratio)

    figure = Figure(figsize=(9, 1.5 + 0.28 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for line, values in enumerate(ratios.values()):
        mean = geometric_mean(values)
        axes.barh(line, mean - 1, left=1, height=0.6, color="#8ab8e0" if mean >= 1 else "#f0a868")
        if len(values) > 1:
            axes.plot(values, [line] * len(values), ".", color="#203040", markersize=4)
        axes.text(1.01, line, f"{mean:.2f}", va="center", transform=axes.get_yaxis_transform())
    labels = [f"{name} vs {baseline}" for name, baseline in ratios]
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set_ylim(len(labels), -1)
    axes.axvline(1, color="black", linewidth=0.8)

    every = [ratio for values in ratios.values() for ratio in values]
    axes.set_xscale("log")
    axes.set_xlim(min([0.8, *every]) / 1.05, max([1.25, *every]) * 1.05)
    axes.xaxis.set_major_locator(FixedLocator(TICKS))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    legend = "" if by_case else "\nbar: geometric mean; dot: one case"
    axes.set_xlabel(f"baseline's time / kgen's time (above 1, kgen is faster){legend}")
    axes.set_title(title)
    try:
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror}") from None
