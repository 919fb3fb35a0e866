"""The shim"""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import triton

from kgen.runtime.planner.cards import _predates_fp8
from kgen.runtime.precompile.command import _command_parser
from kgen.runtime.precompile.families.plain import _PlainFamily
from kgen.runtime.precompile.flags import (
    _checked_flags,
    _FlagValues,
    _one_or_more,
    _OneOrMore,
)
from kgen.runtime.precompile.gpus import _TARGET_GPUS, _TargetGpu
from kgen.runtime.precompile.kernels import _compile_kernels, _WantedKernel
from kgen.runtime.precompile.launchers import _build_launchers, _has_launchers
from kgen.runtime.precompile.planning import (
    _gpu_in_the_machine,
    _private_copy,
    _wanted_kernels,
)
from kgen.runtime.precompile.progress import _say
from kgen.runtime.precompile.sampling import _all_samples
from kgen.runtime.precompile.shapes import _GivenShape


@dataclasses.dataclass(frozen=True)
class _Shim:
    """Calls one module on tensors with no memory, and compiles what it launches."""

    file: str  # The shim's own.
    family: _PlainFamily

    def main(self) -> int:
        """Runs the command, and gives its exit code."""
        parser = _command_parser(self.family)
        keywords = vars(parser.parse_args())
        shapes = keywords.pop("shape")
        if not (shapes or keywords["cases"]):
            parser.error("one of these is required: --shape, --cases")
        try:
            lacked = self.precompile(shapes, **keywords)
        except (ValueError, OSError, ImportError) as error:
            is_wrong_usage = type(error) is ValueError  # A subclass is some library's.
            parser.exit(2 if is_wrong_usage else 1, f"error: {error}\n")
        print(triton.knobs.cache.dir)
        return 1 if keywords["check"] and lacked else 0

    def precompile(
        self,
        shapes: str | Iterable[_GivenShape],
        *,
        gpu: _OneOrMore = None,
        layout: _OneOrMore = None,
        dtype: _OneOrMore = None,
        bias: _OneOrMore = None,
        out_dtype: _OneOrMore = None,
        fp32: _OneOrMore = None,
        frozen: _OneOrMore = None,
        grad: _OneOrMore = None,
        no_bias: bool = False,
        backward: bool = False,
        deterministic: bool = False,
        tf32: bool = False,
        check: bool = False,
        cases: str | Path | Sequence[str | Path] | None = None,
        **family_flags: Any,
    ) -> int:
        """Does what the command does, and returns how many kernels the cache lacked.

        A shape is text, or a tuple of numbers and ranges. `cases` is a table's path. A
        wrong argument is a ValueError. No other thread may use Triton meanwhile.
        """
        family = self.family.with_flags(**family_flags)
        flags = _checked_flags(
            family.facts,
            gpu=gpu,
            layout=layout,
            dtype=dtype,
            bias=bias,
            out_dtype=out_dtype,
            fp32=fp32,
            frozen=frozen,
            grad=grad,
            no_bias=no_bias,
            backward=backward,
            deterministic=deterministic,
            tf32=tf32,
        )
        if triton.knobs.runtime.interpret:
            raise ValueError("the interpreter compiles nothing: unset TRITON_INTERPRET")
        shapes = [shapes] if isinstance(shapes, str) else shapes
        samples = _all_samples(family, flags, shapes, tables=_one_or_more(cases))

        module, lacked = _private_copy(self.module_path()), 0
        targets = self.targets(module, flags)
        self.check_targets(targets)
        for target in targets:
            kernels = _wanted_kernels(module, family, samples, target, flags)
            if check:
                lacked += _check_cache(target, kernels)
            else:
                lacked += _fill_cache(target, kernels)
        return lacked

    def module_path(self) -> Path:
        """The shim's namesake, or else the file that its module was emitted as."""
        own = Path(self.file).absolute()
        namesake = own.with_name(own.stem.removesuffix("_precompile") + ".py")
        if namesake != own and namesake.exists():
            return namesake
        return own.with_name(f"{self.family.facts.module}.py")

    def targets(self, module: Any, flags: _FlagValues) -> list[_TargetGpu]:
        if not flags.gpus:
            return [_gpu_in_the_machine(module, self.family.facts.function)]
        named = [_TARGET_GPUS[name] for name in flags.gpus]
        return list(dict.fromkeys(named))  # Some cards plan alike.

    def check_targets(self, targets: Sequence[_TargetGpu]) -> None:
        """Refuses a card that cannot run the module, before any other is compiled."""
        facts = self.family.facts
        for target in targets:
            if facts.multiplies_fp8 and _predates_fp8(target.arch):
                raise ValueError(
                    f"{facts.module}: {target.arch} has no fp8 products. Emit it with "
                    "--math int8, which runs on every card since the A100"
                )


def _fill_cache(gpu: _TargetGpu, kernels: list[_WantedKernel]) -> int:
    """Gives how many kernels it lacked."""
    missing = _missing_kernels(gpu, kernels)
    for kernel in missing:
        kernel.forget()
    _build_launchers(gpu, _compile_kernels(gpu, kernels))
    return len(missing)


def _check_cache(gpu: _TargetGpu, kernels: list[_WantedKernel]) -> int:
    """Gives how many kernels it lacks. If it lacks a launcher, they all count."""
    if missing := _missing_kernels(gpu, kernels):
        return len(missing)
    compiled = _compile_kernels(gpu, kernels)  # All are cached, so this only reads.
    return 0 if _has_launchers(gpu, compiled) else len(kernels)


def _missing_kernels(
    gpu: _TargetGpu, kernels: list[_WantedKernel]
) -> list[_WantedKernel]:
    missing = [kernel for kernel in kernels if not kernel.is_cached()]
    counts = f"{len(kernels)} kernels, {len(missing)} missing"
    _say(f"{gpu.arch} with {gpu.sms} SMs: {counts}")
    return missing
