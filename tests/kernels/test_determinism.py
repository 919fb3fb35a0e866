"""The same bits on every run, and under --batch-invariant whatever the other rows are."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from catalogue import BADDBMM, FP32, LINEAR_GELU, MM, MUL_RELU, ROW
from subject import Subject, gradients
from support import randn
from triton.runtime import interpreter

INVARIANT = ["linear --batch-invariant", "mm --dtype fp32 --batch-invariant"]


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def no_racing_atomics():
    """The interpreter's programs take turns, so a race there would not change any bits."""
    builder, addresses = interpreter.interpreter_builder, []
    add = builder.create_atomic_rmw

    def note(op, pointers, values, mask, *rest):
        addresses.extend(pointers.data[mask.data].tolist())
        return add(op, pointers, values, mask, *rest)

    with mock.patch.object(builder, "create_atomic_rmw", note):
        yield
    assert len(addresses) == len(set(addresses))


@pytest.mark.parametrize(
    "command, bias",
    [(ROW, "row"), (FP32, ()), (BADDBMM, "column"), (LINEAR_GELU, None), (MUL_RELU, None)],
    ids=str,
)
def test_ordered_sums_give_the_gradients(command, bias):
    subject = Subject(command)
    inputs = subject.inputs(72, 272, 16, bias=bias)  # Several blocks each way.
    inputs[subject.op.bias or "y"].requires_grad_()
    result = subject(**inputs)
    upstream = randn(*result.shape, dtype=result.dtype)
    gradients(result, upstream, inputs, retain_graph=True)  # Its plan must not be used again.
    with deterministic(), no_racing_atomics():
        found = gradients(result, upstream, inputs)
    subject.check_gradients(found, upstream, **inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("bias, m, n", [("column", 65544, 48), ("row", 40, 65536)])
def test_deterministic_backward_repeats_its_bits(bias, m, n):
    subject = Subject(FP32)  # A narrower result would round the differences away.
    inputs = subject.inputs(m, n, bias=bias)
    inputs["input"].requires_grad_()
    result = subject(**inputs)
    upstream = torch.randn_like(result)
    with deterministic():
        first, *others = (gradients(result, upstream, inputs, retain_graph=True) for _ in range(8))
    subject.check_gradients(first, upstream, **inputs)
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)


@pytest.mark.gpu
def test_forward_repeats_its_bits_over_a_long_sum():
    subject = Subject(MM)
    inputs = subject.inputs(128, 128, 32768) | {"out_dtype": torch.float32}
    first = subject(**inputs)
    assert all(torch.equal(subject(**inputs), first) for _ in range(20))


@pytest.mark.parametrize("command", INVARIANT)
def test_batch_invariant_module_is_right(command):
    subject = Subject(command)
    subject.check_training(**subject.inputs(requires_grad=True))
    subject.check(**subject.inputs(2, 16, 2048))


@pytest.mark.gpu
@pytest.mark.parametrize("n, k", [(256, 8192), (2048, 1024)])
@pytest.mark.parametrize("command", INVARIANT)
def test_row_has_the_same_bits_among_any_others(command, n, k):
    subject = Subject(command)
    inputs = subject.inputs(4099, n, k) | {"out_dtype": torch.float32}  # Shows every bit.
    whole = subject(**inputs)
    subject.check_result(whole.to(subject.dtype), **inputs | {"out_dtype": None})
    for m in (1, 3, 17, 65, 130, 515, 2051):
        for rows in slice(m), slice(-m, None):
            part = subject(**inputs | {"input": inputs["input"][rows]})
            assert torch.equal(part, whole[rows]), rows
