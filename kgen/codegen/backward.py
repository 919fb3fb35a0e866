"""What a module's backward pass saves, and what its gradient kernel writes."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kgen.codegen.variables import Side, Variables, equation


class Target(NamedTuple):
    """A gradient that the gradient kernel writes."""

    name: str
    key: str  # Whose gradient it is, by its name in the expression.
    form: str
    block: str  # The kernel's block of it, before any sum.
    owners: list[str]  # The op's tensors that want it. None do for a bias's sums: its shape does.


class Saved(NamedTuple):
    """A tensor that the derivative reads."""

    name: str
    form: str
    readers: list[str]  # The op's tensors whose gradients read it, unless all do.
    optional: bool  # The gradient kernel may run without it.


@dataclass(frozen=True)
class Backward:
    v: Variables

    @property
    def tensors(self) -> list[str]:
        """The op's inputs that may need a gradient."""
        return self.v.tensor_parameters

    @property
    def derives(self) -> bool:
        """The gradient kernel has a derivative to apply."""
        epilogue = self.v.spec.epilogue
        return bool(epilogue and epilogue.passes_through != epilogue.reads.keys())

    @property
    def approximates(self) -> bool:
        epilogue = self.v.spec.epilogue
        return bool(self.targets and epilogue and epilogue.gradients_approximate)

    @cached_property
    def targets(self) -> list[Target]:
        """A full gradient that equals the incoming one is not written again."""
        v, blocks = self.v, self._blocks
        if not v.spec.backward:
            return []
        unchanged = v.spec.epilogue.passes_through if v.spec.epilogue else {"x"}
        own = [
            Target(f"d_{side.name}", key, side.form, blocks[key], v.owners([key]))
            for key, side in self._differentiable.items()
            if key not in unchanged or side.form != "full"
        ]
        return own + [Target(f"{form}_sums", "x", form, blocks["x"], []) for form in v.bias_vectors]

    @property
    def sums(self) -> list[Target]:
        return [target for target in self.targets if target.form != "full"]

    @property
    def names(self) -> list[str]:
        return [target.name for target in self.targets]

    @property
    def derived_blocks(self) -> list[str]:
        """What the kernel calls the epilogue's gradients: `_` for those that no target reads."""
        read = {target.block for target in self.targets}
        return [block if block in read else "_" for block in self._blocks.values()]

    @property
    def arguments(self) -> list[Side]:
        """What the epilogue's gradients are computed from."""
        epilogue = self.v.spec.epilogue
        x_name = "pre" if self.v.keeps_pre else "x"
        own = {"x": Side("x", x_name, "full"), "result": Side("result", "result", "full")}
        known = own | dict(self.v.sides)
        return [known[key] for key in epilogue.gradient_arguments] if epilogue else []

    @property
    def scalars(self) -> list[str]:
        return [side.name for side in self.arguments if side.form == "scalar"]

    @cached_property
    def saved(self) -> list[Saved]:
        epilogue = self.v.spec.epilogue
        if epilogue is None:
            return []
        found = []
        for key, (_, name, form) in zip(epilogue.gradient_arguments, self.arguments, strict=True):
            readers = self.v.readers(key)
            owners = [] if len(readers) == len(epilogue.reads) else self.v.owners(readers)
            optional = any(target.key not in readers for target in self.targets)
            if form != "scalar":
                found.append(Saved(name, form, owners, optional))
        return found

    @property
    def saved_names(self) -> list[str]:
        return [saved.name for saved in self.saved]

    @property
    def parameters(self) -> dict[str, str]:
        """The arguments of the gradient op, with their types in torch's schema."""
        return (
            {"grad": "Tensor"}
            | {saved.name: "Tensor?" if saved.optional else "Tensor" for saved in self.saved}
            | dict.fromkeys(self.scalars, "float")
            # DTensor's cache of rules sees `wanted` only if a dtype comes before it.
            | dict.fromkeys(["dtype"] * (self.chooses or "d_x" in self.names), "ScalarType")
            | dict.fromkeys(["wanted"] * self.chooses, "bool[]")
        )

    @property
    def chooses(self) -> bool:
        """The gradient kernel may run for only some of its targets."""
        return len(self.targets) > 1

    @property
    def axes(self) -> str:
        """The axes of the gradient op's tensors and results, for DTensor."""
        full = self.v.spec.op.result
        column = "B1N" if self.v.spec.op.batched else "N"
        forms = {"full": full, "row": f"{full[:-1]}1", "column": column}
        return equation([full] * (1 + len(self.saved)), [forms[x.form] for x in self.targets])

    @property
    def unpacked(self) -> list[str]:
        """What `_save` calls each of the forward op's arguments: `_` if it has no use for it."""
        v = self.v
        read = v.operands + self.saved_names + self.scalars + ["fused"] * self.derives
        read += ["scaling"] * v.spec.lora
        read += ["bias"] * bool(v.bias_vectors) + ["alpha", "beta"] * v.spec.op.scaled
        return [name if name in read else "_" for name in v.parameters]

    @property
    def may_widen(self) -> bool:
        """d_x may also be the gradient of a bias that is wider than the operands."""
        return "d_x" in self.names and bool(self.v.spec.bias) and self.v.spec.dtype != "fp32"

    @property
    def needs_to_save(self) -> list[str]:
        """The `needs_` variables that `_save` reads, with `_` for the rest; or none at all."""
        read = [name for saved in self.saved for name in saved.readers]
        if self.v.spec.op.product:
            read += [name for names in self.v.saved_operands.values() for name in names]
        return [f"needs_{name}" if name in read else "_" for name in self.tensors] if read else []

    @property
    def unchanged(self) -> list[str]:
        """The gradients that are the incoming one, unless the gradient kernel writes them."""
        return [f"d_{side.name}" for side in self._differentiable.values()]

    @property
    def _blocks(self) -> dict[str, str]:
        sides = self._differentiable.items()
        return {key: side.block if self.derives else "block" for key, side in sides}

    @property
    def _differentiable(self) -> dict[str, Side]:
        tensors = {key: side for key, side in self.v.sides.items() if side.form != "scalar"}
        return {"x": Side("x", "x", "full"), **tensors}
