"""An epilogue's inputs broadcast as in torch, whatever the number of dimensions."""

import re

import pytest
from catalogue import CAPPED, GATE, LINEAR
from paths import launches
from subject import K, N, Subject
from support import randn, slow

VECTORS = '--name vectors --epilogue "x * r + c" --input r:row --input c:column'
POINTWISE, FUSED_LINEAR, FUSED_BMM = (f"{op} {VECTORS}" for op in ("pointwise", "linear", "bmm"))


def inputs_with(subject, leading, **shapes):
    """The result is (*leading, N)."""
    shapes[subject.op.operands[0]] = (*leading, K if subject.op.product else N)
    given = {name: randn(*shape, requires_grad=True) for name, shape in shapes.items()}
    return subject.inputs(batch=leading[0], requires_grad=True) | given


@pytest.mark.parametrize(
    "leading, row, column",
    [
        ((8,), (8, 1), (1, N)),
        ((8,), (1, 1), (1, 1)),
        ((3, 8), (3, 8, 1), (1, N)),
        ((3, 8), (8, 1), (1, 1, N)),
        ((3, 8), (3, 1, 1), ()),
        ((2, 3, 4), (3, 1, 1), (1, 1, N)),
    ],
    ids=str,
)
@pytest.mark.parametrize("command", [POINTWISE, *slow(FUSED_LINEAR)])
def test_vectors(command, leading, row, column):
    subject = Subject(command)
    subject.check_training(**inputs_with(subject, leading, r=row, c=column))


@pytest.mark.parametrize(
    "command, shapes",
    [
        (GATE, {"scale": (1, N), "y": (3, 1, N)}),
        *slow((CAPPED, {"bias": (1, N), "skip": (1, 1, N)})),
        *slow((FUSED_BMM, {"r": (8, 1), "c": (1, N)})),
    ],
    ids=["gate", "capped", "bmm"],
)
def test_other_ops_and_arguments(command, shapes):
    subject = Subject(command)
    subject.check_training(**inputs_with(subject, (3, 8), **shapes))


@pytest.mark.parametrize(
    "name, shape",
    [
        ("c", (N + 1,)),
        ("c", (1, N + 1)),
        ("c", (3, 8, N)),
        ("c", (1, 1, 1, N)),
        ("r", (24, 1)),  # It would fit the rows once they are folded.
        ("r", (8, N)),
    ],
    ids=str,
)
@pytest.mark.parametrize("command", [POINTWISE, *slow(FUSED_LINEAR)])
def test_refusal_names_the_shape_that_was_passed(command, name, shape):
    subject = Subject(command)
    inputs = inputs_with(subject, (3, 8), **{"r": (3, 8, 1), "c": (N,), name: shape})
    with launches(subject.module) as launched, pytest.raises(RuntimeError) as refusal:
        subject(**inputs)
    assert not launched
    message = str(refusal.value)
    assert re.search(rf"\b{name}\b", message)
    assert str(shape) in message
    assert "24" not in message.replace(str(shape), ""), message


def test_refusal_of_a_bias_names_the_shapes_that_were_passed():
    subject = Subject(LINEAR)
    with pytest.raises(RuntimeError, match=rf"bias .*\(3, 8, {N}\).*\({N + 1},\)"):
        subject(**inputs_with(subject, (3, 8), bias=(N + 1,)))
