"""Says what a machine lacks for measuring, before anything imports it."""

import os
from importlib.util import find_spec

from kgen.errors import Refusal

EXTRA = ("torch", "triton", "rich", "matplotlib")


def require_gpu() -> None:
    if missing := [name for name in EXTRA if find_spec(name) is None]:
        raise Refusal(
            f'measuring needs {", ".join(missing)}. In a clone of kgen, run: pip install ".[bench]"'
        )
    import torch

    if not torch.cuda.is_available():
        raise Refusal(
            f"measuring needs a GPU, and torch {torch.__version__} sees none. "
            "Run this on a machine that has one, with a build of torch for it"
        )
    if os.environ.get("TRITON_INTERPRET") == "1":
        raise Refusal("Triton's interpreter cannot be timed. Unset TRITON_INTERPRET")
