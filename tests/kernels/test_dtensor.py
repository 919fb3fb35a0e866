"""Tensor parallelism and DTensors, on two CPU ranks."""

import re

import pytest
from support import run_script

ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "GLOO_SOCKET_IFNAME": "lo"}


def assert_both_ranks_pass(tmp_path, group, imported_first):
    printed = run_script("script_dtensor.py", tmp_path / "store", group, imported_first, **ON_CPU)
    assert sorted(re.findall(r"rank (\d) passed [1-9]", printed)) == ["0", "1"]


@pytest.mark.parametrize("first", ["module", pytest.param("dtensor", marks=pytest.mark.slow)])
def test_colwise_and_rowwise_layers(tmp_path, first):
    assert_both_ranks_pass(tmp_path, "styles", first)


@pytest.mark.slow
@pytest.mark.parametrize(
    "group, first",
    [
        ("matrices", "module"),
        ("batches", "dtensor"),
        ("weights", "module"),
        ("epilogues", "dtensor"),
        ("pointwise", "module"),
    ],
)
def test_functions_in_every_placement(tmp_path, group, first):
    assert_both_ranks_pass(tmp_path, group, first)
