"""What autocast leaves unrounded, and how often it casts a weight."""

import gc
import weakref
from contextlib import contextmanager, nullcontext

import pytest
import torch
from catalogue import BADDBMM, CAPPED, LINEAR, LINEAR_GELU, MM, ROW, SWIGLU
from paths import launches
from subject import K, N, Subject, gradients
from support import DEVICE, ON_GPU, randn, slow
from torch.utils.checkpoint import checkpoint

ODD = 1001.0  # bfloat16 rounds it to 1000.
ROWS = 8  # So that nothing else is the size of a weight.


@pytest.fixture(autouse=True)
def einsum_casts_as_on_a_gpu(monkeypatch):
    """A module gets autocast's cached weight from einsum, which autocast skips on the CPU."""

    def cached_cast(equation, x):
        assert equation == "..."
        if x.dim() < 2:
            return x
        saved = [x.new_empty(*x.shape[:-2], 0, x.shape[-2], requires_grad=True)]
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, id):
            torch.matmul(saved[0], x)  # An empty product saves the cast.
        return next((cast for cast in saved if cast.shape == x.shape), x)

    if not ON_GPU:
        monkeypatch.setattr(torch, "einsum", cached_cast)


def autocast(**options):
    return torch.autocast(DEVICE, torch.bfloat16, **options)


@pytest.mark.parametrize(
    "command, operands",
    [(command, torch.bfloat16) for command in (ROW, BADDBMM, LINEAR, LINEAR_GELU)]
    + [(BADDBMM, torch.float32), (LINEAR, torch.float32)],
    ids=str,
)
def test_fp32_bias_of_an_fp32_result_is_not_rounded(command, operands):
    subject = Subject(command)
    inputs = {name: t.zero_() for name, t in subject.inputs(dtype=operands).items()}
    bias = torch.full_like(inputs[subject.op.bias], ODD, dtype=torch.float32)
    with autocast():
        result = subject(**inputs | {subject.op.bias: bias}, out_dtype=torch.float32)
    assert result.dtype == torch.float32
    assert result.unique().tolist() == [ODD]


def test_gradient_of_an_fp32_accumulator_is_not_rounded():
    subject = Subject(BADDBMM)
    inputs = subject.inputs(bias="full", dtype=torch.bfloat16)
    accumulator = inputs["input"].float().requires_grad_()
    with autocast():
        result = subject(accumulator, inputs["batch1"], inputs["batch2"], torch.float32)
    result.backward(torch.full_like(result, ODD))
    assert accumulator.grad.unique().tolist() == [ODD]


@contextmanager
def quantised_weights_kept():
    """Yields the storages that were saved for backward, and have a bf16 weight's size."""
    storages = {}

    def note(tensor):
        storage = tensor.untyped_storage()
        if tensor.dtype == torch.bfloat16 and storage.nbytes() == 2 * N * K:
            storages[storage.data_ptr()] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield storages


def fp32_inputs(subject):
    """Whole numbers, whose products and gradients bfloat16 holds exactly."""
    inputs = subject.inputs(ROWS, batch=1, dtype=torch.float32)
    return {n: v.sign().requires_grad_() if torch.is_tensor(v) else v for n, v in inputs.items()}


@pytest.mark.parametrize("command", [MM, ROW, BADDBMM, LINEAR, LINEAR_GELU, CAPPED, SWIGLU])
def test_weight_is_kept_once_in_a_region(command):
    subject = Subject(command)
    inputs = fp32_inputs(subject)
    with launches(subject.module, run=False), quantised_weights_kept() as kept, autocast():
        for _ in range(10):
            subject(**inputs)
    assert len(kept) == len(subject.op.operands) - 1


@pytest.mark.slow
def test_layer_called_ten_times_keeps_one_weight_and_gets_every_gradient():
    torchs = torch.nn.Linear(K, N, device=DEVICE)
    layer = Subject(LINEAR).module.Linear.from_linear(torchs)
    inputs = randn(10, 2, ROWS // 2, K, dtype=torch.float32).sign().requires_grad_()
    found = []
    for each in layer, torchs:
        with quantised_weights_kept() as kept, autocast():
            total = sum(each(input).sum() for input in inputs)
        assert len(kept) == 1
        found.append(torch.autograd.grad(total, [*each.parameters()]))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_cast_weight_is_freed_with_its_region_and_graph():
    subject = Subject(LINEAR)
    inputs = fp32_inputs(subject)
    with quantised_weights_kept() as kept, autocast():
        subject(**inputs)
    memory = weakref.ref(kept.popitem()[1])
    gc.collect()  # The interpreter leaves cycles.
    assert memory() is None


def assert_trains_as_torch(subject, result, inputs):
    wanted = subject.by_torch(**inputs)
    assert torch.equal(result, wanted.bfloat16())
    upstream = torch.ones_like(wanted)
    found = gradients(result, upstream.bfloat16(), inputs)
    torch.testing.assert_close(found, gradients(wanted, upstream, inputs), rtol=0, atol=0)


@pytest.mark.parametrize("through", [torch.Tensor.detach, lambda t: t.data], ids=["detach", "data"])
@pytest.mark.parametrize("reused", [False, *slow(True)])
def test_weight_changed_between_regions_is_cast_afresh(through, reused):
    subject, region = Subject(LINEAR), autocast()
    inputs, results = fp32_inputs(subject), []
    for _ in range(2):
        through(inputs["weight"]).neg_()  # `.data` leaves the version counter alone.
        with region if reused else autocast():
            results.append(subject(**inputs))  # The first graph, and so its cast, stays alive.
    assert_trains_as_torch(subject, results[-1], inputs)


@pytest.mark.slow
@pytest.mark.parametrize("why", ["cache disabled", "frozen"])
def test_weight_that_torch_would_not_cache_is_cast_on_every_call(why):
    subject = Subject(LINEAR)
    inputs = fp32_inputs(subject)
    inputs["weight"].requires_grad_(why != "frozen")
    with autocast(cache_enabled=why != "cache disabled"):
        results = [subject(**inputs)]
        inputs["weight"].data.neg_()
        results.append(subject(**inputs))
    assert_trains_as_torch(subject, results[-1], inputs)


@pytest.mark.parametrize("first", [torch.no_grad, *slow(torch.inference_mode, nullcontext)])
def test_earlier_call_in_the_region_costs_no_gradient(first):
    subject = Subject(LINEAR)
    inputs = fp32_inputs(subject)
    with autocast():
        with first():
            earlier = subject(**inputs)
        if earlier.requires_grad:
            gradients(earlier, torch.ones_like(earlier), inputs)  # This frees its graph.
        result = subject(**inputs)
    assert_trains_as_torch(subject, result, inputs)


@pytest.mark.slow
def test_checkpoint_of_a_weight_that_is_already_cast():
    subject = Subject(LINEAR)
    inputs = fp32_inputs(subject)
    with autocast():
        subject(**inputs)
        result = checkpoint(subject.function, **inputs, use_reentrant=False)
    assert_trains_as_torch(subject, result, inputs)
