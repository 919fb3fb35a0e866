"""The machine"""

import collections
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import _C, Tensor

from kgen.runtime.launch.private import (
    _current_stream,
    _empty_on_gpu,
    _is_tracing,
    _may_autocast,
)
from kgen.runtime.planner.cards import _Gpu

_PLAIN = Tensor, torch.nn.Parameter
_has_torch_function = torch.overrides.has_torch_function


class _Machine:
    """All that this file asks of the machine, and so all that a tool may replace."""

    def __init__(self) -> None:
        self.plans: collections.OrderedDict = collections.OrderedDict()  # By layout.
        # So many layouts that differ only in their rows each get a plan of their own.
        self.layouts_before_ranges: float = 8
        self.tuned: tuple | None = None  # In place of the module's own tuning.
        self.most_widened = 2**27  # Bytes of a quantised weight, in a forward pass.
        self.thread = threading.local()

    def gpu(self, function: str, device: torch.device) -> _Gpu:
        if triton.knobs.runtime.interpret:
            dot = triton.runtime.interpreter.interpreter_builder.create_dot
            if not dot.__module__.startswith("triton"):  # kgen's tests have mended it.
                return _Gpu("interpreter", 4, 232448)
        elif device.type == "cuda":
            gpu: Any = torch.cuda.get_device_properties(device)
            arch, sms = f"sm_{gpu.major}{gpu.minor}", gpu.multi_processor_count
            if torch.version.hip:  # Every AMD card has at least 64 KiB.
                return _Gpu(gpu.gcnArchName.partition(":")[0], sms, 65536)
            return _Gpu(arch, sms, gpu.shared_memory_per_block_optin)
        if device.type == "cuda":
            reason = "Triton's interpreter is wrong in bfloat16. Unset TRITON_INTERPRET"
            raise RuntimeError(f"{function}: {reason}")
        fix = "Emit it with --cpu torch to run it on the CPU too"
        raise RuntimeError(f"{function}: tensors must be on a GPU, got {device}. {fix}")

    def allows_tf32(self) -> bool:
        return torch.backends.cuda.matmul.fp32_precision == "tf32"

    def is_deterministic(self) -> bool:
        return torch.are_deterministic_algorithms_enabled()

    def is_direct(self, tensors: Sequence, cast: bool = False) -> bool:
        """Whether the tensors are just memory, unwatched, and need no autocast."""
        if torch.autograd.forward_ad._current_level >= 0:
            return False
        if torch.compiler.is_compiling() or _C._are_functorch_transforms_active():
            return False
        for x in tensors:  # The second test finds sparse, meta, wrapped, and any mode.
            odd = type(x) not in _PLAIN or _C._dispatch_isTensorSubclassLike(x)
            if odd or x.is_nested or x.is_neg() or x._is_zerotensor():
                return False
        watched = _is_tracing() or _has_torch_function(tensors)
        watched = watched or torch.autograd.profiler._is_profiler_enabled
        return not watched and (cast or not _may_autocast())

    def choose(self, product: Any, planned: Any) -> Any:
        """The last word on a product's schedule."""
        return planned

    def allocator(self, device: torch.device) -> Callable[..., Tensor]:
        """What makes an empty tensor of some shape, strides and dtype."""
        if device.type == "cuda":
            return _empty_on_gpu
        return lambda shape, strides, dtype: torch.empty_strided(
            shape, strides, dtype=dtype, device=device
        )

    def is_watched(self) -> bool:
        """Whether a profiler's hook, or a tool, must see each launch."""
        knobs = triton.knobs.runtime
        enter, leave = knobs.launch_enter_hook, knobs.launch_exit_hook
        hooks = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
        return bool(hooks) or "launch" in vars(self)

    def launch(self, launch: Any, args: list, device: int | None) -> None:
        compiled = launch.compiled
        if compiled is None and launch.tf32_operands and device is not None:
            # TMA rounds as it loads if the operands' type is its TFLOAT32, 11.
            # Triton has no option for that.
            kernel = launch.kernel.warmup(*args, grid=(1,), **launch.options)
            for operand in kernel.metadata.tensordesc_meta[: launch.tf32_operands]:
                operand["elem_type"] = 11
        if not compiled or self.is_watched():
            launch.compiled = launch.kernel[launch.programs,](*args, **launch.options)
        else:  # Triton's own dispatch would take longer than all the rest of the call.
            stream = _current_stream(device)
            handles = stream, compiled.function, compiled.packed_metadata
            compiled.run(launch.programs, 1, 1, *handles, None, None, None, *args)


_machine = _Machine()
