"""Says what a machine lacks for measuring, before anything imports it."""

import os
from collections.abc import Sequence
from importlib.util import find_spec

from kgen.errors import Refusal

EXTRA = ("torch", "triton", "rich")  # What `kgen bench` needs of its extra on every run.


def require_packages(purpose: str, names: Sequence[str], extra: str = "bench") -> None:
    if missing := [name for name in names if find_spec(name) is None]:
        raise Refusal(
            f"{purpose} needs {', '.join(missing)}. "
            f'In a clone of kgen, run: pip install ".[{extra}]"'
        )


def require_gpu() -> None:
    require_packages("measuring", ["torch", "triton"])
    import torch

    if not torch.cuda.is_available():
        raise Refusal(
            f"measuring needs a GPU, and torch {torch.__version__} sees none. "
            "Run this on a machine that has one, with a build of torch for it"
        )
    if os.environ.get("TRITON_INTERPRET") == "1":
        raise Refusal("Triton's interpreter cannot be timed. Unset TRITON_INTERPRET")
