"""Each tile that the planner can choose, since Triton may compile one alone wrongly."""

import pytest
import torch
from catalogue import BMM, COLUMN, FP32, FULL, LINEAR_GELU, MM, ROW
from layouts import relaid
from paths import COPY, SMALL_TILE, forced, launches, pinned, planned_tiles, pretending
from subject import Subject
from support import DEVICE, randn, slow

in_parts = pytest.mark.parametrize("share", range(3))  # Each tile is a long compile.


def tiles_of(subject, share):
    with planned_tiles(subject.module) as (offered, _):
        for sizes in (1024, 1024, 1024), (8, 1024, 1024), (16, 16, 16):
            subject(**subject.inputs(*sizes))
    assert len(offered) > share
    return sorted(offered)[share::3]


@in_parts
@pytest.mark.parametrize("command", [FULL, LINEAR_GELU, FP32])
def test_every_tile(command, share):
    subject = Subject(command)
    for tile in tiles_of(subject, share):
        with pinned(subject.module, tile):
            subject.check(**subject.inputs(tile.m + 8, tile.n - 8, 2 * tile.k + 16))


@in_parts
@pytest.mark.parametrize(
    "command, layout, slices",
    [(MM, "NT", 1), *slow((MM, "NN", 1), (MM, "TN", 1), (BMM, "NT", 1), (ROW, "NT", 2))],
)
def test_every_tile_where_the_last_ones_overlap_their_neighbours(command, layout, slices, share):
    subject = Subject(command)
    for tile in tiles_of(subject, share):
        inputs = subject.inputs(tile.m + 72, tile.n + 72, 2 * tile.k + 16)
        for name, order in zip(subject.op.operands, layout, strict=True):
            inputs[name] = relaid(inputs[name], transposed=order == "T")
        with pinned(subject.module, tile, slices):
            subject.check(**inputs)


@in_parts
def test_no_tile_adds_twice_to_an_out_that_is_the_bias(share):
    subject = Subject(FULL)
    for tile in tiles_of(subject, share):
        inputs = subject.inputs(tile.m + 8, tile.n - 8, 2 * tile.k + 16)
        bias = inputs["input"].clone()
        with pinned(subject.module, tile):
            subject(**inputs | {"input": bias}, out=bias)
        subject.check_result(bias, **inputs)


@pytest.mark.parametrize("k", [80, 75])
@pytest.mark.parametrize("command", [ROW, FP32])
def test_a_tile_that_tuning_may_pick_on_blackwell(command, k):
    """Those cards take float32 as it is, where Hopper cuts it into planes."""
    subject, tile = Subject(command), SMALL_TILE._replace(tma=True)
    with pretending(subject.module, arch="sm_120"), pinned(subject.module, tile):
        subject.check(**subject.inputs(136, 80, k))


@pytest.mark.parametrize("k, copies", [(4104, 1), (4096, 0)])
def test_one_operand_is_copied_if_the_rows_of_both_straddle_cache_lines(k, copies):
    subject = Subject(MM)
    a = torch.empty(4096, k, dtype=subject.dtype, device=DEVICE)
    h100 = {"arch": "sm_90", "sms": 132}
    with pretending(subject.module, **h100), launches(subject.module, run=False) as launched:
        subject(a, a.T)
    assert [launch.kernel for launch in launched].count(COPY) == copies


@pytest.mark.gpu
def test_product_of_rows_that_straddle_cache_lines():
    Subject(MM).check(input=randn(4096, 1032), mat2=randn(2048, 1032).T)


@pytest.mark.parametrize("command, m, n", [(ROW, 200, 1), (COLUMN, 1, 264)])
def test_an_out_that_is_a_vector_bias_is_not_read_after_a_neighbour_wrote_it(command, m, n):
    subject = Subject(command)
    inputs = subject.inputs(m, n, 64, bias=(m, n))
    inputs["mat2"] = inputs["mat2"].T.reshape(-1).view(n, 64).T  # TMA reads it as it is.
    bias = inputs["input"].clone()
    with forced(subject.module, "tma", n=128):
        subject(**inputs | {"input": bias}, out=bias)
    subject.check_result(bias, **inputs)
