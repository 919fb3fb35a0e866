"""Emits a module, calls it, and compares its result with torch's."""

import importlib
import os
import runpy
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
COMMAND = "kgen emit addmm --bias row --dtype bf16 -o build/demo"


def use_interpreter() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    # The interpreter's own bfloat16 arithmetic is wrong.
    runpy.run_path(str(ROOT / "tests/kernels/interpreter_patch.py"))["apply"]()


def emit_addmm() -> Callable[..., torch.Tensor]:
    print(f"$ {COMMAND}", flush=True)
    if subprocess.run([sys.executable, "-m", *COMMAND.split()], cwd=ROOT).returncode:
        sys.exit(1)
    sys.path.insert(0, str(ROOT / "build/demo"))
    return importlib.import_module("addmm_row_bf16").addmm


def main() -> None:
    if torch.cuda.is_available():
        device, place, (m, n, k) = "cuda", f"on {torch.cuda.get_device_name()}", (4096, 4096, 4096)
    else:
        device, place, (m, n, k) = (
            "cpu",
            "in Triton's interpreter, as there is no GPU",
            (96, 80, 64),
        )
        use_interpreter()
    addmm = emit_addmm()

    print(f"\nRunning addmm with M={m}, N={n}, K={k} {place}.")
    torch.manual_seed(0)
    shapes = (m, 1), (m, k), (k, n)
    inputs = [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes]
    exact = torch.addmm(*(tensor.double() for tensor in inputs))
    errors = {}
    for name, function in (("torch", torch.addmm), ("kgen", addmm)):
        result = function(*inputs)
        errors[name] = (result - exact).abs().max().item()
        values = "".join(f"{value:9.3f}" for value in result[0, :4].tolist())
        print(f"{name:>7}:{values} ...   largest error against float64: {errors[name]:.4f}")

    if not errors["kgen"] <= 2 * errors["torch"]:
        sys.exit("kgen's error is more than twice torch's.")
    print("kgen agrees with torch.")


if __name__ == "__main__":
    main()
