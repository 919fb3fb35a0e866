"""The variables that a module passes from its public function down to its kernels."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kgen.spec.variant import Spec


def equation(inputs: list[str], outputs: list[str]) -> str:
    """Of any number of leading dimensions, the last four get names and so may be sharded."""
    return " ".join([*inputs, "->", *outputs]).replace("*", "ABCM")


class Side(NamedTuple):
    """An input of the epilogue."""

    label: str  # What the user calls it.
    name: str  # What the module calls it: the same, unless that name is taken.
    form: str

    @property
    def block(self) -> str:
        """What a kernel calls its part of it."""
        return self.name if self.form == "scalar" else f"{self.name}_block"


@dataclass(frozen=True)
class Variables:
    spec: Spec
    sides: Mapping[str, Side]  # By the names that the expression uses.

    @property
    def tensors(self) -> list[Side]:
        return [side for side in self.sides.values() if side.form != "scalar"]

    @property
    def given_tensors(self) -> list[Side]:
        """Those that the caller passes. A gate is the op's own."""
        return [] if self.spec.op.gated else self.tensors

    @property
    def scalars(self) -> list[Side]:
        return [side for side in self.sides.values() if side.form == "scalar"]

    @property
    def bias_vectors(self) -> list[str]:
        """The forms of vector that the module is fast for."""
        return [form for form in ("column", "row") if self.spec.bias in (form, "any")]

    @property
    def vector_load(self) -> str:
        """The Triton function with which a tile's end reads a vector."""
        return "_load_vector" if self.spec.op.batched else "_load"

    @property
    def operands(self) -> list[str]:
        return self.factors + self.thin + ["down"] * self.spec.lora

    @property
    def factors(self) -> list[str]:
        """The operands without the adapter's."""
        if not self.spec.op.product:
            return ["x"]
        return ["a", "b", "scale"] if self.spec.weights else ["a", "b"]

    @property
    def thin(self) -> list[str]:
        """The two matrices whose product is an adapter's term."""
        return ["low", "up"] * self.spec.lora

    @property
    def scales_late(self) -> bool:
        """It has an adapter in float16, where the thin product times `scaling` could overflow."""
        return self.spec.lora and "fp16" in self.spec.dtypes

    @property
    def frozen(self) -> bool:
        """No product of the module gives b a gradient."""
        return bool(self.spec.weights) and not self.spec.lora

    @property
    def trained(self) -> list[str]:
        """The operands that get a gradient."""
        return ["a"] if self.frozen else [name for name in self.operands if name != "scale"]

    @property
    def saved_operands(self) -> dict[str, list[str]]:
        """Those that backward may read, each with the gradients that do. Small ones list none."""
        found = {} if self.frozen else {"a": ["b"] + ["down"] * self.spec.lora}
        found |= {name: ["a"] for name in self.factors[1:]}
        return found | ({"low": ["up"], "up": [], "down": []} if self.spec.lora else {})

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
    def extras(self) -> list[str]:
        """What finishing a tile reads besides matrices of the result's shape."""
        return self.numbers + self.thin + ["scaling"] * self.spec.lora

    @property
    def ends(self) -> list[str]:
        """What a kernel needs to finish a tile."""
        return self.writes + self.reads + self.extras

    @property
    def modes(self) -> list[str]:
        """The constants that say how a kernel finishes a tile."""
        present = {"BIAS": self.spec.bias, "FUSED": self.switchable, "FAST": self.approximates}
        return [mode for mode in present if present[mode]]

    @property
    def approximates(self) -> bool:
        return bool(self.spec.epilogue and self.spec.epilogue.approximates)

    @property
    def checked(self) -> list[str]:
        return self.factors + self.reads + ["out_dtype"] * self.spec.op.product

    @property
    def switchable(self) -> bool:
        """The op can run without its epilogue, as for a gradient's product."""
        return bool(self.spec.epilogue and self.spec.op.product)

    @property
    def keeps_pre(self) -> bool:
        """The forward pass also writes the epilogue's x, for the backward pass."""
        spec = self.spec
        saves_x = bool(spec.epilogue and spec.epilogue.saved == "x")
        return saves_x and spec.backward and spec.op.product

    @property
    def limited(self) -> bool:
        """A count on the GPU cuts its product short. Only the loss's own products have one."""
        return False

    @property
    def splits(self) -> bool:
        return not self.spec.batch_invariant

    @property
    def routes(self) -> bool:
        """A row of its tuning leaves a product to torch."""
        return any(entry.schedule.backend == "aten" for entry in self.spec.tuning)

    @cached_property
    def parameters(self) -> dict[str, str]:
        """The arguments of the forward op, with their types in torch's schema."""
        # DTensor's cache of rules sees a bool only if an int or a dtype comes before it.
        options = {
            "out_dtype": ("ScalarType?", self.spec.op.product),
            "fused": ("bool", self.switchable),
            "keep": ("bool", self.keeps_pre),
        }
        return (
            dict.fromkeys(self.operands, "Tensor")
            | dict.fromkeys(self.operands[2:], "Tensor?")  # A gradient's product lacks them.
            | dict.fromkeys(self.reads, "Tensor?" if self.spec.op.product else "Tensor")
            | dict.fromkeys(self.numbers + ["scaling"] * self.spec.lora, "float")
            | {name: kind for name, (kind, present) in options.items() if present}
        )

    @property
    def tensor_parameters(self) -> list[str]:
        return self.operands + self.reads

    @property
    def other_parameters(self) -> list[str]:
        return list(self.parameters)[len(self.tensor_parameters) :]

    @property
    def labels(self) -> dict[str, str]:
        """The public function's name for each of the op's arguments, where it has its own."""
        op = self.spec.op
        named = dict(zip(self.operands, op.operands, strict=False))
        named |= {"bias": op.bias} if op.bias else {}
        named |= {"low": "_low", "up": "lora_b", "down": "_down"} if self.spec.lora else {}
        return named | {side.name: side.label for side in self.sides.values()}

    @property
    def plan_options(self) -> list[str]:
        """What a product's plan depends on besides tensors."""
        own = [name for name in self.other_parameters if self.parameters[name] != "float"]
        return ["reads_bias"] * self.spec.op.scaled + own + ["tf32"] * ("fp32" in self.spec.dtypes)

    @property
    def axes(self) -> str:
        """The axes of the forward op's tensors and results, for DTensor."""
        operands = [operand.axes for operand in self.spec.op.tensors[: len(self.operands)]]
        result = self.spec.op.result
        if self.spec.lora:  # With no axis named, DTensor gathers every tensor.
            operands, result = ["_"] * len(self.operands), "_"
        elif self.spec.weights:  # A shard of N or of K could cut a block of scales in two.
            operands, result = ["*_", "__", "__"], "*_"
        return equation(operands + [result] * len(self.reads), [result] * len(self.writes))

    @property
    def in_place_axes(self) -> str:
        """The same for the op that runs a gate's product and the gated one."""
        return equation([operand.axes for operand in self.spec.op.tensors], [self.spec.op.result])

    def owners(self, keys: list[str]) -> list[str]:
        """The op's tensors whose gradients need those of these names in the expression."""
        makers_of_x = self.trained + ["bias"] * bool(self.spec.bias)
        groups = (makers_of_x if key == "x" else [self.sides[key].name] for key in keys)
        return [name for group in groups for name in group]

    def readers(self, key: str) -> list[str]:
        """The names in the expression whose gradients read `key`."""
        reads = self.spec.epilogue.reads if self.spec.epilogue else {}
        return [name for name in reads if key in reads[name]]
