"""`out=` that shares addresses with an argument, though not its storage."""

import pytest
import torch
from catalogue import BADDBMM, BMM, FULL, MM, ROW
from paths import forced, inputs_for
from subject import Subject
from support import slow


def placed(memory, start, like):
    """A tensor in `memory` with a storage of its own, as another library would hand over."""
    return torch.from_dlpack(memory[start : start + like.numel()].view(like.shape))


@pytest.mark.parametrize("where", ["just after", *slow("just before")])
@pytest.mark.parametrize(
    "command, name",
    [
        (MM, "input"),
        *slow((MM, "mat2"), (ROW, "input"), (FULL, "input"), (BMM, "input"), (BADDBMM, "batch2")),
    ],
)
def test_out_that_overlaps_an_argument(command, name, where):
    subject = Subject(command)
    inputs = inputs_for(subject, "pointer")
    wanted = subject.by_torch(**inputs)
    memory = wanted.new_zeros(wanted.numel() + inputs[name].numel() + 16)
    argument_at, out_at = (0, 16) if where == "just after" else (16, 0)
    argument = placed(memory, argument_at, inputs[name]).copy_(inputs[name])
    out = placed(memory, out_at, wanted)
    with forced(subject.module, "pointer"):  # Several tiles, so that one could spoil the next.
        assert subject(**inputs | {name: argument}, out=out) is out
    subject.check_result(out, **inputs)


@pytest.mark.slow
def test_out_that_overlaps_only_the_far_end_of_a_strided_operand():
    subject = Subject(MM)
    inputs = inputs_for(subject, "pointer")
    wanted, (m, k) = subject.by_torch(**inputs), inputs["input"].shape
    memory = wanted.new_zeros(4 * m * k + wanted.numel())
    operand = memory[: 4 * m * k].view(m, 4 * k)[:, :k].copy_(inputs["input"])
    out = placed(memory, 3 * m * k, wanted)
    with forced(subject.module, "pointer"):
        subject(operand, inputs["mat2"], out=out)
    subject.check_result(out, **inputs)


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [False, True])
def test_out_at_the_address_of_the_bias(transposed):
    subject = Subject(FULL)
    inputs = subject.inputs(80, 80)
    bias = inputs["input"].clone()
    out = torch.from_dlpack(bias.T if transposed else bias)
    with forced(subject.module, "pointer"):
        subject(**inputs | {"input": bias}, out=out)
    subject.check_result(out, **inputs)


@pytest.mark.slow
def test_overlap_is_looked_for_on_every_call():
    subject = Subject(MM)
    inputs = inputs_for(subject, "pointer")
    wanted = subject.by_torch(**inputs)
    memory = wanted.new_zeros(2 * wanted.numel())
    with forced(subject.module, "pointer"):
        for out_at in wanted.numel(), 16:  # The same layouts, and so the same plan.
            operand = placed(memory, 0, inputs["input"]).copy_(inputs["input"])
            out = subject(operand, inputs["mat2"], out=placed(memory, out_at, wanted))
            subject.check_result(out, **inputs)
