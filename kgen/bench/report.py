"""The table and the JSON file. Both grow case by case, so a run that is cut off loses nothing."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import triton
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.text import Text

from kgen.cases.jobs import Job
from kgen.errors import Refusal
from kgen.measure.inputs import flops, moved_bytes
from kgen.measure.results import Result, Timing, summarise

FIGURES = "{:>11} {:>10} {:>6} {:>8} {:>6}"


class Report:
    def __init__(
        self, jobs: Sequence[Job], json_path: Path | None = None, skipped: Sequence[str] = ()
    ) -> None:
        self.results: list[Result] = []
        self.json_path, self.skipped = json_path, skipped
        self.console = Console(soft_wrap=True, markup=False, highlight=False, emoji=False)
        self.machine = {
            "gpu": torch.cuda.get_device_name(),
            "torch": str(torch.__version__),
            "triton": triton.__version__,
        }
        rows = [_labels(job) | {"baseline": str(b)} for job in jobs for b in job.baselines]
        self.widths = {
            name: max(len(name), *(len(row[name]) for row in rows))
            for name in rows[0]
            if any(row[name] for row in rows)
        }
        self.title = "{gpu}, torch {torch}, Triton {triton}".format(**self.machine)
        self.console.print(f"{self.title}\nA ratio is the baseline's time over kgen's.\n")
        heads = FIGURES.format("baseline us", "kgen us", "ratio", "TFLOP/s", "GB/s")
        self._print_row({name: name for name in self.widths}, Text(heads), "bold")

    @contextmanager
    def progress(self, title: str, total: int) -> Iterator[Callable[[], None]]:
        """A bar under the table, on a terminal only. Yields the function that advances it."""
        with Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=self.console,
            transient=True,
            auto_refresh=False,  # Its thread would show in host times.
            disable=not self.console.is_terminal,
        ) as bar:
            task = bar.add_task(title, total=total)
            yield lambda: bar.update(task, advance=1, refresh=True)

    def add(self, result: Result) -> None:
        self.results.append(result)
        labels = _labels(result.job)
        for timing in result.timings:
            rates = _rates(result.job, timing)
            figures = FIGURES.format(
                *(_reading(each, timing.unit) for each in (timing.baseline_us, timing.kgen_us)),
                f"{timing.ratio:.2f}",
                f"{rates['tflops']:.1f}" if rates["tflops"] else "",
                f"{rates['gbps']:.0f}" if rates["gbps"] else "",
            )
            style = "yellow" if timing.ratio < 1 else ""
            self._print_row(labels | {"baseline": timing.baseline}, Text(figures), style)
        if result.error:
            self._print_row(labels | {"baseline": "FAILED"}, Text(result.error), "red")
        if self.json_path:
            self._write_json(self.json_path)

    def finish(self, plot_path: Path | None = None) -> None:
        """Prints each suite's geometric mean and worst case, and draws the picture."""
        rows = [
            (s.suite, s.baseline, len(s.ratios), f"{s.mean:.3f}", f"{s.worst:.3f}", s.worst_case)
            for s in summarise(self.results)
        ]
        if rows:
            self.print_table(("suite", "baseline", "cases", "geomean", "worst", "worst case"), rows)
        if rows and plot_path:
            from kgen.bench.plot import plot  # Only --plot needs matplotlib.

            plot(self.results, self.title, plot_path)

    def print_table(self, heads: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        lines = [[str(cell) for cell in row] for row in (heads, *rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        self.console.print()
        for line in lines:
            text = "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True))
            self.console.print(text.rstrip(), style="bold" if line is lines[0] else "")

    def raise_failures(self) -> None:
        if failed := [result for result in self.results if result.error]:
            raise Refusal(
                f"{len(failed)} of {len(self.results)} cases failed. "
                f"The first is {failed[0].job.label}: {failed[0].error}"
            )

    def _print_row(self, labels: dict[str, str], rest: Text, style: str) -> None:
        cells = "".join(f"{labels[name]:<{width}}  " for name, width in self.widths.items())
        self.console.print(Text(cells) + rest, style=style)

    def _write_json(self, path: Path) -> None:
        suites = [
            {"suite": s.suite, "baseline": s.baseline, "cases": len(s.ratios)}
            | {"geomean": s.mean, "worst": s.worst, "worst_case": s.worst_case}
            for s in summarise(self.results)
        ]
        cases = [_record(result) for result in self.results]
        content = {**self.machine, "suites": suites, "cases": cases, "skipped": self.skipped}
        try:
            path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
        except OSError as error:
            raise Refusal(f"cannot write {path}: {error.strerror}") from None


def _reading(value: float, unit: str) -> str:
    return f"{value:.1f}" if unit == "us" else f"{value:.0f} {unit}"


def _labels(job: Job) -> dict[str, str]:
    return {
        "suite": job.case.suite or "",
        "module": str(job.target),
        "shape": job.case.shape,
        "layout": job.case.layout or "",
        "with": " ".join(job.choices),
    }


def _rates(job: Job, timing: Timing) -> dict[str, float | None]:
    if not timing.whole_call:
        return {"tflops": None, "gbps": None}
    return {
        "tflops": flops(job) / timing.kgen_us / 1e6,
        "gbps": moved_bytes(job) / timing.kgen_us / 1e3,
    }


def _record(result: Result) -> dict[str, Any]:
    job = result.job
    case = {name: value for name, value in asdict(job.case).items() if name != "origin"}
    timings = [
        {"baseline": t.baseline, "baseline_us": t.baseline_us, "kgen_us": t.kgen_us}
        | {"unit": t.unit, "ratio": t.ratio, **_rates(job, t)}
        for t in result.timings
    ]
    settings = {"module": str(job.target), "backward": job.backward, "tf32": job.tf32}
    return case | settings | {"suite": job.suite, "timings": timings, "error": result.error}
