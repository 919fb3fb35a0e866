"""Imports the catalogue outside the interpreter, and prints what a call on the CPU says."""

import importlib
import sys
from pathlib import Path

import torch


def settings():
    return (
        torch.backends.cuda.matmul.fp32_precision,
        torch.are_deterministic_algorithms_enabled(),
        torch.get_default_dtype(),
        torch.get_rng_state().tolist(),
    )


before = settings()
sys.path.insert(0, sys.argv[1])
names = [path.stem for path in Path(sys.argv[1]).glob("*.py") if "precompile" not in path.stem]
modules = {name: importlib.import_module(name) for name in names}
assert settings() == before
assert not torch.cuda.is_initialized()
assert "kgen" not in sys.modules
assert "torch.distributed.tensor" not in sys.modules  # It is slow to import.

square = torch.ones(16, 16, dtype=torch.bfloat16)
try:
    modules["mm_bf16"].mm(square, square)
except RuntimeError as refusal:
    print(refusal)
