"""GPUs"""

from typing import NamedTuple


class _Card(NamedTuple):
    """What an architecture gets beyond plain Triton."""

    has_tma: bool = False
    prefers_tma: bool = False  # Where that was never timed, only tuning turns it on.
    # Programmatic dependent launch: a kernel starts before the previous one has ended.
    has_pdl: bool = False
    staging: int = 0  # Further bytes of shared memory that a persistent tile takes.
    stages: int | None = None  # In place of each tile's own.
    options: tuple[tuple[str, int], ...] = ()  # For Triton's compiler.


_CARDS = {
    "sm_90": _Card(
        has_tma=True, prefers_tma=True, has_pdl=True, options=(("launch_pdl", True),)
    ),
    "sm_100": _Card(has_tma=True, staging=49152),
    "sm_120": _Card(has_tma=True),
    "gfx": _Card(stages=2, options=(("matrix_instr_nonkdim", 16), ("kpack", 1))),
    "interpreter": _Card(has_tma=True, prefers_tma=True),
}


class _Gpu(NamedTuple):
    arch: str  # Such as sm_90 or gfx942.
    sms: int
    shared: int  # Bytes of shared memory that one program may use.

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def card(self) -> _Card:
        if self.is_amd:
            return _CARDS["gfx"]
        if self.arch.startswith("sm_1"):  # Blackwell has two kinds of tensor core.
            return _CARDS["sm_120" if self.arch.startswith("sm_12") else "sm_100"]
        return _CARDS.get(self.arch, _Card())


def _predates_fp8(arch: str) -> bool:
    """Whether it is an NVIDIA card that can neither convert fp8 nor multiply it."""
    return arch.startswith("sm_") and int(arch.removeprefix("sm_")) < 89
