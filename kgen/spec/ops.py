"""The ops that kgen emits, described by the properties that the templates branch on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Op:
    name: str
    equals: str
    operands: tuple[str, ...]  # The public function's names for them, without the bias.
    bias: str | None = None  # The public function's name for it.
    product: bool = True
    batched: bool = False
    weighted: bool = False  # Takes (..., K) and weights of (N, K), as nn.Linear does.
    expression: str | None = None  # An epilogue that is part of the op,
    inputs: tuple[str, ...] = ()  # and its inputs, as NAME:FORM.

    @property
    def scaled(self) -> bool:
        """Takes alpha, beta and a bias of any form."""
        return self.bias is not None and not self.weighted

    @property
    def gated(self) -> bool:
        """Its epilogue reads the result of a first product."""
        return self.product and self.expression is not None

    @property
    def layout(self) -> str:
        return "NT" if self.weighted else "NN"


OPS = {
    op.name: op
    for op in (
        Op("mm", "torch.mm", ("input", "mat2")),
        Op("addmm", "torch.addmm", ("mat1", "mat2"), bias="input"),
        Op("bmm", "torch.bmm", ("input", "mat2"), batched=True),
        Op("baddbmm", "torch.baddbmm", ("batch1", "batch2"), bias="input", batched=True),
        Op("linear", "F.linear", ("input", "weight"), bias="bias", weighted=True),
        Op(
            "swiglu",
            "silu(F.linear(input, gate_weight)) * F.linear(input, up_weight)",
            ("input", "gate_weight", "up_weight"),
            weighted=True,
            expression="silu(gate) * x",
            inputs=("gate:full",),
        ),
        Op(
            "mul_relu",
            "relu(x * y[:, None])",
            ("x",),
            product=False,
            expression="relu(x * y)",
            inputs=("y:row",),
        ),
        Op("pointwise", "its --epilogue", ("x",), product=False),
    )
}
