"""Pairs cases with the modules that can run them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from kgen.cases.case import NO_BIAS, Case, shape_form
from kgen.errors import UsageError
from kgen.spec.variant import Spec

BASELINES = ("torch", "compile", "max-autotune", "cublaslt")
WIDENED = "widened"  # It stands in for "torch" where torch has no 8-bit product for a case.
DEFAULT_CASES = (
    Case(16, 4096, 4096),
    Case(512, 4096, 4096),
    Case(8192, 4096, 4096),
    Case(1024, 1024, 64, batch=96),
    Case(512, 512, 512, batch=64),
    Case(16384, 8192),
    Case(8192, 768, 2048, batch=128, top=8),
)


@dataclass(frozen=True)
class Target:
    """A generated module on disk."""

    path: Path
    spec: Spec

    def __str__(self) -> str:
        return self.path.stem

    def function(self, module: ModuleType) -> Callable[..., Any]:
        return getattr(module, self.spec.function)


@dataclass(frozen=True)
class Job:
    """A module and a case that leaves nothing open."""

    target: Target
    case: Case
    backward: bool = False
    tf32: bool = False
    baselines: tuple[Target | str, ...] = ("torch",)  # A string is WIDENED or in BASELINES.

    @property
    def spec(self) -> Spec:
        return self.target.spec

    @property
    def suite(self) -> str:
        return self.case.suite or str(self.target)

    @property
    def choices(self) -> list[str]:
        """What the module's name does not tell."""
        chosen = {
            self.case.dtype: self.spec.dtype == "any",
            "no-bias" if self.case.bias == NO_BIAS else self.case.bias: (
                self.case.bias != self.spec.bias
            ),
            "tf32": self.tf32,
            "backward": self.backward,
        }
        return [word for word, shown in chosen.items() if word and shown]

    @property
    def label(self) -> str:
        words = [str(self.target), self.case.shape, self.case.layout, *self.choices]
        return " ".join(filter(None, words))


def make_job(
    target: Target,
    case: Case,
    layout: str | None = None,
    dtype: str | None = None,
    bias: str | None = None,
) -> Job:
    """What the case leaves open is settled by the module, and then by the other arguments."""
    spec = target.spec
    dtype = (dtype or "bf16") if spec.dtype == "any" else spec.dtype
    usual = NO_BIAS if spec.op.own_kind else "column" if spec.bias == "any" else spec.bias
    bias = bias if bias in _bias_choices(spec) else usual
    case = replace(
        case,
        batch=case.batch if spec.op.batched or spec.op.grouped else None,
        layout=(case.layout or layout or spec.op.layout) if spec.op.product else None,
        op=spec.function,
        dtype=case.dtype or dtype,
        bias=(case.bias or bias) if spec.bias else None,
    )
    return Job(target, case)


def plan_jobs(
    targets: Sequence[Target],
    cases: Sequence[Case],
    layout: str | None = None,
    dtype: str | None = None,
    bias: str | None = None,
) -> tuple[list[Job], list[str]]:
    """A job for each case and each module that fits it, and a line on whatever is left out."""
    if dtype and not any(dtype in target.spec.dtypes for target in targets):
        raise UsageError(f"no FILE takes --dtype {dtype}. Emit one with --dtype {dtype} or any")
    if bias and not any(bias in _bias_choices(target.spec) for target in targets):
        raise UsageError(f"no FILE was made for --bias {bias}. Leave the flag out, or emit one")
    jobs, skipped = [], []
    for case in cases or DEFAULT_CASES:
        reasons = {target: misfit(target.spec, case) for target in targets}
        jobs += [make_job(t, case, layout, dtype, bias) for t in targets if not reasons[t]]
        if cases and all(reasons.values()):
            skipped.append(f"{case.origin}: " + "; ".join(f"{t} {r}" for t, r in reasons.items()))
    if not jobs:
        raise UsageError(f"no case fits a FILE. The first is {skipped[0]}")
    used = {job.target for job in jobs}
    return jobs, skipped + [f"{t.path}: no case fits it" for t in targets if t not in used]


def with_flags(
    jobs: Sequence[Job], backward: bool, tf32: bool, baselines: Sequence[str]
) -> list[Job]:
    flagged = []
    for job in jobs:
        if backward and not job.spec.backward:
            raise UsageError(
                f"{job.target.path} has no backward. Emit it without --no-backward, "
                "or leave out --backward"
            )
        if backward and _trains_nothing(job):
            raise UsageError(
                f"{job.label} has no gradient: only a bias or an epilogue's tensor gets one. "
                "Give it a bias, or leave out --backward"
            )
        rounds_to_tf32 = tf32 and job.case.dtype == "fp32" and job.spec.multiplies_float32
        job = replace(job, backward=backward, tf32=rounds_to_tf32)
        further = [name for name in dict.fromkeys(baselines) if has_baseline(job, name)]
        flagged.append(replace(job, baselines=(eager_baseline(job), *further)))
    if tf32 and not any(job.tf32 for job in flagged):
        raise UsageError("--tf32 needs an fp32 product. Give an fp32 module, or --dtype fp32")
    if "cublaslt" in baselines and not any("cublaslt" in job.baselines for job in flagged):
        raise UsageError(
            "--baseline cublaslt needs linear or addmm with a column bias (N,) and --activation "
            "relu or gelu_tanh, and no --backward"
        )
    return flagged


def misfit(spec: Spec, case: Case) -> str | None:
    """Why a module cannot run a case, to follow the module's name."""
    maths = None if spec.expression else "_".join(filter(None, (spec.op.name, spec.activation)))
    if case.op and case.op.lower() not in (maths, spec.function.lower(), spec.name.lower()):
        return f"is not the op {case.op}"
    if case.dtype and case.dtype not in spec.dtypes:
        return f"takes no {case.dtype}"
    if case.bias and case.bias not in _bias_choices(spec):
        return "needs a bias" if case.bias == NO_BIAS else f"was not made for a {case.bias} bias"
    if spec.weights and (case.k or 0) % spec.weights.k_multiple:
        return f"needs a K that is a multiple of {spec.weights.k_multiple}"
    if spec.weights and spec.op.is_block and case.n % spec.weights.k_multiple:
        return f"needs an N that is a multiple of {spec.weights.k_multiple}"
    if spec.op.name == "qkv" and case.n % 2:
        return "needs an even N, since RoPE rotates pairs"
    if spec.op.is_block and case.layout not in (None, "NT"):
        return "is measured only in the layout NT"
    op, routes = spec.op, spec.op.family == "experts"
    batch_fits = case.batch is not None if op.batched or op.grouped else case.batch in (None, 1)
    if not batch_fits or (op.product, routes) != (case.k is not None, case.top is not None):
        return f"takes {shape_form(op)}"
    if (case.top or 0) > (case.batch or 0):
        return f"cannot choose {case.top} of {case.batch} experts"
    return None


def eager_baseline(job: Job) -> str:
    """torch's 8-bit products refuse some cases, which are then held against WIDENED."""
    if not job.spec.op.takes_8_bits:
        return "torch"
    case = job.case
    alignment = math.gcd(case.n, case.k or 0)
    if job.spec.multiplies_fp8:
        is_accepted = alignment % 16 == 0 and case.dtype == "bf16"
    else:
        is_accepted = alignment % 8 == 0 and case.m > 16
    return "torch" if is_accepted else WIDENED


def has_baseline(job: Job, baseline: str) -> bool:
    """cuBLASLt fuses a bias of shape (N,) with relu or the tanh GELU, and has no backward."""
    fusable = job.spec.activation in ("relu", "gelu_tanh") and job.case.bias == "column"
    is_addmm = not (job.spec.op.batched or job.spec.op.takes_8_bits)
    return baseline != "cublaslt" or (fusable and is_addmm and not job.backward)


def _trains_nothing(job: Job) -> bool:
    has_tensors = job.spec.epilogue is not None and bool(job.spec.epilogue.tensors)
    return job.spec.op.takes_8_bits and job.case.bias == NO_BIAS and not has_tensors


def _bias_choices(spec: Spec) -> list[str | None]:
    forms = ["row", "column", "full"] if spec.bias == "any" else [spec.bias]
    return [*forms] if spec.op.scaled else [*forms, NO_BIAS]
