"""`kgen bench` writes its figures over no file but an earlier report."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest

from kgen.errors import Refusal


@pytest.fixture
def bench(kgen):
    kgen("emit mul_relu --no-backward --shared -o .")
    Path("cases.csv").write_text("m,n\n8,8\n")
    with mock.patch("kgen.measure.machine.require_gpu", side_effect=Refusal("would measure")):
        yield lambda flags, code: kgen(f"bench mul_relu_bf16.py --cases cases.csv {flags}", code)


@pytest.mark.parametrize(
    "flags",
    [
        "--json _kgen_runtime.py",
        "--json mul_relu_bf16_precompile.py",
        "--json config.json",
        "--json linked.png",
        "--plot linked.png",
    ],
)
def test_another_file_is_refused(bench, flags):
    Path("config.json").write_text('{"model_type": "llama"}')
    os.link("cases.csv", "linked.png")
    assert "Choose another name" in bench(flags, 2)


def test_earlier_outputs_may_be_replaced(bench):
    Path("report.json").write_text(json.dumps({"gpu": "H100", "cases": []}, indent=1))
    Path("empty.json").touch()
    Path("plot.png").write_bytes(b"\x89PNG")
    for name in ("report.json", "empty.json", os.devnull):
        assert "would measure" in bench(f"--json {name} --plot plot.png", 1)
