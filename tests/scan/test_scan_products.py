"""Which rows a script's products give. One scan serves all, and each case has its own m."""

import csv
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kgen.cases.jobs import Target
from kgen.cli.options import select_jobs
from kgen.vendor.files import read_spec

SCRIPT = Path(__file__).with_name("script_products.py")
FUSIONS = Path(__file__).with_name("script_fusions.py")
COMPILED = Path(__file__).with_name("script_compiled.py")


def run(*words, folder):
    done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Scanned:
    def __init__(self, script, folder):
        self.path = folder / "cases.csv"
        self.printed = run("-m", "kgen", "scan", "-o", self.path, script, folder=folder)
        self.table = list(csv.DictReader(self.path.read_text().splitlines()))

    def rows(self, m):
        """With the FLOPs as a multiple of one forward product's."""
        found = set()
        for row in (row for row in self.table if row["m"] == str(m)):
            batch = int(row["batch"]) if "bmm" in row["op"] else 1
            products = int(row["flops"]) / (2 * batch * m * int(row["n"]) * int(row["k"]))
            sizes = "x".join(filter(None, (row["batch"], row["n"], row["k"])))
            words = row["op"], sizes, row["layout"], row["dtype"], row["bias"], f"[{row['grads']}]"
            found.add(f"{' '.join(words)} {row['count']} {products:g}")
        return found


@pytest.fixture(scope="module")
def scanned(tmp_path_factory):
    return Scanned(SCRIPT, tmp_path_factory.mktemp("scan"))


LAYER = "linear 16x8 NT fp32 column"
ROWS = {
    "leading dimensions, trained twice": (15, f"{LAYER} [weight bias] 2 4"),
    "no backward ran": (20, f"{LAYER} [input weight bias] 1 1"),
    "no_grad": (21, f"{LAYER} [none] 1 1"),
    "inference_mode": (22, f"{LAYER} [none] 1 1", "mm 4x3 NN fp32 none [none] 1 1"),
    "autocast": (23, "linear 16x8 NT bf16 column [weight bias] 1 2"),
    "frozen and transposed": (24, "linear 16x8 TN fp32 none [input] 1 2"),
    "strided input": (25, "linear 16x8 NT fp32 none [none] 1 1"),
    "checkpoint": (26, f"{LAYER} [input weight bias] 2 4"),
    "reentrant": (27, f"{LAYER} [none] 1 1", f"{LAYER} [input weight bias] 1 3"),
    "thread": (28, f"{LAYER} [weight bias] 1 2"),
    "meta": (29, "linear 4096x4096 NT fp16 none [weight] 1 2"),
    "folded matmul": (30, "mm 4x3 NT fp32 none [mat2] 1 2"),
    "einsum": (31, "bmm 2x5x4 NN fp32 none [none] 1 1"),
    "vector": (33, "mm 1x3 NN fp32 none [none] 1 1"),
    "biases": (35, *(f"addmm 4x3 NN fp32 {x} [none] 2 2" for x in ("row", "column", "full"))),
    "baddbmm": (36, "baddbmm 2x4x3 NN fp32 full [batch2 input] 1 2"),
    "in place and out": (37, "mm 4x3 NN fp32 none [none] 1 1", "addmm 4x3 NN fp32 full [none] 1 1"),
    "attention": (
        17,
        "bmm 8x17x8 NT fp32 none [input mat2] 1 3",
        "bmm 8x8x17 NN fp32 none [input mat2] 1 3",
    ),
    "attention's layers": (
        34,
        "linear 96x32 NT fp32 column [weight bias] 1 2",
        "linear 32x32 NT fp32 column [input weight bias] 1 3",
    ),
    "attention's fast path": (
        38,
        "mm 96x32 NT fp32 none [none] 1 1",
        "addmm 32x32 NT fp32 column [none] 1 1",
    ),
    "groups": (40, "grouped_mm 2x24x16 NN bf16 none [mat_a mat_b] 1 3"),
    "groups along K": (48, "grouped_mm 2x24x16 TN bf16 none [none] 1 1"),
    "autograd.Function": (41, "mm 5x8 NN fp32 none [unknown] 1 2"),
    "second derivative": (42, "mm 5x8 NN fp32 none [input mat2] 1 4"),
    "a hook's own product": (43, "mm 2x7 NN fp32 none [none] 1 1"),
    "vmap": (44, "mm 5x8 NN fp32 none [none] 1 1"),
    "jagged": (51, f"{LAYER} [weight bias] 1 2"),
    "under a mode": (45, f"{LAYER} [weight bias] 1 2"),
    "int8": (32, "scaled_mm 8x8 NN bf16 none [none] 1 1"),
    "fp8": (
        52,
        "scaled_mm 128x256 NT fp16 column [none] 1 1",
        "scaled_mm 128x256 NT bf16 none [none] 1 1",
    ),
    "a call that failed": (46,),
    "another process": (47, "mm 4x3 NN fp32 none [none] 2 2"),
}


@pytest.mark.parametrize("case", ROWS)
def test_rows(scanned, case):
    m, *rows = ROWS[case]
    assert scanned.rows(m) == set(rows)


def test_a_backward_makes_no_rows(scanned):
    assert {int(row["m"]) for row in scanned.table} <= {m for m, *_ in ROWS.values()} | {19, 49}


def test_the_scripts_results_are_the_same_to_the_bit(scanned, tmp_path):
    alone = run(SCRIPT, folder=tmp_path)
    assert len(alone.splitlines()) > 5 and scanned.printed.startswith(f"{alone}\nProducts: ")


def test_rows_come_by_share(scanned):
    flops = [int(row["flops"]) for row in scanned.table]
    assert flops == sorted(flops, reverse=True)
    first = re.search(r"(?m)^share .*\n *(\S+)% +linear +29 +4096 +4096 ", scanned.printed)
    assert float(first[1]) == pytest.approx(100 * flops[0] / sum(flops), abs=0.1)


def test_what_is_not_served_is_named_and_not_written(scanned):
    unserved = scanned.printed.partition("Not served:")[2]
    for reason in (
        "but not float64",
        "but not float8_e4m3fn",
        "by row or by column",
        "a size is 0",
        "not N",
    ):
        assert reason in unserved
    assert {row["dtype"] for row in scanned.table} == {"bf16", "fp16", "fp32"}


def test_a_product_in_8_bits_gets_the_command_for_its_operands(scanned):
    assert set(re.findall(r"kgen emit scaled_mm (.*)", scanned.printed)) == {
        "--math int8 --dtype bf16",
        "--math fp8 --dtype bf16",
        "--math fp8 --dtype fp16",
    }


def test_the_printed_commands_serve_every_row_in_float32(scanned, kgen, tmp_path):
    for command in re.findall(r"kgen (emit .*)", scanned.printed):
        kgen(f"{command} --no-shim")
    targets = [Target(path, read_spec(path)) for path in tmp_path.glob("generated/*.py")]
    jobs, _ = select_jobs(targets, cases=scanned.path)
    wanted = {int(row["m"]) for row in scanned.table if row["dtype"] == "fp32"}
    assert wanted <= {job.case.m for job in jobs}


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    return Scanned(FUSIONS, tmp_path_factory.mktemp("scan")).printed


def test_each_row_has_its_line_and_what_follows_it(fused):
    lines = enumerate(FUSIONS.read_text().splitlines(), 1)
    wanted = {
        (str(i), line.partition("# Then: ")[2].strip("-")) for i, line in lines if "# Then" in line
    }
    assert set(re.findall(r"script_fusions.py:(\d+) *(.*)", fused)) == wanted


def test_only_commands_that_gain_are_suggested(fused, kgen):
    commands = re.findall(r"kgen (emit .*)", fused)
    for command in commands:
        kgen(f"{command} --stdout")
    assert "emit swiglu --dtype bf16" in commands and "emit linear --dtype bf16" not in commands
    assert "emit mm --dtype bf16" in commands and "Leave to torch" in fused  # For its odd size.


@pytest.mark.slow
def test_compiled_code_stays_compiled_and_its_backward_finds_its_row(tmp_path, monkeypatch):
    compiled = Scanned(COMPILED, tmp_path)
    assert compiled.printed.startswith(run(COMPILED, folder=tmp_path))
    assert "TORCH_COMPILE_DISABLE=1" in compiled.printed and len(compiled.table) == 1
    assert compiled.rows(50) == {"addmm 64x8 NT fp32 column [unknown] 2 4"}

    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    eager = Scanned(COMPILED, tmp_path)
    assert eager.rows(50) == {"linear 64x8 NT fp32 column [weight bias] 2 4"}
    assert "TORCH_COMPILE_DISABLE" not in eager.printed
