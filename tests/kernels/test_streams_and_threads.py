"""Side streams, CUDA graphs, threads and a second GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from catalogue import FP32, LINEAR_GELU, MUL_RELU, ROW, SWIGLU
from layouts import relaid
from paths import forced, inputs_for
from subject import M, N, Subject, gradients
from support import import_file, randn


@pytest.mark.parametrize("path", ["pointer", "tma"])
def test_warmed_module_in_a_fresh_thread(path):
    """A new thread has no CUDA context until something gives it one."""
    subject = Subject(ROW)
    inputs = subject.inputs()
    with forced(subject.module, path), ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            subject(**inputs)
        result = pool.submit(subject, **inputs).result()
    subject.check_result(result, **inputs)


@pytest.mark.gpu
def test_eight_threads_make_their_first_call_at_once():
    subject, start = Subject(ROW), threading.Barrier(8)
    fresh = import_file(subject.module.__file__, "never_called")
    cases = [subject.inputs(4096, 4096, 1024) if i % 4 == 0 else subject.inputs() for i in range(8)]

    def call(inputs):
        start.wait(timeout=60)
        return [fresh.addmm(**inputs) for _ in range(10)]

    with ThreadPoolExecutor(8) as pool:
        for inputs, results in zip(cases, list(pool.map(call, cases)), strict=True):
            subject.check_result(results[0], **inputs)
            assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.gpu
def test_call_runs_on_the_current_stream():
    subject, side = Subject(ROW), torch.cuda.Stream()
    inputs = subject.inputs()
    subject(**inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)  # A launch on another stream would overtake the change.
        inputs["mat1"].neg_()
        result = subject(**inputs)
    side.synchronize()
    subject.check_result(result, **inputs)


def captured(step):
    """A graph of `step`, and the tensors that a replay fills. A synchronisation fails here."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        outputs = step()
    return graph, outputs


@pytest.mark.gpu
@pytest.mark.parametrize(
    "command, path",
    [(ROW, "pointer"), (ROW, "tma split"), (ROW, "copied"), (FP32, "planes")],
)
def test_cuda_graph_replays_with_new_values(command, path):
    subject = Subject(command)
    inputs = inputs_for(subject, path)
    with forced(subject.module, path):
        graph, result = captured(lambda: subject(**inputs))
    for special in 1, torch.inf, 1:
        inputs["mat1"].normal_()[0, 0] = special
        graph.replay()
        subject.check_result(result, **inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("command", [ROW, LINEAR_GELU, MUL_RELU])
def test_cuda_graph_of_backward_zeroes_its_sums_on_each_replay(command):
    subject = Subject(command)
    inputs, upstream = subject.inputs(requires_grad=True), randn(M, N)
    graph, found = captured(lambda: gradients(subject(**inputs), upstream, inputs))
    for _ in range(3):
        upstream.normal_()
        graph.replay()
        subject.check_gradients(found, upstream, **inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "rows, unaligned",
    [
        (16, None),
        (64, None),
        (256, None),
        (64, "up_weight"),
        (256, "gate_weight"),
        (256, "up_weight"),
    ],
)
def test_swiglus_overlapping_products_wait_for_what_they_read(rows, unaligned):
    """In a graph the kernels run back to back, and each call reads the one before."""
    subject = Subject(SWIGLU)
    weights = subject.inputs(rows, 4096, 4096)
    first = weights.pop("input")
    if unaligned:
        weights[unaligned] = relaid(weights[unaligned], offset=1)

    def chain():
        steps = [first]
        for _ in range(3):
            steps.append(subject(steps[-1], **weights))
        return steps

    graph, steps = captured(chain)
    for _ in range(5):
        first.normal_()
        graph.replay()
        for input, result in pairwise(steps):
            subject.check_result(result, input=input, **weights)


@pytest.mark.gpu
def test_tensors_on_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    subject = Subject(ROW)
    inputs = subject.inputs()
    subject.check(**inputs)
    moved = {name: tensor.to("cuda:1") for name, tensor in inputs.items()}
    assert subject.check(**moved).device == torch.device("cuda:1")
    assert torch.cuda.current_device() == 0
