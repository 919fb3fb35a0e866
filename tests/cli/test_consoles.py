"""Commands in a process of their own: on odd consoles, and with little installed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def run(*arguments, stdout=subprocess.PIPE, **variables) -> subprocess.CompletedProcess:
    return subprocess.run(
        [sys.executable, "-W", "error", *arguments],
        stdout=stdout,
        stderr=subprocess.PIPE,
        encoding="cp1252",
        env=os.environ | variables,
    )


@pytest.mark.slow
def test_what_the_console_cannot_show_is_escaped(kgen):
    kgen("emit mul_relu --no-backward --no-shim -o 内核")
    with open("内核/mul_relu_bf16.py", "a", encoding="utf-8") as file:
        file.write("# 中文 é\n")
    done = run("-m", "kgen", "check", PYTHONIOENCODING="cp1252")
    assert "+# \\u4e2d\\u6587 é\n" in done.stdout
    assert (done.returncode, done.stderr) == (1, "Error: 1 of 1 file failed the check.\n")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    "command",
    [
        "--help",
        "list",
        pytest.param("emit mul_relu --no-backward --stdout", marks=pytest.mark.slow),
    ],
)
def test_output_to_a_full_disk_is_a_message(command):
    with open("/dev/full", "w") as full:
        done = run("-m", "kgen", *command.split(), stdout=full)
    assert done.returncode == 1
    assert re.fullmatch(r"Error: .*No space left on device\n", done.stderr)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_shim_of_a_renamed_pair_runs_with_warnings_as_errors(kgen, tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    kgen("emit mul_relu --no-backward -o .")
    Path("mul_relu_bf16.py").rename("fast.py")
    shim = Path("mul_relu_bf16_precompile.py").rename("fast_precompile.py")
    done = run(shim, "--gpu", "h100", "--shape", "8,64", TRITON_CACHE_DIR=str(tmp_path / "cache"))
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr


@pytest.mark.slow
def test_only_a_plot_needs_matplotlib(kgen):
    kgen("emit mul_relu --no-backward --no-shim -o .")
    hidden = "import sys; sys.modules['matplotlib'] = None; import kgen.bench.run, kgen.__main__"
    bench = ["-W", "default", "-c", f"{hidden}; kgen.__main__.main()", "bench", "mul_relu_bf16.py"]
    assert "needs a GPU" in run(*bench, CUDA_VISIBLE_DEVICES="").stderr
    assert "--plot needs matplotlib" in run(*bench, "--plot", "ratios.png").stderr
