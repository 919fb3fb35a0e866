"""`kgen tune` on a layer with a quantised weight or an adapter."""

from pathlib import Path

import paths
import pytest
import torch

from kgen.measure.contenders import load_module
from kgen.spec.flags import parse_command
from kgen.spec.tuning import Entry, Schedule, Tile
from kgen.spec.tuning_rules import misfit
from kgen.vendor import files

FOREIGN = Schedule(Tile(16, 32, 128, 2, 2, 1, False, False, True), slices=2)
LINE = (
    "gpu=sm_90 sms=132 math=int4 layout=NT m=1-16 n=64 k=256 timed_m=16 aligned=yes staged=4 "
    "loads=no backend=triton tile=16x64x128 warps=4 stages=3 per_sm=2 tma=no persistent=no slices=1"
)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["", "--shared"])
def test_the_winner_is_stored_and_then_runs(kgen, clock, form):
    path = Path("linear_int4_bf16.py").absolute()
    clock.offered, clock.ms = [FOREIGN], lambda schedule: 0.5
    kgen(f"emit linear --weights int4 {form} -o .")
    assert "1 candidates, 0 dropped" in kgen(f"tune {path.name} --shape 4,64,256")
    kgen("check")
    (entry,) = files.read_spec(path).tuning
    assert (entry.product.math, entry.schedule) == ("int4", FOREIGN)
    module, x = load_module(path), torch.ones(4, 256, dtype=torch.bfloat16)
    with paths.launches(module) as launched:
        module.linear_int4(x, *module.quantize(torch.ones(64, 256)), x[0, :64])
    assert (launched[0].kernel, dict(launched[0].options)["num_warps"]) == (paths.SLICE, 2)


@pytest.mark.slow
def test_the_real_candidates_are_right_and_so_is_the_gradients_product(kgen, clock):
    kgen("emit linear --weights int8 --no-shim -o .")
    output = kgen("tune linear_int8_bf16.py --shape 8,64,256 --backward")
    assert output.count("3 candidates, 0 dropped") == output.count("planner stays") == 2


def test_a_line_for_a_quantised_weight_fits_only_its_own_format():
    entry = Entry.parse(LINE)
    assert str(entry) == LINE and entry.schedule.tile.transposed
    assert misfit(parse_command("linear --weights int4"), entry) is None
    for other in ("linear", "linear --weights int8", "linear --weights int4 --dtype fp32"):
        assert "tuned for" in misfit(parse_command(other), entry)


@pytest.mark.parametrize("old, new", [("x128", "x64"), ("slices", "swap=no slices")])
def test_a_tile_that_the_kernel_cannot_run_is_refused(old, new):
    with pytest.raises(ValueError, match="math=int4 needs"):
        Entry.parse(LINE.replace(old, new))


@pytest.mark.slow
def test_each_product_under_an_adapter_is_tuned_and_its_candidates_are_right(kgen, clock):
    kgen("emit linear --lora --no-shim -o .")
    output = kgen("tune linear_lora_bf16.py --shape 72,40,56 --backward")
    assert output.count("3 candidates, 0 dropped") == output.count("planner stays") == 6
