"""An expression at the language's limits compiles in seconds."""

import os
import resource
import subprocess
import sys

import pytest

from kgen.epilogue.language import MAX_DEPTH

LEVELS = MAX_DEPTH - 1  # The x is a level too.
LIMIT = 30  # Seconds of processor time, which a busy machine does not stretch.


def seconds_to_precompile(flags, cache):
    environment = os.environ | {"TRITON_CACHE_DIR": str(cache), "CC": "false"}  # No launchers.
    environment.pop("TRITON_INTERPRET", None)
    command = [sys.executable, "deep_precompile.py", "--gpu", "h100", *flags.split()]
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    subprocess.run(command, env=environment, check=True, timeout=10 * LIMIT)
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "flags"),
    [("pointwise", "--shape 4096,4096 --backward --grad dense"), ("mm", "--shape 4096,4096,4096")],
    ids=["pointwise", "mm"],
)
def test_the_deepest_gelu_compiles_quickly(kgen, tmp_path, op, flags):
    kgen(f"emit {op} --name deep --epilogue {'gelu(' * LEVELS}x{')' * LEVELS} -o .")
    assert seconds_to_precompile(flags, tmp_path / "cache") < LIMIT
