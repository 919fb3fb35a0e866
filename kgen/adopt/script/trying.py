"""The second run, with every edit and with swap. It fuses each call, however small."""

import functools
import importlib.util
import inspect
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from kgen.adopt.script.cases import case_of
from kgen.adopt.script.records import Job, Outcome, Place, Trial
from kgen.adopt.script.watching import Watcher
from kgen.codegen.render import render_module
from kgen.runtime.swap import calls
from kgen.runtime.swap.api import _swap_model
from kgen.runtime.swap.edits.fused import _Fused
from kgen.runtime.swap.edits.serving import _Serving
from kgen.spec.adoption import SITES, WIDE_SITES, module_for, site_of
from kgen.spec.variant import DTYPES


class Kernels(Mapping):
    """What swap.py would hold. A module is written when it is first called."""

    def __init__(self, trier: "Trier", outcome: Outcome) -> None:
        self.trier, self.outcome = trier, outcome

    def __iter__(self) -> Iterator[str]:
        return iter(WIDE_SITES)

    def __len__(self) -> int:
        return len(WIDE_SITES)

    def __contains__(self, kind: Any) -> bool:
        return site_of(kind) in WIDE_SITES

    def __getitem__(self, kind: str) -> Any:
        return functools.partial(self.call, kind) if SITES[site_of(kind)] else nn.functional

    def call(self, kind: str, *args: Any, **kwargs: Any) -> Any:
        kernel = self.trier.kernel(kind)
        given = inspect.signature(kernel).bind(*args, **kwargs).arguments
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        weights = [x for name, x in tensors.items() if "weight" in name or "lora" in name]
        self.outcome.weights.update(filter(None, map(self.trier.parameter_of, weights)))
        self.outcome.cases.append((site_of(kind), case_of(kind, given)))
        return kernel(*args, **kwargs)


class AtOneLine(_Fused):
    """Counts the calls of one edit apart from the others."""

    def __init__(self, trier: "Trier") -> None:
        super().__init__()
        self.trier, self.outcome = trier, Outcome()
        self.swap = calls._Swap(Kernels(trier, self.outcome), trier.dtypes)  # type: ignore[arg-type]

    def _serving(self, owner: Any) -> _Serving:
        name = self.trier.names.get(id(owner))
        if name is not None and name not in self.outcome.owners:
            self.outcome.owners.append(name)
        return _Serving(self.swap, None, min_rows=0, has_loss=True)


class ByLine:
    """Stands for `fused`."""

    def __init__(self, trier: "Trier") -> None:
        self.trier = trier
        self.lines: dict[tuple[Place, str], AtOneLine] = {}

    def __getattr__(self, method: str) -> Callable:
        getattr(_Fused, method)
        frame = sys._getframe(1)
        key = Place(Path(frame.f_code.co_filename).resolve(), frame.f_lineno), method
        if key not in self.lines:
            self.lines[key] = AtOneLine(self.trier)
        return getattr(self.lines[key], method)


class Trier(Watcher):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.dtypes = (getattr(torch, DTYPES[job.dtype]),)
        self.fused, self.of_swap = ByLine(self), Outcome()
        self.reports: list[Any] = []
        calls._INTERPRETED = True  # Sites then take the CPU, where these modules call torch.
        warnings.filterwarnings("ignore", "swap:")

    def swap_module(self) -> ModuleType:
        module = super().swap_module()
        vars(module)["fused"] = self.fused
        return module

    def meet(self, model: nn.Module) -> None:
        kernels: Any = Kernels(self, self.of_swap)
        self.reports.append(_swap_model(model, kernels, self.dtypes, None, 0, True))

    def kernel(self, kind: str) -> Callable:
        spec = replace(module_for(site_of(kind), self.job.dtype), shared=False, cpu="torch")
        name, path = f"_kgen_{spec.name}", self.job.scratch / f"{spec.name}.py"
        if name not in sys.modules:
            path.write_text(render_module(spec), "utf-8")
            found: Any = importlib.util.spec_from_file_location(name, path)
            sys.modules[name] = importlib.util.module_from_spec(found)
            found.loader.exec_module(sys.modules[name])
        if kind.startswith("projection"):
            spec = spec.projection
        elif kind.startswith("packed"):
            spec = spec.packed
        return getattr(sys.modules[name], (spec.rope if kind == "rope" else spec).function)

    def result(self) -> Trial:
        for report in self.reports:
            self.of_swap.counts += Counter(report._swap.counts)
        for line in self.fused.lines.values():
            line.outcome.counts += Counter(line.swap.counts)
        of_edits = {key: line.outcome for key, line in self.fused.lines.items()}
        return Trial(self.step, self.of_swap, of_edits)
