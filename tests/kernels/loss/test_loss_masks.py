"""linear_cross_entropy does no product for an ignored token, and is right without them."""

import pytest
import torch
from losses import ANY_DTYPE, LOSS, assert_right, loss_inputs, loss_of, scratch_for, step
from paths import forced_gradients, poisoned
from support import DEVICE, DTYPES, load, slow

BF16, FP16, FP32 = DTYPES.values()
TOKENS = 900


@pytest.fixture(autouse=True)
def unwritten_memory_is_nan():
    with poisoned(load(LOSS)):
        yield


def masked(counted, ignore_index=-100, **options):
    inputs = loss_inputs(TOKENS, 72, 16, **options)
    inputs["target"][inputs["target"] == ignore_index] += 1
    inputs["target"][torch.randperm(TOKENS)[counted:]] = ignore_index
    return inputs


@pytest.mark.parametrize(
    "counted, rows, options",
    [
        (270, 384, {}),
        (100, 1024, {}),
        (130, 120, {}),  # No chunk starts at a multiple of a step of K.
        *slow((0, 384, {"reduction": "sum"}), (256, 128, {"label_smoothing": 0.1})),
        *slow((1, 384, {"ignore_index": 3}), (513, 640, {"reduction": "none"})),
        *slow((300, 1024, {"reduction": "none"}), (300, 384, {"frozen": ["input"]})),
    ],
)
def test_chunks_that_are_partly_or_wholly_skipped(counted, rows, options):
    inputs = masked(counted, options.get("ignore_index", -100))
    grad = torch.randn(TOKENS) if options.get("reduction") == "none" else 1.0
    assert_right(loss_of(), inputs, grad, max_scratch=scratch_for(rows, inputs), **options)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["pointer", "pointer split", "tma", "tma split", "tma tail"])
def test_each_path_of_the_gradients(path):
    inputs = masked(200)
    with forced_gradients(load(LOSS), path):
        assert_right(loss_of(), inputs, max_scratch=scratch_for(640, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_the_other_dtypes(dtype):
    inputs = masked(300, dtype=dtype)
    assert_right(loss_of(ANY_DTYPE), inputs, max_scratch=scratch_for(384, inputs))


@pytest.mark.slow
def test_without_backward():
    inputs = masked(300)
    options = {"reduction": "none", "max_scratch": scratch_for(384, inputs), "frozen": inputs}
    assert_right(loss_of(f"{LOSS} --no-backward"), inputs, **options)


@pytest.mark.parametrize("rows", [384, *slow(1024)])
def test_a_skipped_token_reaches_no_product(rows):
    """In a product, its NaN would spread over the head's gradient."""
    inputs = masked(TOKENS)
    inputs["target"][200:] = -100
    options = {"max_scratch": scratch_for(rows, inputs)}
    inputs["input"][256:] = torch.nan
    assert all(x.isfinite().all() for x in step(loss_of(), inputs, **options).values())


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_mask_of_each_replay():
    inputs, grad = loss_inputs(3000, 4000, 256), torch.ones((), device=DEVICE)
    options, target = {"max_scratch": scratch_for(1024, inputs)}, inputs["target"].clone()
    step(loss_of(), inputs, grad, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step(loss_of(), inputs, grad, **options)
    for share in (0.7, 0.0, 0.99):
        inputs["target"].copy_(target.where(torch.rand(3000, device=DEVICE) >= share, -100))
        graph.replay()
        eager = assert_right(loss_of(), inputs, **options)
        assert torch.equal(captured["loss"], eager["loss"])
        assert torch.equal(captured["input"], eager["input"])
