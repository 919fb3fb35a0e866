"""Each path, for each op, bias form and activation that can take it."""

import pytest
import torch
from catalogue import BADDBMM, BMM, CAPPED, COLUMN, FP32, FULL, LINEAR_GELU, MM, ROW, SWIGLU
from layouts import relaid, repeated
from paths import HALF_PATHS, forced, inputs_for, paths_of
from subject import Subject
from support import DTYPES, randn

from kgen.spec.flags import parse_command

# Each op, bias form and activation, and the planes both plain and with an activation.
COMMANDS = [MM, ROW, COLUMN, FULL, FP32, BMM, BADDBMM, LINEAR_GELU, SWIGLU, CAPPED]
COMMANDS += [
    "addmm --bias row --dtype bf16 --activation relu",
    "baddbmm --bias row --dtype fp16 --activation gelu",
    "baddbmm --bias row --dtype fp32 --activation silu",
]
TAILS = [(command, "tma tail") for command in (ROW, FULL, BADDBMM, LINEAR_GELU, SWIGLU)]
TAILS += [(COLUMN, "tma tail"), (BMM, "pointer tail"), (FP32, "planes tail")]


def on_every_path(commands):
    dtypes = {command: DTYPES[parse_command(command).dtypes[0]] for command in commands}
    return [(command, path) for command in commands for path in paths_of(dtypes[command])]


@pytest.mark.parametrize("command, path", on_every_path(COMMANDS) + TAILS)
def test_path_is_right_and_spreads_inf_and_nan_as_torch_does(command, path):
    subject = Subject(command)
    inputs = inputs_for(subject, path)
    a, b = inputs[subject.op.operands[0]], inputs[subject.op.operands[-1]]
    a[..., 2, 0], b[..., 0, 0] = torch.nan, torch.nan  # Where a read past an edge would land.
    if subject.expression == "x":  # torch's CPU and GPU disagree on some activations of inf.
        a[..., 5, 0], a[..., -1, -1], b[..., -1, 7] = torch.inf, -torch.inf, torch.inf
    scales = {"alpha": -1.5, "beta": 0.75} if subject.op.scaled else {}
    with forced(subject.module, path):
        subject.check(**inputs, **scales)


@pytest.mark.parametrize("command, path", on_every_path([ROW, FP32]))
def test_alpha_of_zero_hides_a_nan_in_an_operand(command, path):
    subject = Subject(command)
    inputs = inputs_for(subject, path)
    inputs["mat1"][::7, 3] = torch.nan
    with forced(subject.module, path):
        result = subject(**inputs, alpha=0, beta=2)
    assert torch.equal(result, 2 * inputs["input"].expand_as(result))


@pytest.mark.parametrize("form", ["row", "full"])
@pytest.mark.parametrize(
    "command, path", [(BADDBMM, "tma split"), (BADDBMM, "copied"), (FP32, "planes split")]
)
def test_module_for_any_bias(command, path, form):
    subject = Subject(command)
    with forced(subject.module, path):
        subject.check(**inputs_for(subject, path, bias=form), beta=-2)


@pytest.mark.parametrize(
    "command, path",
    [(MM, "tma split"), (MM, "copied"), (LINEAR_GELU, "tma split"), (FP32, "planes")],
)
def test_gradients_take_the_path_with_transposed_operands(command, path):
    subject = Subject(command)
    with forced(subject.module, path):
        subject.check_training(**inputs_for(subject, path, requires_grad=True))


@pytest.mark.parametrize(
    "command, path", [(MM, "tma"), (BADDBMM, "tma"), (BADDBMM, "copied"), (BADDBMM, "planes")]
)
def test_both_operands_transposed(command, path):
    subject = Subject(command)
    inputs = inputs_for(subject, path, dtype=torch.float32 if path == "planes" else None)
    for name in subject.op.operands:
        inputs[name] = relaid(inputs[name], transposed=True, pad=8)
    with forced(subject.module, path):
        subject.check(**inputs)


@pytest.mark.parametrize("layout", [{"offset": 1}, {"pad": 4}, {"step": 2}], ids=str)
def test_tma_reads_no_operand_that_it_cannot(layout):
    subject = Subject(MM)
    inputs = inputs_for(subject, "tma")
    with forced(subject.module, "copied"):
        subject.check(**inputs)
        subject.check(**inputs | {"input": relaid(inputs["input"], **layout)})


def test_tma_with_one_operand_and_bias_for_the_whole_batch():
    subject = Subject(BADDBMM)
    inputs = inputs_for(subject, "tma", bias="full")
    with forced(subject.module, "tma"):
        subject.check(**inputs | {name: repeated(inputs[name], 0) for name in ("input", "batch2")})


@pytest.mark.parametrize("layout", [{"offset": 1}, {"transposed": True}], ids=str)
def test_tma_with_a_bias_that_it_cannot_read(layout):
    subject = Subject(FULL)
    inputs = inputs_for(subject, "tma")
    with forced(subject.module, "tma"):
        subject.check(**inputs | {"input": relaid(inputs["input"], **layout)})


@pytest.mark.parametrize(
    "path, start, n",
    [(path, 16, 80) for path in HALF_PATHS[:4]] + [("tma", 16, 77), ("tma", 3, 80)],
)
def test_only_the_slice_of_out_is_written(path, start, n):
    subject = Subject(ROW)
    inputs = inputs_for(subject, path)
    inputs["mat2"] = inputs["mat2"][:, :n]
    wide = randn(200, 160)
    expected, inside = wide.clone(), (slice(8, 8 + len(inputs["mat1"])), slice(start, start + n))
    with forced(subject.module, path):
        subject(**inputs, out=wide[inside])
    subject.check_result(wide[inside], **inputs)
    expected[inside] = wide[inside]
    assert torch.equal(wide, expected)


@pytest.mark.parametrize(
    "command, path", [(FULL, "tma split"), (FULL, "pointer split"), (FP32, "planes split")]
)
def test_out_that_is_the_bias_gets_it_once(command, path):
    subject = Subject(command)
    inputs = inputs_for(subject, path, bias="full")
    bias = inputs["input"].clone()
    with forced(subject.module, path):
        subject(**inputs | {"input": bias}, out=bias)
    subject.check_result(bias, **inputs)


def test_tile_whose_height_is_no_power_of_two():
    subject = Subject(ROW)
    with forced(subject.module, "tma split", m=192):
        subject.check(**subject.inputs(2 * 192 + 72, 80))


def test_more_rows_of_tiles_than_one_band():
    subject = Subject(MM)
    with forced(subject.module, "tma"):
        subject.check(**subject.inputs(18 * 64 + 8, 80, 16))
