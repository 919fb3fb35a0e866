"""What the planner chooses over many sizes. Nothing is launched."""

import pytest
import torch
from catalogue import FP32, FULL, LINEAR, ROW
from paths import launches, planned_tiles, plans_kept, pretending
from subject import Subject
from support import DEVICE

H100 = {"arch": "sm_90", "sms": 132, "shared": 232_448}
L4 = {"arch": "sm_89", "sms": 58, "shared": 101_376}


def call_on_empty_tensors(subject, m, n, k):
    def empty(*shape):
        return torch.empty(shape, dtype=subject.dtype, device=DEVICE)

    if subject.op.weighted:
        return subject(empty(m, k), empty(n, k), empty(n))
    return subject(empty(m, n if subject.spec.bias == "full" else 1), empty(m, k), empty(k, n))


@pytest.mark.parametrize("command", [ROW, LINEAR])
def test_every_m_to_4096_needs_few_kernels_and_bounded_memory(command):
    subject = Subject(command)
    with pretending(subject.module, **H100), launches(subject.module, run=False) as launched:
        for m in range(1, 4097):
            call_on_empty_tensors(subject, m, 1024, 4096)
        assert plans_kept(subject.module) <= 2048
    assert 1 < len(set(launched)) <= 36


@pytest.mark.parametrize("command", [ROW, FULL, FP32])
def test_gpu_with_little_shared_memory_gets_a_tile_that_fits(command):
    subject = Subject(command)
    with pretending(subject.module, **L4), planned_tiles(subject.module) as (_, chosen):
        for m in (1, 16, 64, 200, 1024, 4096):
            for n, k in (64, 16384), (4096, 4096):
                call_on_empty_tensors(subject, m, n, k)
    assert chosen
    for tile in chosen:
        # Before Hopper, Triton keeps one stage fewer than it is asked for.
        operands = max(tile.stages - 1, 1) * (tile.m + tile.n) * tile.k * subject.dtype.itemsize
        assert not tile.tma
        assert operands <= L4["shared"], tile


def test_a_near_tie_with_the_tile_of_320_by_128_goes_to_a_persistent_one():
    """On this shape the two are a tenth apart on an H100, and alike to a count of their work."""
    subject = Subject(LINEAR)
    with pretending(subject.module, **H100), planned_tiles(subject.module) as (_, chosen):
        call_on_empty_tensors(subject, 24576, 1536, 6144)
    assert [(tile.m, tile.n, tile.persistent) for tile in chosen] == [(128, 256, True)]


def test_a_long_launch_takes_the_wide_tile_which_draws_less_power():
    subject = Subject(LINEAR)
    with pretending(subject.module, **H100), planned_tiles(subject.module) as (_, chosen):
        call_on_empty_tensors(subject, 16384, 2048, 2048)
    assert [(tile.m, tile.n) for tile in chosen] == [(128, 256)]


def test_a_tile_along_the_rows_of_a_matrix_takes_whole_cache_lines():
    subject = Subject(ROW)
    with pretending(subject.module, **H100), planned_tiles(subject.module) as (_, chosen):
        call_on_empty_tensors(subject, 1003, 1280, 2304)
    assert [(tile.m, tile.n) for tile in chosen] == [(64, 192)]
