"""Tests of two promises: what was released keeps working, and what users stored with it opens.

They drive kgen by its command line alone, against the records in releases/. record_release.py
says how those are made. A release's records never change.
"""

import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from as_a_user import kgen

sys.path.append(str(Path(__file__).parents[1] / "kernels"))

if not torch.cuda.is_available():
    import interpreter_patch

    interpreter_patch.apply()


@pytest.fixture(scope="session")
def updated(tmp_path_factory):
    """Gives the path of a stored module or swap.py, in a folder of its own, after `kgen update`."""

    @cache
    def update(stored):
        path = stored.unpack(tmp_path_factory.mktemp(stored.name))
        result = kgen("update", path.parent)
        assert result.exit_code == 0, result.output
        return path

    return update
