"""An epilogue: an expression's value and gradients, as lines of Triton."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from kgen.epilogue.gradients import GRAD, differentiate
from kgen.epilogue.graph import names_in
from kgen.epilogue.inputs import Input, parse_inputs
from kgen.epilogue.parse import parse
from kgen.epilogue.printing import Body, print_body
from kgen.epilogue.torch_text import print_in_torch


@dataclass(frozen=True)
class Epilogue:
    text: str  # Normalised: one line of ASCII, with no quote, backslash or `#`.
    inputs: tuple[Input, ...]
    saved: Literal["x", "result"] | None  # What the gradients read, besides inputs.
    reads: dict[str, frozenset[str]]  # What the gradient of x and of each tensor input reads.
    passes_through: frozenset[str]  # Those whose gradient is `grad` itself.
    value: Body
    gradients: Body

    @property
    def tensors(self) -> tuple[Input, ...]:
        return tuple(i for i in self.inputs if i.form != "scalar")

    @property
    def scalars(self) -> tuple[Input, ...]:
        return tuple(i for i in self.inputs if i.form == "scalar")

    @property
    def gradient_arguments(self) -> tuple[str, ...]:
        names = ("x", "result", *(i.name for i in self.inputs))
        return tuple(n for n in names if any(n in read for read in self.reads.values()))

    @property
    def approximates(self) -> bool:
        """Whether `_epilogue` takes FAST."""
        return self.value.approximates

    @property
    def gradients_approximate(self) -> bool:
        """Whether `_epilogue_gradients` takes FAST."""
        return self.gradients.approximates

    def in_torch(self, names: Mapping[str, str]) -> str:
        """One Python expression of torch ops, whose only global is `torch`.

        `names` gives the text to print for x or an input: an identifier, or a primary such as
        `y[:, None]`. Scalar inputs are Python floats there, and the others are tensors.
        """
        return print_in_torch(self.text, {i.name: i.form for i in self.inputs}, names)


def derive_epilogue(text: str, inputs: tuple[str, ...]) -> Epilogue:
    """Each input is NAME:FORM. Raises UsageError for all that is outside the language."""
    declared = parse_inputs(inputs)
    text, root = parse(text, declared)
    tensors = ("x", *(i.name for i in declared if i.form != "scalar"))

    saved: Literal["x", "result"] | None = None
    gradients = differentiate(root, tensors, from_result=False)
    if "x" in names_in(gradients.outputs.values()):
        # The result is usually kept by the next layer anyway, so saving it is free.
        cheaper = differentiate(root, tensors, from_result=True)
        needs_x = "x" in names_in(cheaper.outputs.values())
        saved, gradients = ("x", gradients) if needs_x else ("result", cheaper)

    outputs, taken = gradients.outputs, [i.name for i in declared]
    return Epilogue(
        text=text,
        inputs=declared,
        saved=saved,
        reads={name: names_in([node]) - {"grad"} for name, node in outputs.items()},
        passes_through=frozenset(name for name, node in outputs.items() if node is GRAD),
        value=print_body([root], taken, {}),
        gradients=print_body(list(outputs.values()), taken, gradients.terms),
    )
