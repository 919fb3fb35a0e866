"""The variables that a module passes from its public function down to its kernels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kgen.spec.variant import BIAS_SHAPES, DTYPES, Spec


class Side(NamedTuple):
    """An input of the epilogue."""

    label: str  # What the user calls it.
    name: str  # What the module calls it: the same, unless that name is taken.
    form: str

    @property
    def renamed(self) -> bool:
        return self.name != self.label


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
    def ends(self) -> list[str]:
        """What a kernel needs to finish a tile."""
        return self.writes + self.reads + self.numbers

    @property
    def modes(self) -> list[str]:
        """The constants that say how a kernel finishes a tile."""
        fast = bool(self.spec.epilogue and self.spec.epilogue.approximates)
        return ["BIAS"] * bool(self.spec.bias) + ["FUSED"] * self.switchable + ["FAST"] * fast

    @property
    def checked(self) -> list[str]:
        return self.operands + self.reads + ["out_dtype"] * self.has_out_dtype

    @property
    def given_out(self) -> bool:
        """Some products write into a tensor that exists already."""
        return self.has_out or self.spec.op.gated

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
    def dtypes(self) -> list[str]:
        return [f"torch.{DTYPES[dtype]}" for dtype in self.spec.dtypes]

    @property
    def parameters(self) -> dict[str, str]:
        """The arguments of the forward op, with their types in torch's schema."""
        options = {
            "out_dtype": ("ScalarType?", self.has_out_dtype),
            "fused": ("bool", self.switchable),
            "keep": ("bool", self.keeps_pre),
        }
        return (
            dict.fromkeys(self.operands, "Tensor")
            | dict.fromkeys(self.reads, "Tensor?" if self.spec.op.product else "Tensor")
            | dict.fromkeys(self.numbers, "float")
            | {name: kind for name, (kind, present) in options.items() if present}
        )

    @property
    def plan_options(self) -> dict[str, str]:
        """What a plan depends on besides tensors, and how a call finds each."""
        options = {"reads_bias": "beta != 0"} if self.spec.op.scaled else {}
        names = [name for name in ("out_dtype", "fused", "keep") if name in self.parameters]
        return options | {name: name for name in names + ["tf32"] * ("fp32" in self.spec.dtypes)}

    @property
    def loads_full(self) -> bool:
        """A tile's end may read a value for each of its own."""
        return bool(self.spec.bias) or any(side.form == "full" for side in self.tensors)

    def owners(self, keys: list[str]) -> list[str]:
        """The op's tensors whose gradients need those of these names in the expression."""
        makers_of_x = self.operands + ["bias"] * bool(self.spec.bias)
        groups = (makers_of_x if key == "x" else [self.sides[key].name] for key in keys)
        return [name for group in groups for name in group]

    def readers(self, key: str) -> list[str]:
        """The names in the expression whose gradients read `key`."""
        reads = self.spec.epilogue.reads if self.spec.epilogue else {}
        return [name for name in reads if key in reads[name]]

    def user_call(self) -> str:
        """Arguments for the forward op, as the public function passes them."""
        floats = {name: f"_number({name})" for name in self.numbers}
        keep = f"_may_train({', '.join(self.owners(self.readers('x')))})"
        return self.forward_call(fused="True", keep=keep, **floats)

    def forward_call(self, **values: str) -> str:
        """Arguments for the forward op: each variable of its own name, but for `values`."""
        return ", ".join(values.get(name, name) for name in self.parameters)

    def plain_call(self, a: str, b: str) -> str:
        """Arguments for the forward op to compute alpha * (a @ b) and nothing else."""
        absent = dict.fromkeys([*self.reads, "out_dtype"], "None")
        zeros = {name: "0.0" for name in self.numbers if name != "alpha"}
        return self.forward_call(a=a, b=b, fused="False", keep="False", **absent, **zeros)
