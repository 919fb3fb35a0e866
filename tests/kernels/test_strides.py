"""Operands at any strides and addresses."""

import random

import pytest
import torch
from catalogue import BADDBMM, BMM, FP32, FULL, LINEAR_GELU, MM, MUL_RELU, ROW
from layouts import relaid, repeated
from subject import Subject
from support import ON_GPU

pytestmark = pytest.mark.filterwarnings("ignore:.*--bias")

LAYOUTS = [{"transposed": True}, {"step": 2}, {"pad": 1}, {"offset": 1}]


@pytest.mark.parametrize("name", ["input", "mat2"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_strided_operand(name, layout):
    subject = Subject(MM)
    inputs = subject.inputs()
    subject.check(**inputs)  # What the module keeps from this call must not serve the next.
    subject.check(**inputs | {name: relaid(inputs[name], **layout)})


@pytest.mark.parametrize(
    "command, name, dim",
    [(MM, "input", 0), (MM, "input", 1), (MM, "mat2", 0), (BMM, "input", 0), (BMM, "mat2", 0)],
)
def test_stride_of_zero(command, name, dim):
    subject = Subject(command)
    inputs = subject.inputs()
    subject.check(**inputs | {name: repeated(inputs[name], dim)})


def test_batch_that_is_not_outermost():
    subject = Subject(BMM)
    heads = {n: t.transpose(0, 1).contiguous().transpose(0, 1) for n, t in subject.inputs().items()}
    subject.check(**heads)


def test_lazily_negated_operand():
    subject = Subject(FP32)
    inputs = subject.inputs()
    negated = torch.complex(inputs["mat1"], inputs["mat1"]).conj().imag
    assert negated.is_neg()
    subject.check(**inputs | {"mat1": negated})


def random_layout(rng, tensor):
    if tensor.dim() == 0:
        return tensor
    if rng.random() < 0.1:
        return repeated(tensor, rng.randrange(tensor.dim()))
    pad, step, offset = (rng.choice(c) for c in ([0, 0, 1, 8], [1, 1, 1, 2], [0, 0, 1, 4, 8]))
    return relaid(tensor, transposed=rng.random() < 0.4, pad=pad, step=step, offset=offset)


# On a GPU nearly every case is a new kernel to compile.
@pytest.mark.parametrize("seed", range(8 if ON_GPU else 48))
def test_random_shapes_strides_and_offsets(seed):
    rng = random.Random(seed)
    commands = [MM, ROW, FULL, FP32, BMM, BADDBMM, LINEAR_GELU, MUL_RELU]
    subject = Subject(commands[seed % len(commands)])
    m, n, k = (rng.choice([rng.randint(1, 100), 8 * rng.randint(1, 17)]) for _ in range(3))
    bias = rng.choice([(), "row", "column", "full"]) if subject.op.scaled else None
    inputs = subject.inputs(m, n, k, batch=rng.randint(1, 3), bias=bias)
    scales = {"alpha": rng.uniform(-2, 2), "beta": rng.uniform(-2, 2)} if subject.op.scaled else {}
    subject.check(**{name: random_layout(rng, t) for name, t in inputs.items()}, **scales)
