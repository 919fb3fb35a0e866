"""The GPUs that --gpu names"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class _TargetGpu:
    """What a module would read from the card."""

    arch: str
    sms: int
    shared: int  # Bytes of shared memory that one program may use.

    @property
    def is_nvidia(self) -> bool:
        return self.arch.startswith("sm_")


_TARGET_GPUS = {
    "a100": _TargetGpu("sm_80", 108, 166912),
    "l4": _TargetGpu("sm_89", 58, 101376),
    "l40s": _TargetGpu("sm_89", 142, 101376),
    "rtx4090": _TargetGpu("sm_89", 128, 101376),
    "h100": _TargetGpu("sm_90", 132, 232448),
    "h100-nvl": _TargetGpu("sm_90", 132, 232448),
    "h100-pcie": _TargetGpu("sm_90", 114, 232448),
    "h200": _TargetGpu("sm_90", 132, 232448),
    "b200": _TargetGpu("sm_100", 148, 232448),
    "rtx5090": _TargetGpu("sm_120", 170, 101376),
    "mi300x": _TargetGpu("gfx942", 304, 65536),
}
