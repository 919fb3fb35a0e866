"""The device, the modules under test, their inputs, and the error bound."""

import atexit
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

from kgen.spec.flags import canonical_command, parse_command
from kgen.vendor.files import generate

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
CATALOGUE = Path(__file__).parents[2] / "generated"
SHARED = os.environ.get("KGEN_TEST_SHARED") == "1"  # Every module is emitted with --shared.
EPS32 = torch.finfo(torch.float32).eps


def load(command):
    """The module of a command such as "addmm --bias row", from generated/ if it is there."""
    spec = parse_command(command)
    return _load(replace(spec, shared=True) if SHARED else spec)


def load_function(command):
    return getattr(load(command), parse_command(command).function)


def import_file(path, name):
    found = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


@cache
def _load(spec):
    command, path = canonical_command(spec), CATALOGUE / f"{spec.name}.py"
    if path.exists() and path.read_text().partition("\n")[0].endswith(command):
        return import_file(path, spec.name)
    folder = Path(tempfile.mkdtemp(prefix="kgen-test-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, text in generate(replace(spec, shim=False)).items():
        (folder / name).write_text(text)
    # Several commands can share a file name.
    return import_file(folder / path.name, f"{spec.name}_{zlib.crc32(command.encode()):08x}")


def run_script(name, *arguments, **variables):
    """Runs a script of this folder in a process of its own, and returns what it printed."""
    command = [sys.executable, Path(__file__).parent / name, *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def slow(*cases):
    """Cases for `parametrize` that `make test` leaves out."""
    cases = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


def randn(*shape, dtype=torch.bfloat16, requires_grad=False):
    """Drawn on the CPU, so that a GPU sees the values that the interpreter sees."""
    return torch.randn(shape).to(DEVICE, dtype).requires_grad_(requires_grad)


@contextmanager
def tf32_allowed():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def assert_within_bound(actual, torchs, exact, magnitude=0.0):
    """No error exceeds twice torch's largest, plus 4 * eps32 * magnitude for the order of sums.

    `torchs` is torch's result and `exact` that in float64. A product's magnitude is |A| @ |B|.
    Where torch has inf or NaN, `actual` must have the same.
    """
    assert (actual.shape, actual.dtype) == (torchs.shape, torchs.dtype)
    actual, torchs, exact = (t.detach().double() for t in (actual, torchs, exact))
    finite = torchs.isfinite()
    torch.testing.assert_close(actual[~finite], torchs[~finite], rtol=0, atol=0, equal_nan=True)
    if not finite.any():
        return
    torchs_error = (torchs - exact)[finite].abs().max()
    bound = (2 * torchs_error + 4 * EPS32 * magnitude).expand_as(exact)[finite]
    error = (actual - exact)[finite].abs()
    outside = ~(error <= bound)  # NaN is outside too.
    assert not outside.any(), (
        f"{int(outside.sum())} of {error.numel()} elements are outside the bound. The first, at "
        f"{finite.nonzero()[outside][0].tolist()}, is off by {error[outside][0].item():.3g} "
        f"where {bound[outside][0].item():.3g} is allowed"
    )


def assert_each_within_bound(ours, torchs, exact, sizes):
    """The same for a result and its gradients, by name."""
    for name in exact:
        try:
            assert_within_bound(ours[name], torchs[name], exact[name], sizes[name].nan_to_num(0, 0))
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None
