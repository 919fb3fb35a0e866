"""An epilogue as a module holds it: the names of its inputs, and the calls of its two functions."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from kgen.codegen import endings
from kgen.codegen.product import Ending, Parameter, Step
from kgen.epilogue import Epilogue
from kgen.spec.variant import Spec

FAST = Parameter("FAST", "constant", value="_may_approximate(plan, dtype)")
_FUSED = Parameter("FUSED", "constant", value="fused")


@dataclass(frozen=True)
class Fused:
    spec: Spec
    epilogue: Epilogue

    @cached_property
    def inputs(self) -> dict[str, Parameter]:
        """By their names in the expression. A prefix keeps a user's apart from the module's own."""
        prefix = "" if self.spec.op.expression else "in_"
        return {
            each.name: Parameter(
                name=prefix + each.name,
                kind="number" if each.form == "scalar" else "read",
                form=each.form,
                label=each.name,
            )
            for each in self.epilogue.inputs
        }

    @property
    def keeps_pre(self) -> bool:
        """Whether a product also writes the epilogue's x, for the backward pass."""
        return self.epilogue.saved == "x" and self.spec.backward and self.spec.op.product

    def value(self, x: str, names: Mapping[str, str] = {}) -> str:
        """The call of `_epilogue`. `names` are of the inputs that are not under their own."""
        arguments = [x, *(names.get(key, each.name) for key, each in self.inputs.items())]
        if self.epilogue.approximates:
            arguments.append("FAST")
        return f"_epilogue({', '.join(arguments)})"

    def gradients(self, grad: str, x: str, result: str) -> str:
        """The call of `_epilogue_gradients`."""
        names = {"x": x, "result": result} | {key: each.name for key, each in self.inputs.items()}
        arguments = [grad, *(names[key] for key in self.epilogue.gradient_arguments)]
        if self.epilogue.gradients_approximate:
            arguments.append("FAST")
        return f"_epilogue_gradients({', '.join(arguments)})"

    def ending(self, switchable: bool) -> Ending:
        """If `switchable`, the same kernels also run without it, as a gradient's product does."""
        when = "FUSED" if switchable else ""
        parameters, steps, blocks = list(self.inputs.values()), [], {}
        for key, each in self.inputs.items():
            if each.kind == "read":
                blocks[key] = f"block_{each.name}"
                steps.append(Step(blocks[key], self._read(each), when))
        steps.append(Step("{block}", self.value("{block}", blocks), when))
        if switchable:
            parameters.append(_FUSED)
        if self.epilogue.approximates:
            parameters.append(FAST)
        before = endings.kept() if self.keeps_pre else Ending()
        return before + Ending(parameters, on_strip=steps)

    def _read(self, matrix: Parameter) -> str:
        return f'_read({matrix.name}, m, {{n}}, *{{block}}.shape, "{matrix.form}")'


def fused_of(spec: Spec) -> Fused | None:
    return Fused(spec, spec.epilogue) if spec.epilogue else None


def epilogue_ending(spec: Spec) -> Ending:
    """That of a product. With no epilogue, it is empty."""
    fused = fused_of(spec)
    return fused.ending(switchable=spec.op.serves_its_gradients) if fused else Ending()
