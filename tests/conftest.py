"""Skips the tests that need a GPU where there is none, and says how many there were."""

from functools import cache

import pytest

NEEDS_GPU = "needs a GPU"


@cache
def has_gpu():
    import torch  # Late, since the generator's tests run without it.

    return torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail if there is no GPU")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not has_gpu():
        raise pytest.UsageError("--require-gpu: torch finds no GPU on this machine")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason=NEEDS_GPU))


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum(NEEDS_GPU in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(
            f"Tests that need a GPU and were skipped: {count}. `make test-gpu` runs them."
        )
