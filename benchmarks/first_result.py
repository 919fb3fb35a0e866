"""Times a new process's first training step with an empty Triton cache, and after the shim.

python benchmarks/first_result.py --gpu h100
"""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GENERATED = Path(__file__).parents[1] / "generated"
NAME = "linear_gelu_tanh_bf16"
M, N, K = 4096, 4096, 4096


def first_step() -> float:
    """Seconds from the first call to its gradients. Imports and CUDA's start are left out."""
    import torch

    sys.path.insert(0, str(GENERATED))
    layer = importlib.import_module(NAME).LinearGeluTanh(K, N, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(M, K, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    x.square().mean().backward()  # Starts autograd's thread and loads the loss's kernels.
    torch.cuda.synchronize()
    start = time.perf_counter()
    layer(x).square().mean().backward()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def python(*arguments: str | Path, **environment: str) -> str:
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, env=os.environ | environment, text=True)


def measure(shim_flags: list[str] | None, **shim_environment: str) -> str:
    with tempfile.TemporaryDirectory() as cache:
        start, shim_time = time.perf_counter(), "-"
        if shim_flags is not None:
            shim = GENERATED / f"{NAME}_precompile.py"
            flags = ["--shape", f"{M},{N},{K}", "--backward", *shim_flags]
            python(shim, *flags, TRITON_CACHE_DIR=cache, **shim_environment)
            shim_time = f"{time.perf_counter() - start:.1f} s"
        step = float(python(__file__, "--step", TRITON_CACHE_DIR=cache))
    return f"{shim_time} | {step:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="h100", help="the shim's name for this machine's GPU")
    parser.add_argument("--step", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.step:
        print(first_step())
        return
    rows = {
        "No shim": measure(None),
        "Shim with the GPU hidden": measure(["--gpu", flags.gpu], CUDA_VISIBLE_DEVICES=""),
        "Shim on the GPU": measure([]),
    }
    print(f"{NAME}, forward and backward at {M}x{N}x{K}\n")
    print("| Cache | The shim took | First result |\n| --- | --- | --- |")
    for label, times in rows.items():
        print(f"| {label} | {times} |")


if __name__ == "__main__":
    main()
