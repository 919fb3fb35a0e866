"""Tensor parallelism and DTensors, on two CPU ranks."""

import re

import pytest
from support import run_script

ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "GLOO_SOCKET_IFNAME": "lo"}


def assert_both_ranks_pass(tmp_path, group, imported_first):
    printed = run_script("script_dtensor.py", tmp_path / "store", group, imported_first, **ON_CPU)
    assert sorted(re.findall(r"rank (\d) passed [1-9]", printed)) == ["0", "1"]


def test_colwise_and_rowwise_block(tmp_path):
    assert_both_ranks_pass(tmp_path, "block", "module")


@pytest.mark.slow
def test_each_style_on_plain_and_fused_layers(tmp_path):
    assert_both_ranks_pass(tmp_path, "styles", "dtensor")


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


@pytest.mark.slow
@pytest.mark.parametrize("group", ["loss", "groups", "experts", "adapter", "quantised"])
def test_ops_that_gather_their_arguments(tmp_path, group):
    assert_both_ranks_pass(tmp_path, group, "dtensor")
