"""The shims of the loss and of the grouped ops plan what their calls ask Triton for."""

import itertools
from functools import partial

import pytest
import torch
from own_calls import experts, experts_of_gpt_oss, grouped_mm, loss
from shim_modules import emitted
from shim_probes import launched, planned

LOSS, GROUPED, EXPERTS = "linear_cross_entropy_bf16", "grouped_mm_bf16", "experts_bf16"
CALLS = {LOSS: loss, GROUPED: grouped_mm, EXPERTS: experts}
SHAPES = {LOSS: (200, 320, 256), GROUPED: (4, 200, 320, 256), EXPERTS: (4, 200, 320, 256)}
FP32, TOP = torch.float32, {"top": 2}
CHUNKS = {"max_scratch": 64 * 320 * 2}  # Of 64 tokens.


def each_size(call, shape, keywords, module):
    for sizes in itertools.product(*([x] if isinstance(x, int) else x for x in shape)):
        call(module, *sizes, **keywords)


def plan(apart, name, shape, **flags):
    return apart(planned, name, [shape], gpu="h100", backward=True, **flags)


def same(name, **both):
    """A case whose flags are named as the call's keywords are."""
    return name, both, both


CASES = {
    "loss": same(LOSS),
    "loss in chunks": same(LOSS, **CHUNKS),
    "smoothing": (LOSS, {"label_smoothing": True}, {"label_smoothing": 0.1}),
    "class weights": (LOSS, CHUNKS | {"class_weights": True}, CHUNKS | {"weight": torch.ones(320)}),
    "probabilities": same(LOSS, probabilities=True),
    "no bias": (LOSS, CHUNKS | {"no_bias": True}, CHUNKS | {"bias": False}),
    "frozen head": same(LOSS, frozen=["linear_weight", "linear_bias"]),
    "head alone": same(LOSS, frozen=["input"], **CHUNKS),
    "transposed head": same(LOSS, layout="NN"),
    "groups": same(GROUPED),
    "weights of (G, N, K)": same(GROUPED, layout="NT"),
    "groups to fp32": (GROUPED, {"out_dtype": "fp32"}, {"out_dtype": FP32}),
    "along K": same(GROUPED, layout="TN"),
    "along K, frozen mat_a": same(GROUPED, layout="TN", frozen=["mat_a"]),
    "along K, frozen mat_b": same(GROUPED, layout="TN", frozen=["mat_b"]),
    "experts": same(EXPERTS, **TOP),
    "top 1": same(EXPERTS, top=1),
    "int32": (EXPERTS, TOP | {"int32": True}, TOP | {"index": torch.int32}),
    "fp32 routing": (EXPERTS, TOP | {"fp32": "top_k_weights"}, TOP | {"weights": FP32}),
    "frozen experts": same(EXPERTS, frozen=["gate_up_weight", "down_weight"], **TOP),
    "frozen router": same(EXPERTS, frozen=["input", "top_k_weights"], **TOP),
}


def assert_exact(apart, path, name, shape, flags, keywords):
    wanted = apart(launched, path, partial(each_size, CALLS[name], shape, keywords))
    assert wanted and plan(apart, path, shape, **flags) == wanted


@pytest.mark.parametrize("case", CASES)
def test_flags_describe_the_call(apart, case):
    name, flags, keywords = CASES[case]
    assert_exact(apart, name, name, SHAPES[name], flags, keywords)


@pytest.mark.parametrize(
    "name, flags, ranks",
    [
        (EXPERTS, {}, {}),
        ("experts_lora_bf16", {"rank": 8}, {"gate_up": 8, "down": 8}),
        ("experts_lora_bf16", {"rank": 32, "given": ["down_lora"]}, {"down": 32}),
    ],
)
def test_flags_describe_a_call_of_gpt_oss(apart, name, flags, ranks):
    given = ["gate_up_bias", "down_bias", "limits", "interleaved", "transposed"]
    both = TOP | {"frozen": ["gate_up_weight", "down_weight"] if ranks else []}
    flags = flags | both | {"given": given + flags.get("given", [])}
    program = partial(each_size, experts_of_gpt_oss, SHAPES[EXPERTS], both | ranks)
    assert plan(apart, name, SHAPES[EXPERTS], **flags) == apart(launched, name, program)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["loss in chunks", "along K", "int32"])
def test_a_shared_shim_does_the_same(apart, case):
    name, flags, keywords = CASES[case]
    assert_exact(apart, emitted(name, shared=True), name, SHAPES[name], flags, keywords)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape", "flags"),
    [
        (LOSS, (range(1, 100), 320, 64), {"max_scratch": 32 * 320 * 2}),
        (LOSS, (range(1030, 1090), 320, 64), {"max_scratch": 512 * 320 * 2}),
        (LOSS, (200, range(250, 330), 64), CHUNKS),
        (GROUPED, (8, range(1, 600), 512, 128), {}),
        (GROUPED, (8, range(1, 300), 136, 72), {"layout": "TN"}),
        (GROUPED, (range(1, 80), 512, 128, 64), {}),
        (EXPERTS, (16, range(1, 200), 256, 128), {"top": 8}),
        (EXPERTS, (4, range(1, 200), 72, 40), {"top": 3}),
    ],
    ids=["chunks", "last chunks", "words", "rows", "along K", "groups", "top 8", "top 3"],
)
def test_samples_reach_what_every_size_does(apart, name, shape, flags):
    assert_exact(apart, name, name, shape, flags, flags)


@pytest.mark.slow
def test_a_range_of_tokens_with_a_step_is_covered(apart):
    """The last chunks of such a range have no one step, so more than is needed is planned."""
    shape, flags = (range(2048, 2300, 48), 320, 64), {"max_scratch": 256 * 320 * 2}
    wanted = apart(launched, LOSS, partial(each_size, loss, shape, flags))
    assert set() < wanted <= plan(apart, LOSS, shape, **flags)


@pytest.mark.slow
def test_chunks_that_hold_an_epilogues_slopes_are_covered(apart):
    shape, scratch = (range(60, 70), 320, 64), {"max_scratch": 32 * 320 * (10 + 4)}
    flags = scratch | {"dtype": "fp32", "label_smoothing": True}
    keywords = scratch | {"dtype": FP32, "label_smoothing": 0.1, "cap": 30.0}
    assert_exact(apart, "capped_loss", LOSS, shape, flags, keywords)


def deterministically(module):
    torch.use_deterministic_algorithms(True)
    try:
        loss(module, *SHAPES[LOSS], **CHUNKS)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_deterministic_loss_needs_no_flag(apart):
    assert (
        set() < apart(launched, LOSS, deterministically) < plan(apart, LOSS, SHAPES[LOSS], **CHUNKS)
    )


def log_probs(module):
    x, weight = (torch.zeros(rows, 256, dtype=torch.bfloat16) for rows in (200, 320))
    given = x.requires_grad_(), weight.requires_grad_(), torch.zeros(200, dtype=torch.int64)
    with torch.no_grad():
        module.linear_log_probs(*given, **CHUNKS)
    found = module.linear_log_probs(*given, **CHUNKS)
    (found.log_prob - found.entropy).mean().backward()


def test_log_probabilities_and_their_entropy(apart):
    name = "linear_log_probs_bf16"
    wanted = apart(launched, name, log_probs)
    assert wanted and set(wanted) <= set(plan(apart, name, SHAPES[LOSS], no_bias=True, **CHUNKS))
