"""fp32 planes take about 1.5 times the memory that the operands really take, or are not used."""

import gc
from itertools import accumulate

import pytest
import torch
from catalogue import BADDBMM, FP32
from paths import launches
from subject import Subject
from support import DEVICE, ON_GPU

ALLOWED = 1.6


def peak_bytes(function):
    """The result, and the most that was held beyond what was held before."""
    if ON_GPU:
        gc.collect()  # Or an earlier test's tensors could be freed meanwhile.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        result = function()
        return result, torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        result = function()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return result, max(accumulate(event.nbytes() for event in events))


def check_scratch(command, a, b):
    """Each operand is the shape that it takes in memory, and the one that it is expanded to."""
    subject = Subject(command)
    stored = [torch.empty(shape, device=DEVICE) for shape, _ in (a, b)]
    operands = [t.expand(shape) for t, (_, shape) in zip(stored, (a, b), strict=True)]
    bias = torch.empty(operands[1].shape[-1], device=DEVICE)
    with launches(subject.module, run=False) as launched:
        result, peak = peak_bytes(lambda: subject(bias, *operands))
    assert launched
    assert 0 <= (peak - result.nbytes) / sum(t.nbytes for t in stored) <= ALLOWED


def whole(*shape):
    return shape, shape


@pytest.mark.parametrize("k", [3, 17, 33, 65, 100, 2048])
def test_any_depth(k):
    check_scratch(FP32, whole(4096, k), whole(k, 4096))


@pytest.mark.parametrize("m, n, k", [(512, 512, 3), (512, 512, 33), (17, 17, 512), (65, 65, 512)])
def test_batch_of_small_matrices(m, n, k):
    check_scratch(BADDBMM, whole(128, m, k), whole(128, k, n))


@pytest.mark.parametrize(
    "a, b",
    [
        (whole(32, 512, 2048), ((2048, 2048), (32, 2048, 2048))),
        (((2048, 2048), (32, 2048, 2048)), whole(32, 2048, 512)),
        (((1024, 1024), (32, 1024, 1024)), ((1024, 1024), (32, 1024, 1024))),
    ],
    ids=["second", "first", "both"],
)
def test_operand_expanded_over_the_batch(a, b):
    check_scratch(BADDBMM, a, b)


@pytest.mark.parametrize("stored", [(1, 2048), (8192, 1), ()], ids=str)
def test_operand_expanded_within_a_matrix(stored):
    # The gradient of a sum is like the last.
    check_scratch(FP32, (stored, (8192, 2048)), whole(2048, 2048))


@pytest.mark.slow
@pytest.mark.parametrize("k", [33, 2048 if ON_GPU else 128])
@pytest.mark.parametrize("name", ["batch1", "batch2"])
def test_values_with_an_expanded_batch(name, k):
    subject = Subject(BADDBMM)
    size = 1024 if ON_GPU else 136
    inputs = subject.inputs(size, size, k, batch=3, dtype=torch.float32)
    subject.check(**inputs | {name: inputs[name][:1].expand_as(inputs[name])})
