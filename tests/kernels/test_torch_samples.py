"""The samples that torch tests its own ops with."""

import importlib.util

import pytest
from support import run_script


@pytest.mark.skipif(not importlib.util.find_spec("expecttest"), reason="needs expecttest")
def test_torchs_own_samples():
    checked = run_script("script_torch_samples.py").split()
    assert set(checked) == {"mm", "addmm", "bmm", "baddbmm", "linear"}
