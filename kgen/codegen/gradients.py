"""What the backward pass of a `Forward` saves, and what its gradient kernel writes."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kgen.codegen.endings import vector_forms
from kgen.codegen.forward import Forward, axes_of, schema_of
from kgen.codegen.product import Parameter, as_constants


class Target(NamedTuple):
    """A gradient that the gradient kernel writes."""

    name: str
    key: str  # Whose gradient it is, by its name in the expression.
    form: str
    block: str  # The kernel's block of it, before any sum.
    is_wanted: str  # A condition, in `_differentiate`.
    shape: str
    dtype: str


class Saved(NamedTuple):
    """A tensor that the backward pass reads."""

    name: str
    source: str  # What `_save` calls it.
    saved_for: list[str]  # The tensors whose gradients read it, unless all do.
    form: str = "full"
    is_optional: bool = False  # The gradient kernel may run without it.

    @property
    def value(self) -> str:
        """What `_save` saves for it."""
        if self.saved_for:
            return f"{self.source} if {_any_needed(self.saved_for)} else None"
        return self.source


def _any_needed(names: list[str]) -> str:
    return " or ".join(f"needs_{name}" for name in names)


@dataclass(frozen=True)
class Gradients:
    forward: Forward

    @property
    def derives(self) -> bool:
        """Whether the gradient kernel has a derivative to apply."""
        epilogue = self.forward.spec.epilogue
        return bool(epilogue and epilogue.passes_through != epilogue.reads.keys())

    @property
    def approximates(self) -> bool:
        epilogue = self.forward.spec.epilogue
        return bool(self.targets and epilogue and epilogue.gradients_approximate)

    @property
    def bias_vectors(self) -> list[str]:
        return vector_forms(self.forward.spec)

    @cached_property
    def targets(self) -> list[Target]:
        """A full gradient that equals the incoming one is not written again."""
        spec, found = self.forward.spec, []
        if not spec.backward:
            return []
        unchanged = spec.epilogue.passes_through if spec.epilogue else {"x"}
        for key, each in self._differentiable.items():
            if key not in unchanged or each.form != "full":
                is_wanted = _any_needed(self.forward.owners([key]))
                found.append(self._target(f"d_{each.name}", key, each.form, is_wanted))
        for form in self.bias_vectors:
            found.append(self._target(f"{form}_sums", "x", form, f"by_{form}"))
        return found

    @property
    def names(self) -> list[str]:
        return [target.name for target in self.targets]

    @property
    def sums(self) -> list[Target]:
        return [target for target in self.targets if target.form != "full"]

    @property
    def chooses(self) -> bool:
        """Whether the gradient kernel may run for only some of its targets."""
        return len(self.targets) > 1

    @property
    def unchanged(self) -> list[str]:
        """The gradients that are the incoming one, unless the gradient kernel writes them."""
        return [f"d_{each.name}" for each in self._differentiable.values()]

    @property
    def derived_blocks(self) -> list[str]:
        """What the kernel calls the epilogue's gradients, with _ for those that it drops."""
        blocks = [self._block(key) for key in self._differentiable]
        read = {target.block for target in self.targets}
        return [block if block in read else "_" for block in blocks]

    @property
    def x(self) -> str:
        """What the epilogue's x is saved as."""
        return "pre" if self.forward.keeps_pre else "x"

    @property
    def may_widen(self) -> bool:
        """Whether d_x may also be the gradient of a bias that is wider than the operands."""
        spec = self.forward.spec
        return "d_x" in self.names and bool(spec.bias) and spec.dtype != "fp32"

    # What the gradient kernel reads

    @cached_property
    def read(self) -> list[Saved]:
        forward, found = self.forward, []
        if forward.fused is None:
            return []
        epilogue = forward.fused.epilogue
        known = {"x": Parameter(self.x, "read"), "result": Parameter("result", "read")}
        known |= forward.fused.inputs
        sources = {"pre": "output[1]", "result": "output"}
        for key in epilogue.gradient_arguments:
            name, kind, form, *_ = known[key]
            if kind == "read":
                readers = forward.readers(key)
                saved_for = forward.owners(readers) if len(readers) < len(epilogue.reads) else []
                is_optional = any(target.key not in readers for target in self.targets)
                found.append(Saved(name, sources.get(name, name), saved_for, form, is_optional))
        return found

    @property
    def tensors(self) -> list[str]:
        return ["grad", *(saved.name for saved in self.read)]

    @property
    def numbers(self) -> list[str]:
        if (fused := self.forward.fused) is None:
            return []
        read = [fused.inputs.get(key) for key in fused.epilogue.gradient_arguments]
        return [each.name for each in read if each and each.kind == "number"]

    @property
    def options(self) -> dict[str, str]:
        """What its plan is made for, with their types in torch's schema."""
        # DTensor's cache of rules sees `wanted` only if a dtype comes before it.
        if self.chooses:
            return {"dtype": "ScalarType", "wanted": "bool[]"}
        return {"dtype": "ScalarType"} if "d_x" in self.names else {}

    @property
    def plan_options(self) -> dict[str, str]:
        """Each with its value in `_run_gradients`."""
        found = {name: name for name in self.options}
        if self.chooses:
            found["wanted"] = "tuple(wanted)"
        if self.sums:
            found["ordered"] = "ordered"
        return found

    @property
    def kernel_parameters(self) -> list[str]:
        constants = ["BM", "BN", "FAST"] if self.approximates else ["BM", "BN"]
        return [*self.tensors, *self.names, *self.numbers, "M", "N", *as_constants(constants)]

    @property
    def launch_arguments(self) -> list[str]:
        found = [f"{name}={name}" for name in self.tensors + self.names]
        found += [f'{name}=_Argument("{name}")' for name in self.numbers]
        if self.approximates:
            found.append("FAST=_may_approximate(plan, grad.dtype)")
        return found

    @property
    def condition(self) -> str:
        """When `_differentiate` runs the gradient kernel."""
        is_wanted = "any(wanted)" if self.chooses else self.targets[0].is_wanted
        if "fused" not in self.facts:
            return is_wanted
        return f"fused and ({is_wanted})" if " " in is_wanted else f"fused and {is_wanted}"

    @property
    def call(self) -> str:
        tensors = ", ".join(self.tensors) if self.read else "grad,"
        options = ["x_dtype" if x == "dtype" and self.may_widen else x for x in self.options]
        return f"_gradients({', '.join([f'({tensors})', *self.numbers, *options])})"

    @property
    def arguments(self) -> dict[str, str]:
        tensors = {each.name: "Tensor?" if each.is_optional else "Tensor" for each in self.read}
        return {"grad": "Tensor"} | tensors | dict.fromkeys(self.numbers, "float") | self.options

    @property
    def schema(self) -> str:
        return schema_of(self.arguments, len(self.targets))

    @property
    def axes(self) -> str:
        op = self.forward.spec.op
        column = "B1N" if op.batched else "N"
        forms = {"full": op.result, "row": f"{op.result[:-1]}1", "column": column}
        return axes_of([op.result for _ in self.tensors], [forms[x.form] for x in self.targets])

    # What `_save` hands to `_differentiate`

    @property
    def saved(self) -> list[Saved]:
        operands = [
            Saved(each.name, each.name, list(each.saved_for))
            for each in self.forward.operands
            if each.saved_for is not None
        ]
        asked = [each.name for each in self.forward.ending.parameters if each.saved]
        return operands + [Saved(name, name, []) for name in asked] + self.read

    @property
    def facts(self) -> dict[str, str]:
        """Each with its value in `_save`."""
        forward = self.forward
        found = {"dtype": forward.dtype}
        if forward.quantises:
            found["in_8_bits"] = "in_8_bits"
        if self.bias_vectors:
            found["bias_shape"] = "() if bias is None else bias.shape"
        inputs = forward.fused.inputs.values() if forward.fused else ()
        unread = {each.name for each in inputs} - set(self.numbers)
        found |= {name: name for name in forward.numbers if name not in unread}
        if self.derives and forward.spec.op.serves_its_gradients:
            found["fused"] = "fused"
        return found

    @property
    def inputs_to_save(self) -> list[str]:
        """What `_save` calls each of the op's arguments, with _ for those that it ignores."""
        used = {self.forward.dtype_source, *self.facts, *(each.name for each in self.saved)}
        if self.bias_vectors:
            used.add("bias")
        return [name if name in used else "_" for name in self.forward.names]

    @property
    def needs_to_save(self) -> list[str]:
        """The same for whether each tensor needs a gradient. Empty if it has a use for none."""
        used = {name for saved in self.saved for name in saved.saved_for}
        if not used:
            return []
        return [f"needs_{name}" if name in used else "_" for name in self.forward.tensors]

    @property
    def needs(self) -> list[str]:
        """The same in `_differentiate`."""
        frozen = {operand.name for operand in self.forward.operands if not operand.is_trained}
        return ["_" if name in frozen else f"needs_{name}" for name in self.forward.tensors]

    @property
    def _differentiable(self) -> dict[str, Parameter]:
        inputs = self.forward.fused.inputs if self.forward.fused else {}
        tensors = {key: each for key, each in inputs.items() if each.kind == "read"}
        return {"x": Parameter("x", "read"), **tensors}

    def _block(self, key: str) -> str:
        return f"block_{self._differentiable[key].name}" if self.derives else "block"

    def _target(self, name: str, key: str, form: str, is_wanted: str) -> Target:
        shape = "grad.shape" if form == "full" else f'_vector_shape(grad.shape, "{form}")'
        if form == "column" and self.forward.spec.op.batched:
            shape = "(grad.shape[0], 1, grad.shape[-1])"
        dtype = "grad.dtype" if form == "full" else "torch.float32"
        if name == "d_x":
            dtype = "dtype"
        return Target(name, key, form, self._block(key), is_wanted, shape, dtype)
