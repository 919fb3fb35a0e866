"""An updated shim has its released flags and exit codes, and `precompile` its keywords."""

import pytest
from as_a_user import outcomes_of_shims
from release_records import Stored, for_each_release, stored_modules


@for_each_release()
@pytest.mark.parametrize("slow", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_use_has_its_outcome(release, slow, updated, tmp_path):
    modules = [x for x in stored_modules(release) if x.recipe.get("slow", False) == slow]
    was = {(updated(x), use): outcome for x in modules for use, outcome in x.rows("shims.tsv")}
    assert was
    assert dict(zip(was, outcomes_of_shims(was, tmp_path), strict=True)) == was


@pytest.mark.slow
@for_each_release(storing="mul_relu_bf16")
def test_check_passes_once_the_kernels_are_compiled(release, updated, tmp_path):
    module, flags = updated(Stored(release, "mul_relu_bf16")), "--shape 16,32 --gpu h100"
    uses = [f"{flags} --check", flags, f"{flags} --check", 'precompile("16,32", gpu="h100")']
    assert outcomes_of_shims([(module, use) for use in uses], tmp_path) == [
        "exit 1, prints the cache",
        "exit 0, prints the cache",
        "exit 0, prints the cache",
        "0",
    ]
