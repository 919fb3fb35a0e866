"""What an ending gives the op and the backward pass that are described round it."""

from dataclasses import replace

from kgen.codegen import endings
from kgen.codegen.forward import Forward, Operand
from kgen.codegen.fused import epilogue_ending
from kgen.codegen.gradients import Gradients
from kgen.codegen.product import HALF, Ending, Parameter, Product, change
from kgen.spec.flags import parse_command

MASK = Parameter("mask", "read", label="keep_where", saved=True)
MASKED = Ending([MASK], on_strip=[change("_masked", "mask", if_given="mask")])
ENDING = endings.scaled("alpha") + MASKED + endings.stored()


def forward_of(ending):
    operands = [Operand("a", "input", "MK", ("b",)), Operand("b", "mat2", "KN", ("a",))]
    return Forward(parse_command("mm"), operands, ending, "MN")


def test_endings_add_up_in_order_and_share_their_parameters():
    twice = ENDING + MASKED
    assert twice.variables == ["mask", "alpha"]
    assert [step.line("strip", "n") for step in twice.on_strip] == [
        "strip = _masked(strip, m, n, mask)",
        "_put(strip, m, n, out)",
        "strip = _masked(strip, m, n, mask)",
    ]


def test_only_matrices_are_picked_from_a_batch():
    product = Product("product", HALF, ENDING, "", is_batched=True)
    assert product.finish_arguments("out", "32") == [
        "_pick(out, z)",
        "_pick(mask, z)",
        "alpha",
        "32",
    ]


def test_its_parameters_become_arguments_of_the_op():
    forward = forward_of(ENDING)
    assert "Tensor b, Tensor? mask, float alpha, ScalarType? out_dtype" in forward.schema
    assert forward.call(forward.public()) == "_forward((input, mat2, keep_where), alpha, out_dtype)"
    assert forward.call(forward.plain(a="x", b="y")) == "_forward((x, y, None), 1.0, None)"


def test_a_saved_parameter_reaches_the_backward_pass():
    saved = [each.value for each in Gradients(forward_of(ENDING)).saved]
    assert saved == ["a if needs_b else None", "b if needs_a else None", "mask"]


def test_a_step_asks_for_its_matrix_as_the_kernel_holds_it():
    (step,) = MASKED.on_strip
    assert step.condition(is_batched=False) == "mask is not None"
    assert step.condition(is_batched=True) == "len(mask) > 1"


def test_an_epilogue_is_differentiated_for_each_tensor_that_is_read_before_it():
    spec = parse_command("mm --activation relu")
    forward = replace(forward_of(MASKED + epilogue_ending(spec)), spec=spec)
    assert Gradients(forward).condition == "fused and (needs_a or needs_b or needs_mask)"
    assert forward.promoting == []
