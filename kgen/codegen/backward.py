"""What a module's backward pass saves, and what its gradient kernel writes."""

from dataclasses import dataclass
from typing import NamedTuple

from kgen.codegen.variables import Side, Variables


class Target(NamedTuple):
    """A gradient that the gradient kernel writes."""

    name: str
    key: str  # Whose gradient it is, by its name in the expression.
    form: str
    block: str  # The kernel's block of it, before any sum.
    wanted: str  # A condition on the `needs_` variables.

    @property
    def dim(self) -> int:
        """The dimension that a vector's gradient is summed along."""
        return -1 if self.form == "row" else -2


class Saved(NamedTuple):
    """A tensor that the derivative reads."""

    name: str
    form: str
    value: str  # Where the forward pass finds it.
    wanted: str | None  # A condition on the `needs_` variables, or None for always.
    optional: bool  # The gradient kernel may run without it.

    @property
    def kept(self) -> str:
        return f"{self.value} if {self.wanted} else None" if self.wanted else self.value


@dataclass(frozen=True)
class Backward:
    v: Variables

    @property
    def tensors(self) -> list[str]:
        """The op's inputs that may need a gradient."""
        return self.v.operands + self.v.reads

    @property
    def derives(self) -> bool:
        """The gradient kernel has a derivative to apply."""
        epilogue = self.v.spec.epilogue
        return bool(epilogue and epilogue.passes_through != epilogue.reads.keys())

    @property
    def approximates(self) -> bool:
        epilogue = self.v.spec.epilogue
        return bool(self.targets and epilogue and epilogue.gradients_approximate)

    @property
    def blocks(self) -> dict[str, str]:
        """The kernel's block of the gradient of x, and of each tensor input."""
        return {
            key: f"{side.name}_block" if self.derives else "block"
            for key, side in self._differentiable.items()
        }

    @property
    def targets(self) -> list[Target]:
        """A full gradient that equals the incoming one is not written again."""
        spec = self.v.spec
        if not spec.backward:
            return []
        unchanged = spec.epilogue.passes_through if spec.epilogue else {"x"}
        own = [
            Target(f"d_{side.name}", key, side.form, self.blocks[key], self._wanted([key]))
            for key, side in self._differentiable.items()
            if key not in unchanged or side.form != "full"
        ]
        return own + [
            Target(f"{form}_sums", "x", form, self.blocks["x"], f"by_{form}")
            for form in self.v.bias_vectors
        ]

    @property
    def optional(self) -> list[Target]:
        """The targets that may be unwanted when the gradient kernel runs."""
        if len(self.targets) == 1:
            return []
        only_x = all(target.key == "x" for target in self.targets)
        return [target for target in self.targets if not (only_x and target.name == "d_x")]

    @property
    def derived_blocks(self) -> list[str]:
        """`blocks`, with `_` for those that no target reads."""
        read = {target.block for target in self.targets}
        return [block if block in read else "_" for block in self.blocks.values()]

    @property
    def names(self) -> list[str]:
        return [target.name for target in self.targets]

    @property
    def summed_forms(self) -> list[str]:
        return sorted({target.form for target in self.targets} - {"full"})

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

    @property
    def saved(self) -> list[Saved]:
        epilogue = self.v.spec.epilogue
        if epilogue is None:
            return []
        values = {"result": "output"} | ({"pre": "output[1]"} if self.v.keeps_pre else {})
        found = []
        for key, (_, name, form) in zip(epilogue.gradient_arguments, self.arguments, strict=True):
            readers = self.v.readers(key)
            wanted = None if len(readers) == len(epilogue.reads) else self._wanted(readers)
            optional = any(target.key not in readers for target in self.targets)
            if form != "scalar":
                found.append(Saved(name, form, values.get(name, name), wanted, optional))
        return found

    @property
    def parameters(self) -> dict[str, str]:
        """The arguments of the gradient op, with their types in torch's schema."""
        dtype_varies = self.may_widen or ("d_x" in self.names and self.dtype == "dtype")
        return (
            {"grad": "Tensor"}
            | {saved.name: "Tensor?" if saved.optional else "Tensor" for saved in self.saved}
            | dict.fromkeys(self.scalars, "float")
            | ({"dtype": "ScalarType"} if dtype_varies else {})
            | ({"wanted": "bool[]"} if self.optional else {})
        )

    @property
    def may_widen(self) -> bool:
        """d_x may also be the gradient of a bias that is wider than the operands."""
        return "d_x" in self.names and bool(self.v.spec.bias) and self.v.spec.dtype != "fp32"

    @property
    def dtype(self) -> str:
        """The operands' dtype, which the gradient of a float32 result is rounded to."""
        dtypes = self.v.dtypes
        return dtypes[0] if len(dtypes) == 1 else "dtype"

    @property
    def saves_dtype(self) -> bool:
        return self.dtype == "dtype" and (self.v.spec.op.product or "dtype" in self.parameters)

    @property
    def unpacked(self) -> list[str]:
        """What `_save` calls each of the forward op's arguments."""
        v = self.v
        remembered = ["alpha", "beta"] * v.spec.op.scaled + ["fused"] * self.derives
        read = [saved.value for saved in self.saved] + self.scalars
        read += ["bias"] * bool(v.bias_vectors)
        read += v.operands if v.spec.op.product or self.saves_dtype else []
        return [
            f"ctx.{name}" if name in remembered else name if name in read else "_"
            for name in v.parameters
        ]

    @property
    def needs_to_save(self) -> list[str]:
        """The `needs_` variables that `_save` reads, with `_` for the rest; or none at all."""
        read = " ".join(saved.wanted or "" for saved in self.saved).split()
        read += ["needs_a", "needs_b"] * self.v.spec.op.product
        names = [f"needs_{name}" for name in self.tensors]
        return [name if name in read else "_" for name in names] if read else []

    @property
    def unchanged(self) -> list[str]:
        """The gradients that are the incoming one, unless the gradient kernel writes them."""
        names = [f"d_{side.name}" for side in self._sides]
        switched = ["d_x"] * self.v.switchable
        return [name for name in names if name not in self.names or name in switched]

    @property
    def condition(self) -> str | None:
        """When `_backward` runs the gradient kernel, if not always."""
        conditions = ["ctx.fused"] * (self.v.switchable and self.derives)
        if not {f"d_{side.name}" for side in self._sides} <= {*self.names}:
            always = (target.wanted for target in self.targets if target not in self.optional)
            wanted = next(always, "any(wanted)")
            conditions.append(f"({wanted})" if conditions and " " in wanted else wanted)
        return " and ".join(conditions) or None

    @property
    def call(self) -> str:
        """Arguments for the gradient op, as `_backward` passes them."""
        dtype = "dtype" if self.may_widen else "ctx.dtype"
        return ", ".join(dtype if name == "dtype" else name for name in self.parameters)

    @property
    def results(self) -> list[str]:
        """What `_backward` returns for each of the forward op's arguments."""
        settled = ("a", "b", "bias") if self.v.spec.op.product else ()
        gradients = [
            f"d_{name}" if name in settled else f"d_{name} if needs_{name} else None"
            for name in self.tensors
        ]
        return gradients + ["None"] * (len(self.v.parameters) - len(gradients))

    @property
    def _sides(self) -> list[Side]:
        return list(self._differentiable.values())

    @property
    def _differentiable(self) -> dict[str, Side]:
        tensors = {key: side for key, side in self.v.sides.items() if side.form != "scalar"}
        return {"x": Side("x", "x", "full"), **tensors}

    def _wanted(self, keys: list[str]) -> str:
        return " or ".join(f"needs_{name}" for name in self.v.owners(keys))
