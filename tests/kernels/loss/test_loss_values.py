"""linear_cross_entropy gives torch's loss and gradients, with each option and on hard inputs."""

import pytest
import torch
from losses import (
    ANY_DTYPE,
    CAPPED,
    LOSS,
    TENSORS,
    assert_right,
    loss_inputs,
    loss_of,
    scratch_for,
    step,
)
from support import DEVICE, DTYPES, randn, slow

BF16, FP16, FP32 = DTYPES.values()
WARM = f'{ANY_DTYPE} --name warm --epilogue "x / t" --input t:scalar'
CHUNKS = pytest.mark.parametrize("rows", [32, 128], ids=["three chunks", "one chunk"])


def check(inputs, rows, command=None, **options):
    command = command or (LOSS if inputs["input"].dtype == BF16 else ANY_DTYPE)
    return assert_right(loss_of(command), inputs, max_scratch=scratch_for(rows, inputs), **options)


@CHUNKS
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [BF16, *slow(FP16, FP32)], ids=str)
def test_each_reduction(dtype, reduction, rows):
    inputs = loss_inputs(dtype=dtype)
    inputs["target"][::5] = -100
    grad = torch.randn(72) if reduction == "none" else 0.7
    check(inputs, rows, reduction=reduction, grad=grad)


@CHUNKS
@pytest.mark.parametrize("dtype", [BF16, *slow(FP16, FP32)], ids=str)
@pytest.mark.parametrize("smoothing", [0.1, *slow(1.0)])
def test_label_smoothing(smoothing, dtype, rows):
    inputs = loss_inputs(dtype=dtype)
    inputs["target"][::5] = -100
    check(inputs, rows, label_smoothing=smoothing)


@CHUNKS
@pytest.mark.parametrize(
    "dtype, smoothing", [(BF16, 0.0), *slow((BF16, 0.2), (FP16, 0.0), (FP32, 0.2))], ids=str
)
def test_a_soft_cap_adds_nothing_for_a_tiles_padding(dtype, smoothing, rows):
    inputs = loss_inputs(vocabulary=203, dtype=dtype, spread=4)
    inputs["linear_bias"] -= 6  # So that a padding's logit of 0 would be the largest.
    check(inputs, rows, CAPPED, cap=5.0, label_smoothing=smoothing)


@pytest.mark.slow
@CHUNKS
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_temperature(dtype, rows):
    inputs = loss_inputs(dtype=dtype, bias=False, spread=0.05)
    check(inputs, rows, WARM, t=0.01)


@CHUNKS
@pytest.mark.parametrize(
    "t, grad, options",
    [
        (5e-4, 1.0, {}),
        (1e-6, 1e-3, {"label_smoothing": 0.1}),
        *slow((5e-4, 0.5, {"reduction": "none"}), (1e3, 65536.0, {}), (-5e-4, 1.0, {})),
    ],
    ids=str,
)
def test_float16_holds_a_slope_of_any_size(t, grad, options, rows):
    inputs = loss_inputs(dtype=FP16, spread=2 * abs(t) ** 0.5)
    inputs["input"] *= abs(t) ** 0.5
    inputs["linear_bias"] *= abs(t)
    inputs["target"][::5] = -100
    found = check(inputs, rows, WARM, t=t, grad=grad, **options)
    assert all(x.isfinite().all() and x.any() for x in found.values())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_in_float16_a_slope_that_is_not_finite_spoils_only_its_token(value):
    inputs = loss_inputs(dtype=FP16)
    inputs["input"][3, 5] = value
    frozen = "linear_weight", "linear_bias"
    found = step(loss_of(CAPPED), inputs, frozen=frozen, cap=5.0, reduction="sum")["input"]
    inputs["input"][3, 5] = 0
    wanted = step(loss_of(CAPPED), inputs, frozen=frozen, cap=5.0, reduction="sum")["input"]
    torch.testing.assert_close(found[4:], wanted[4:])


def class_weights(vocabulary=300):
    """A tenth of them are 0."""
    return (torch.rand(vocabulary) * 3 - 0.3).clamp(min=0).to(DEVICE)


@CHUNKS
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("dtype", [BF16, *slow(FP16, FP32)], ids=str)
def test_class_weights(dtype, smoothing, reduction, rows):
    inputs = loss_inputs(dtype=dtype)
    inputs["target"][::5] = -100
    grad = torch.randn(72) if reduction == "none" else 0.7
    options = {"reduction": reduction, "label_smoothing": smoothing}
    check(inputs, rows, weight=class_weights(), grad=grad, **options)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("size", [1e-8, 1e8])
def test_class_weights_of_any_size_with_a_soft_cap(size, dtype):
    options = {"weight": class_weights() * size, "label_smoothing": 0.1, "ignore_index": 7}
    inputs = loss_inputs(dtype=dtype)
    inputs["target"][::5] = 7
    check(inputs, 32, CAPPED, cap=5.0, **options)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_class_weights_with_every_target_ignored(smoothing):
    inputs = loss_inputs()
    inputs["target"][:] = -100
    found = check(inputs, 32, weight=class_weights(), label_smoothing=smoothing)
    assert found.pop("loss").isnan() and not any(x.any() for x in found.values())


@pytest.mark.slow
def test_class_weights_without_backward():
    options = {"weight": class_weights(), "label_smoothing": 0.1, "frozen": TENSORS}
    check(loss_inputs(), 32, f"{LOSS} --no-backward", **options)


@CHUNKS
@pytest.mark.parametrize("dtype", [BF16, *slow(FP16, FP32)], ids=str)
@pytest.mark.parametrize("loss", [80, *slow(35, 400)])
def test_rows_with_a_large_loss_keep_their_gradient(loss, dtype, rows):
    inputs = loss_inputs(dtype=dtype)
    inputs["target"] = inputs["target"] % 100
    inputs["linear_bias"][:50] -= loss  # These targets are far below the rest,
    inputs["linear_bias"][250] += loss * (rows == 32)  # or one other word is far above.
    found = check(inputs, rows, reduction="none")
    assert found["loss"].max() > loss and found["input"].abs().amax(1).min() > 0


@pytest.mark.parametrize("offset", [-100, *slow(-39, 39, 100, 30000)])
def test_logits_that_are_all_far_from_zero(offset):
    inputs = loss_inputs()
    inputs["linear_bias"] += offset
    check(inputs, 32)


@pytest.mark.parametrize("spread", [30, *slow(1e-3, 1e4, 1e15)])
def test_logits_of_any_size(spread):
    inputs = loss_inputs(spread=spread)
    inputs["input"] *= torch.logspace(-2, 0, 72, device=DEVICE)[:, None]
    assert all(x.isfinite().all() for x in check(inputs, 32, reduction="none").values())


@pytest.mark.parametrize("dtype", [BF16, *slow(FP16)], ids=str)
def test_confident_rows_keep_their_small_gradient(dtype):
    inputs = loss_inputs(dtype=dtype, bias=False)
    inputs["input"] = inputs["linear_weight"][inputs["target"]] * 5
    assert check(inputs, 32, grad=1024.0)["loss"] < 0.05


@CHUNKS
def test_a_gradient_is_rounded_once_where_torchs_is(rows):
    """With a flat softmax, torch's gradient of the logits is exactly -1 at each target."""
    inputs = loss_inputs(64, 4000, 32, bias=False, spread=0.01)
    check(inputs, rows, reduction="sum")


@CHUNKS
@pytest.mark.parametrize("mask", [-torch.inf, *slow(-1e4, torch.finfo(BF16).min)])
def test_a_bias_that_masks_long_runs_of_the_vocabulary(mask, rows):
    inputs = loss_inputs(vocabulary=900)
    inputs["target"] = inputs["target"] % 20 + 600
    inputs["linear_bias"][:600] = inputs["linear_bias"][620:] = mask
    assert all(x.isfinite().all() for x in check(inputs, rows).values())


def test_a_masked_target_and_a_mask_of_all_but_the_target():
    inputs = loss_inputs(8)
    inputs["linear_bias"][:] = -torch.inf
    inputs["linear_bias"][7] = -200
    inputs["target"][:7] = 7
    assert check(inputs, 8, reduction="none")["loss"].tolist() == [0] * 7 + [torch.inf]


@CHUNKS
@pytest.mark.parametrize("reduction", ["mean", *slow("sum", "none")])
def test_with_every_target_ignored_the_gradients_are_zeros(reduction, rows):
    inputs = loss_inputs()
    inputs["target"][:] = -100
    found = check(inputs, rows, reduction=reduction)
    assert found.pop("loss").isnan().all() == (reduction == "mean")
    assert not any(x.any() for x in found.values())


def test_an_ignore_index_inside_the_vocabulary():
    inputs = loss_inputs()
    inputs["target"][::3] = 1
    check(inputs, 32, ignore_index=1)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_spoils_only_its_own_loss(value):
    inputs = loss_inputs()
    inputs["input"][3, 5] = value
    found = check(inputs, 32, reduction="none", frozen=("linear_weight", "linear_bias"))
    assert found["loss"].isnan().nonzero().tolist() == [[3]]


@CHUNKS
@pytest.mark.parametrize("dtype, scale", [(FP16, 65536.0), *slow((BF16, 1 / 3), (FP16, 1 / 7))])
def test_a_loss_that_is_scaled_before_backward(dtype, scale, rows):
    check(loss_inputs(dtype=dtype), rows, grad=scale)


@pytest.mark.parametrize(
    "m, n, k", [(1, 1, 1), (0, 70, 16), (9, 70, 0), *slow((1, 257, 64), (129, 127, 13))]
)
@pytest.mark.parametrize("reduction", ["sum", *slow("none")])
def test_odd_and_empty_sizes(m, n, k, reduction):
    check(loss_inputs(m, n, k), 8 if m < 16 else 64, reduction=reduction)


@CHUNKS
def test_a_vocabulary_of_two_words(rows):
    """The bias's gradient is then one number, and torch's error in one number bounds nothing."""
    check(loss_inputs(vocabulary=2), rows, frozen=["linear_bias"])


@CHUNKS
def test_leading_dimensions_and_any_strides(rows):
    inputs = loss_inputs()
    inputs["input"] = randn(3, 25, 48)[:, :-1]
    inputs["target"] = torch.randint(300, (50, 3)).to(DEVICE).T[:, 2::2]
    inputs["linear_weight"] = inputs["linear_weight"].T.contiguous().T
    inputs["linear_bias"] = randn(600)[::2]
    check(inputs, rows, reduction="none", grad=torch.randn(3, 24))


def test_targets_that_are_a_strided_slice():
    inputs = loss_inputs()
    inputs["target"] = torch.randint(300, (145,)).to(DEVICE)[1::2]
    check(inputs, 32)


def test_a_max_scratch_under_one_row_takes_eight_rows_at_a_time():
    inputs = loss_inputs(20, 70, 16)
    found, wanted = (step(loss_of(), inputs, max_scratch=n) for n in (1, scratch_for(8, inputs)))
    assert torch.equal(found["input"], wanted["input"])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("rows", [1024, 4096])
def test_a_real_head_with_an_odd_vocabulary(rows, dtype):
    inputs = loss_inputs(2500, 50257, 768, dtype)
    inputs["target"][::7] = -100
    check(inputs, rows, grad=1024.0)


@pytest.mark.gpu
def test_a_real_head_with_a_soft_cap_and_smoothing():
    inputs = loss_inputs(2048, 32000, 512, spread=10)
    for smoothing in (0.0, 0.1):
        check(inputs, 1024, CAPPED, cap=30.0, label_smoothing=smoothing)


@pytest.mark.gpu
def test_a_real_head_with_class_weights_and_with_a_low_temperature_in_float16():
    inputs = loss_inputs(2048, 32000, 512)
    check(inputs, 1024, weight=class_weights(32000), label_smoothing=0.1)
    inputs = loss_inputs(2048, 32000, 512, FP16, bias=False, spread=0.05)
    inputs["input"] *= 0.02
    check(inputs, 1024, WARM, t=5e-4)
