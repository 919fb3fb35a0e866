"""The variables that a module passes from its public function down to its kernels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kgen.spec import BIAS_SHAPES, Spec


class Side(NamedTuple):
    """An input of the epilogue."""

    label: str  # What the user calls it.
    name: str  # What the module calls it: the same, unless that name is taken.
    form: str

    @property
    def renamed(self) -> bool:
        return self.name != self.label


class Target(NamedTuple):
    """A gradient that the gradient kernel writes."""

    name: str
    form: str
    block: str  # The kernel's unreduced block for it.


@dataclass(frozen=True)
class Variables:
    spec: Spec
    sides: Mapping[str, Side]  # By the names that the expression uses.

    @property
    def tensors(self) -> list[Side]:
        return [side for side in self.sides.values() if side.form != "scalar"]

    @property
    def scalars(self) -> list[Side]:
        return [side for side in self.sides.values() if side.form == "scalar"]

    @property
    def bias_forms(self) -> list[str]:
        """The forms that the module is fast for."""
        return [form for form in BIAS_SHAPES if self.spec.bias in (form, "any")]

    @property
    def bias_vectors(self) -> list[str]:
        return [form for form in ("column", "row") if form in self.bias_forms]

    @property
    def operands(self) -> list[str]:
        return ["a", "b"] if self.spec.op.product else ["x"]

    @property
    def reads(self) -> list[str]:
        """The tensors that are read once the product is summed."""
        return ["bias"] * bool(self.spec.bias) + [side.name for side in self.tensors]

    @property
    def writes(self) -> list[str]:
        return ["out", "pre"] if self.keeps_pre else ["out"]

    @property
    def numbers(self) -> list[str]:
        return ["alpha", "beta"] * self.spec.op.scaled + [side.name for side in self.scalars]

    @property
    def has_out_dtype(self) -> bool:
        return self.spec.op.product and not self.spec.op.gated

    @property
    def has_out(self) -> bool:
        return self.spec.op.product and not self.spec.op.weighted

    @property
    def switchable(self) -> bool:
        """Some of the module's products run without its epilogue."""
        spec = self.spec
        return bool(spec.epilogue and spec.op.product and (spec.backward or spec.op.gated))

    @property
    def keeps_pre(self) -> bool:
        """The forward pass also writes the epilogue's x, for the backward pass."""
        return self.spec.op.product and self.saved == "x"

    @property
    def saved(self) -> str | None:
        return self.spec.epilogue.saved if self.spec.epilogue and self.spec.backward else None

    @property
    def parameters(self) -> dict[str, str]:
        """The arguments of the forward op, with their types."""
        read_type = "Tensor | None" if self.spec.op.product else "Tensor"
        options = {
            "out_dtype": ("torch.dtype | None", self.has_out_dtype),
            "fused": ("bool", self.switchable),
            "keep": ("bool", self.keeps_pre),
        }
        return (
            dict.fromkeys(self.operands, "Tensor")
            | dict.fromkeys(self.reads, read_type)
            | dict.fromkeys(self.numbers, "float")
            | {name: kind for name, (kind, present) in options.items() if present}
        )

    def forward_call(self, **values: str) -> str:
        """Arguments for the forward op: each variable of its own name, but for `values`."""
        return ", ".join(values.get(name, name) for name in self.parameters)

    def plain_call(self, a: str, b: str) -> str:
        """Arguments for the forward op to compute alpha * (a @ b) and nothing else."""
        absent = dict.fromkeys([*self.reads, "out_dtype"], "None")
        zeros = {name: "0.0" for name in self.numbers if name != "alpha"}
        return self.forward_call(a=a, b=b, fused="False", keep="False", **absent, **zeros)

    @property
    def derives(self) -> bool:
        """The gradient kernel has a derivative to apply."""
        epilogue = self.spec.epilogue
        return bool(epilogue and epilogue.passes_through != epilogue.reads.keys())

    @property
    def blocks(self) -> dict[str, str]:
        """For x and each tensor input, the gradient kernel's block of its gradient."""
        names = {"x": "x"} | {key: s.name for key, s in self.sides.items() if s.form != "scalar"}
        return {key: f"{name}_block" if self.derives else "block" for key, name in names.items()}

    @property
    def targets(self) -> list[Target]:
        """A full gradient that equals the incoming one is not written again."""
        if not self.spec.backward:
            return []
        unchanged = self.spec.epilogue.passes_through if self.spec.epilogue else {"x"}
        sides = {"x": Side("x", "x", "full"), **self.sides}
        own = [
            Target(f"d_{sides[key].name}", sides[key].form, block)
            for key, block in self.blocks.items()
            if key not in unchanged or sides[key].form != "full"
        ]
        return own + [Target(f"{form}_sums", form, self.blocks["x"]) for form in self.bias_vectors]

    @property
    def summed_forms(self) -> list[str]:
        return [form for form in ("column", "row") if form in {t.form for t in self.targets}]

    @property
    def saved_name(self) -> str:
        return "result" if self.saved == "result" else "pre" if self.keeps_pre else "x"

    @property
    def derivative_inputs(self) -> list[Side]:
        """What the epilogue's gradients are computed from."""
        assert self.spec.epilogue is not None or not self.derives
        keys = self.spec.epilogue.gradient_arguments if self.spec.epilogue else ()
        return [self.sides.get(key, Side(key, self.saved_name, "full")) for key in keys]

    @property
    def saved_for(self) -> dict[str, list[str]]:
        """Each tensor that the derivative reads, and whose gradients read it."""
        epilogue = self.spec.epilogue
        if epilogue is None:
            return {}
        names = {"x": "x"} | {key: side.name for key, side in self.sides.items()}
        return {
            side.name: [names[owner] for owner, reads in epilogue.reads.items() if key in reads]
            for key, side in zip(epilogue.gradient_arguments, self.derivative_inputs, strict=True)
            if side.form != "scalar"
        }
