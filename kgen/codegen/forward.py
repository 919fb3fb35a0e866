"""The torch op of a module that is one launch with an ending: its arguments, and calls of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kgen.codegen.fused import Fused, fused_of
from kgen.codegen.product import Ending
from kgen.spec.variant import Spec


class Operand(NamedTuple):
    """A tensor that the op takes for its K loop."""

    name: str
    public: str  # What the public function passes for it.
    axes: str  # For DTensor: as in einsum, with _ for one that must not be sharded.
    # It is saved if any of these operands needs a gradient, or always if they are ().
    saved_for: tuple[str, ...] | None = None
    is_trained: bool = True
    is_optional: bool = False  # A gradient's product goes without it.
    is_checked: bool = True  # By `_check`.
    is_planned: bool = True  # Whether a kernel reads it.


class Argument(NamedTuple):
    name: str
    type: str  # In torch's schema.
    public: str  # What the public function passes for it,
    plain: str  # and what a gradient's product does.


def axes_of(inputs: list[str], outputs: list[str]) -> str:
    """Of any number of leading dimensions, the last four get names and so may be sharded."""
    return " ".join([*inputs, "->", *outputs]).replace("*", "ABCM")


def schema_of(types: dict[str, str], results: int) -> str:
    declared = ", ".join(f"{kind} {name}" for name, kind in types.items())
    returned = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    return f"({declared}) -> {returned}"


@dataclass(frozen=True)
class Forward:
    spec: Spec
    operands: list[Operand]
    ending: Ending
    result_axes: str

    @cached_property
    def fused(self) -> Fused | None:
        return fused_of(self.spec)

    @property
    def keeps_pre(self) -> bool:
        """Whether the op has a second result: the epilogue's x."""
        return bool(self.fused and self.fused.keeps_pre)

    @property
    def quantises(self) -> bool:
        """Whether a call may ask for its wide operands to be multiplied in 8 bits."""
        return bool(self.spec.math) and not self.spec.op.takes_8_bits

    @property
    def dtype_source(self) -> str | None:
        """The operand that has the module's dtype. One in 8 bits has not."""
        return None if self.spec.op.takes_8_bits else self.operands[0].name

    @property
    def dtype(self) -> str:
        """An expression for that dtype."""
        return f"{self.dtype_source}.dtype" if self.dtype_source else "_DTYPES[0]"

    @property
    def reads(self) -> list[str]:
        """The tensors that its ending reads."""
        return self.ending.names("read")

    @property
    def tensors(self) -> list[str]:
        return [operand.name for operand in self.operands] + self.reads

    @property
    def numbers(self) -> list[str]:
        return self.ending.names("number")

    @property
    def options(self) -> list[str]:
        """The arguments that are neither tensors nor numbers."""
        return self.names[len(self.tensors) + len(self.numbers) :]

    @property
    def names(self) -> list[str]:
        return [argument.name for argument in self.arguments]

    @property
    def promoting(self) -> list[str]:
        """The tensors that may widen the result: those of a user's epilogue."""
        return [name for name in self._epilogue_reads if name in self.checked]

    @property
    def checked(self) -> list[str]:
        """The parameters of `_check`. A gate is the op's own, and needs none."""
        found = [operand.name for operand in self.operands if operand.is_checked]
        if not self.spec.op.gated:
            found += self.reads
        return [*found, "out_dtype"] if self.spec.op.product else found

    @property
    def results_given(self) -> list[str]:
        """The results that a caller of `_run` may have allocated."""
        if not self.spec.op.product:
            return []
        return ["out", "pre"] if self.keeps_pre and self.spec.weights else ["out"]

    @property
    def planned(self) -> list[str]:
        """The tensors whose layouts a plan is made for."""
        operands = [operand.name for operand in self.operands if operand.is_planned]
        return operands + self.reads + self.results_given

    @property
    def optional_in_plan(self) -> list[str]:
        """What a plan for a bare product has no tensor for."""
        operands = [each.name for each in self.operands if each.is_optional and each.is_planned]
        return operands + self.reads + self.ending.names("write")

    @property
    def plan_options(self) -> dict[str, str]:
        """The rest of what a plan is made for, each with its value in `_run`."""
        found = {"reads_bias": "beta != 0"} if "beta" in self.numbers else {}
        found |= {name: name for name in self.options}
        if self.spec.multiplies_float32:
            found["tf32"] = "tf32"
        return found

    @cached_property
    def arguments(self) -> list[Argument]:
        is_product = self.spec.op.product
        found = [
            Argument(each.name, "Tensor?" if each.is_optional else "Tensor", each.public, "None")
            for each in self.operands
        ]
        for each in self.ending.of_kind("read"):
            kind = "Tensor?" if is_product else "Tensor"
            found.append(Argument(each.name, kind, each.label, "None"))
        for each in self.ending.of_kind("number"):
            found.append(Argument(each.name, "float", each.label, "1.0"))
        # DTensor's cache of rules sees a bool only if an int or a dtype comes before it.
        if is_product:
            found.append(Argument("out_dtype", "ScalarType?", "out_dtype", "None"))
        if self.quantises:
            found.append(Argument("in_8_bits", "bool", "True", "False"))
        if self.fused and self.spec.op.serves_its_gradients:
            found.append(Argument("fused", "bool", "True", "False"))
        if self.keeps_pre:
            public = {argument.name: argument.public for argument in found}
            trained = ", ".join(public[name] for name in self.owners(self.readers("x")))
            found.append(Argument("keep", "bool", f"_may_train({trained})", "False"))
        return found

    @property
    def schema(self) -> str:
        types = {argument.name: argument.type for argument in self.arguments}
        return schema_of(types, results=2 if self.keeps_pre else 1)

    @property
    def axes(self) -> str:
        inputs = [operand.axes for operand in self.operands]
        inputs += [self.result_axes for _ in self.reads]
        results = [self.result_axes, self.result_axes] if self.keeps_pre else [self.result_axes]
        return axes_of(inputs, results)

    def public(self, **changes: str) -> list[str]:
        """The arguments as the public function passes them, but for `changes`."""
        return [changes.get(each.name, each.public) for each in self.arguments]

    @property
    def public_tensors(self) -> list[str]:
        return self.public()[: len(self.tensors)]

    @property
    def public_check(self) -> str:
        """The public function's call of `_check`."""
        public = dict(zip(self.names, self.public(), strict=True))
        return f"_check({', '.join(public[name] for name in self.checked)})"

    def plain(self, **changes: str) -> list[str]:
        """Those that turn the op into a product and nothing else, but for `changes`."""
        return [changes.get(each.name, each.plain) for each in self.arguments]

    def grouped(self, arguments: list[str]) -> str:
        """As an `_Op` takes them, with the tensors in a tuple."""
        count = len(self.tensors)
        tensors = ", ".join(arguments[:count]) if count > 1 else f"{arguments[0]},"
        return ", ".join([f"({tensors})", *arguments[count:]])

    def call(self, arguments: list[str]) -> str:
        """An expression for the op's first result."""
        call = f"_forward({self.grouped(arguments)})"
        return f"{call}[0]" if self.keeps_pre else call

    def readers(self, key: str) -> list[str]:
        """The names in the expression whose gradients read `key`."""
        reads = self.fused.epilogue.reads if self.fused else {}
        return [name for name in reads if key in reads[name]]

    def owners(self, keys: list[str]) -> list[str]:
        """The op's tensors whose gradients need those of these names in the expression."""
        found = []
        for key in keys:
            if self.fused and key in self.fused.inputs:
                found.append(self.fused.inputs[key].name)
                continue
            found += [operand.name for operand in self.operands if operand.is_trained]
            found += [name for name in self.reads if name not in self._epilogue_reads]
        return found

    @property
    def _epilogue_reads(self) -> list[str]:
        inputs = self.fused.inputs.values() if self.fused else ()
        return [each.name for each in inputs if each.kind == "read"]
