"""GPUs"""

from typing import NamedTuple


class _Card(NamedTuple):
    """What an architecture gets beyond plain Triton."""

    has_tma: bool = False
    prefers_tma: bool = False  # Where that was never timed, only tuning turns it on.
    # Programmatic dependent launch: a kernel starts before the previous one has ended.
    has_pdl: bool = False
    stages: int | None = None  # In place of each tile's own.
    options: tuple[tuple[str, int], ...] = ()  # For Triton's compiler.


_CARDS = {
    "sm_90": _Card(
        has_tma=True, prefers_tma=True, has_pdl=True, options=(("launch_pdl", True),)
    ),
    "blackwell": _Card(has_tma=True),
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
        if self.arch.startswith("sm_") and int(self.arch[3:]) >= 100:
            return _CARDS["blackwell"]
        return _CARDS.get("gfx" if self.is_amd else self.arch, _Card())
