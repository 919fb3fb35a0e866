"""One variant of a module. Its name, its header and its code all follow from it."""

from dataclasses import dataclass, replace
from functools import cached_property

from kgen.epilogue import Epilogue, derive_epilogue
from kgen.spec.ops import OPS, PACKED, PROJECTION, ROPE, Op
from kgen.spec.tuning import Entry
from kgen.spec.weights import Weights

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
BIAS_SHAPES = {"row": "(M, 1)", "column": "(N,)", "full": "(M, N)"}
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "relu_squared")
MATHS = "int8", "fp8"  # Keys of WEIGHTS too.
_SPELLED_OUT = {"relu_squared": "relu({}) ** 2"}  # Those that an expression has no function for.


@dataclass(frozen=True)
class Spec:
    op: Op
    bias: str | None = None  # A key of BIAS_SHAPES or "any"; None where the op has no bias.
    dtype: str = "bf16"  # A key of DTYPES, or "any".
    activation: str | None = None
    backward: bool = True
    batch_invariant: bool = False
    expression: str | None = None
    inputs: tuple[str, ...] = ()  # Each is NAME:FORM.
    custom_name: str | None = None
    cpu: str | None = None  # "torch", or None to refuse CPU tensors.
    shared: bool = False
    shim: bool = True
    tuning: tuple[Entry, ...] = ()
    weights: Weights | None = None
    lora: bool = False
    math: Weights | None = None  # The format that its products run in.

    @property
    def name(self) -> str:
        """The file's name, without `.py`."""
        bias = self.bias if self.op.scaled else None
        math = self.math and self.math.name
        if math and not self.op.takes_8_bits:  # Or it would read as that of --weights.
            math = f"math_{math}"
        parts = (self._stem, bias, self.activation, math, self.dtype)
        return self.custom_name or "_".join(p for p in parts if p not in (None, "any"))

    @property
    def function(self) -> str:
        return self.custom_name or "_".join(filter(None, (self._stem, self.activation)))

    @property
    def _stem(self) -> str:
        parts = self.op.name, self.weights and self.weights.name, "lora" if self.lora else None
        return "_".join(filter(None, parts))

    @property
    def layer(self) -> str | None:
        """The name of the nn.Module, for the op that has one."""
        if self.op.name != "linear" or self.lora or (self.weights and not self.weights.has_layer):
            return None
        name = "".join(word[:1].upper() + word[1:] for word in self.function.split("_"))
        return f"{name}Layer" if name == self.function else name

    @property
    def widened(self) -> "Spec":
        """The same layer with its weights and its products in the input's dtype."""
        return replace(self, op=OPS[self.op.name], weights=None, math=None)

    @property
    def projection(self) -> "Spec":
        """Of a module of qkv: its second function."""
        return replace(self, op=PROJECTION, custom_name=f"{self.function}_projection")

    @property
    def packed(self) -> "Spec":
        """Its third."""
        return replace(self, op=PACKED, custom_name=f"{self.function}_packed")

    @property
    def rope(self) -> "Spec":
        """And its fourth."""
        name = f"{self.function}_rope"
        return replace(self, op=ROPE, lora=False, weights=None, math=None, custom_name=name)

    @property
    def dtypes(self) -> tuple[str, ...]:
        return tuple(DTYPES) if self.dtype == "any" else (self.dtype,)

    @property
    def multiplies_float32(self) -> bool:
        return self.op.product and "fp32" in self.dtypes and not self.op.takes_8_bits

    @property
    def multiplies_fp8(self) -> bool:
        return self.math is not None and self.math.name == "fp8"

    @property
    def loads_full(self) -> bool:
        """A tile's end may read a value for each of its own."""
        inputs = self.epilogue.inputs if self.epilogue else ()
        reads = self.bias or any(item.form == "full" for item in inputs)
        return self.op.is_block or (bool(reads) and not self.op.own_kind)

    @cached_property
    def epilogue(self) -> Epilogue | None:
        if self.activation:
            applied = _SPELLED_OUT.get(self.activation, self.activation + "({})")
            if self.op.gated:
                return derive_epilogue(f"{applied.format('gate')} * x", self.op.inputs)
            return derive_epilogue(applied.format("x"), ())
        expression = self.op.expression or self.expression
        return derive_epilogue(expression, self.op.inputs or self.inputs) if expression else None
