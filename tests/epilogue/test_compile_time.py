"""An expression at the language's limits stays short for ptxas, whose time follows its length."""

import os
import subprocess
import sys

import pytest

from kgen.epilogue.language import MAX_DEPTH

LEVELS = MAX_DEPTH - 1  # The x is a level too.
MOST_LINES = 20_000  # Of PTX. Inlined, these have over 100,000 and take a minute.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "flags"),
    [("pointwise", "--shape 4096,4096 --backward --grad dense"), ("mm", "--shape 4096,4096,4096")],
    ids=["pointwise", "mm"],
)
def test_the_deepest_gelu_compiles_to_little_code(kgen, tmp_path, op, flags):
    kgen(f"emit {op} --name deep --epilogue {'gelu(' * LEVELS}x{')' * LEVELS} -o .")
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "CC": "false"}  # No launchers.
    for name in "TRITON_INTERPRET", "TRITON_STORE_BINARY_ONLY":
        environment.pop(name, None)
    command = [sys.executable, "deep_precompile.py", "--gpu", "h100", *flags.split()]
    subprocess.run(command, env=environment, check=True)
    assert max(path.read_text().count("\n") for path in tmp_path.rglob("*.ptx")) < MOST_LINES
