"""The ops that kgen emits. A new one is a row here, in a family of kgen/codegen/families/."""

from dataclasses import dataclass
from typing import NamedTuple

INDICES = ("target", "offs", "top_k_index")  # The arguments that hold integers.


class Operand(NamedTuple):
    name: str  # The public function's.
    axes: str  # B, M, N and K, or * for any leading dimensions. Longer names have spaces between.


class Option(NamedTuple):
    """An argument that is given by keyword."""

    name: str
    annotation: str
    default: str | None = None
    axes: str | None = None  # Of a tensor.
    # A released kgen let --name and --input have this name, so a module that does goes without.
    yields: bool = False


@dataclass(frozen=True)
class Op:
    name: str
    family: str  # Its template in templates/families/.
    equals: str
    tensors: tuple[Operand, ...]  # Without the bias and the epilogue's inputs.
    result: str  # Its axes.
    bias: str | None = None  # The public function's name for it.
    expression: str | None = None  # An epilogue that is part of the op,
    inputs: tuple[str, ...] = ()  # and its inputs, as NAME:FORM.
    # An op that is more than one product with an epilogue has a kind and a signature of its own.
    own_kind: str | None = None
    options: tuple[Option, ...] = ()
    flags: tuple[str, ...] = ()  # Those of `kgen emit` that it takes, beyond every op's.
    # Of an op with several layers: how each one's arguments start, and its weight's axes.
    layers: tuple[tuple[str, str], ...] = ()

    @property
    def operands(self) -> tuple[str, ...]:
        return tuple(operand.name for operand in self.tensors)

    @property
    def product(self) -> bool:
        return "K" in self.tensors[0].axes or self.grouped or self.is_block

    @property
    def grouped(self) -> bool:
        return self.own_kind == "grouped"

    @property
    def is_head(self) -> bool:
        """Whether its product ends in a softmax."""
        return self.own_kind == "loss"

    @property
    def is_block(self) -> bool:
        return self.own_kind == "block"

    @property
    def batched(self) -> bool:
        return "B" in self.result and not self.is_block

    @property
    def any_rank(self) -> bool:
        return "*" in self.result and not self.is_head

    @property
    def weighted(self) -> bool:
        """Its second operand is (N, K), as nn.Linear's weight is."""
        return self.is_block or any(operand.axes == "NK" for operand in self.tensors)

    @property
    def scaled(self) -> bool:
        """Takes alpha, beta and a bias of any form."""
        return self.bias is not None and self.family == "matmul"

    @property
    def takes_8_bits(self) -> bool:
        """Its operands come in 8 bits, and only its result has the module's dtype."""
        return self.family == "scaled_mm"

    @property
    def serves_its_gradients(self) -> bool:
        """Its kernels compute the products of its backward pass too, with no epilogue."""
        return self.product and not self.takes_8_bits

    @property
    def gated(self) -> bool:
        """Its epilogue reads the result of a first product."""
        return "gate:full" in self.inputs

    @property
    def layout(self) -> str:
        return "NT" if self.weighted or self.gated or self.takes_8_bits else "NN"


def _tensors(**axes: str) -> tuple[Operand, ...]:
    return tuple(Operand(*item) for item in axes.items())


def _matmul(name: str, result: str, bias: str | None, **axes: str) -> Op:
    tensors = _tensors(**axes)
    return Op(name, "matmul", f"torch.{name}", tensors, result, bias)


def _optional(**axes: str) -> tuple[Option, ...]:
    return tuple(Option(name, "Tensor | None", "None", each) for name, each in axes.items())


_NORM_OPTIONS = (
    Option("eps", "float", "1e-6"),
    Option("norm_offset", "float", "0.0"),
    Option("centered", "bool", "False"),
)
# The second function of a module of qkv.
PROJECTION = Op(
    "projection",
    "qkv",
    "residual + norm(F.linear(input, weight, bias))",
    _tensors(input="*K", weight="HK"),
    "*H",
    own_kind="block",
    options=_optional(bias="H", residual="*H", post_norm_weight="H", post_norm_bias="H")
    + _NORM_OPTIONS,
    layers=(("", "HK"),),
)
# Its third.
PACKED = Op(
    "packed",
    "qkv",
    "F.linear(norm(input), qkv_weight, qkv_bias), and the input",
    _tensors(input="*H", qkv_weight="QH"),
    "*Q",
    own_kind="block",
    options=_optional(qkv_bias="Q", norm_weight="H", norm_bias="H") + _NORM_OPTIONS,
    layers=(("qkv_", "QH"),),
)
# Its fourth.
ROPE = Op(
    "rope",
    "qkv",
    "q and k, rotated",
    _tensors(q="B heads S head_dim", k="B kv_heads S head_dim", cos="B S R", sin="B S R"),
    "B heads S head_dim",
    own_kind="block",
    options=(Option("interleaved", "bool", "False"),),
)

OPS = {
    op.name: op
    for op in (
        _matmul("mm", "MN", None, input="MK", mat2="KN"),
        _matmul("addmm", "MN", "input", mat1="MK", mat2="KN"),
        _matmul("bmm", "BMN", None, input="BMK", mat2="BKN"),
        _matmul("baddbmm", "BMN", "input", batch1="BMK", batch2="BKN"),
        Op(
            "scaled_mm",
            "scaled_mm",
            "(mat_a * scale_a) @ (mat_b * scale_b) + bias",
            _tensors(mat_a="MK", mat_b="KN"),
            "MN",
            bias="bias",
        ),
        Op(
            "linear",
            "linear",
            "F.linear",
            _tensors(input="*K", weight="NK"),
            "*N",
            bias="bias",
        ),
        Op(
            "swiglu",
            "swiglu",
            "silu(F.linear(input, gate_weight)) * F.linear(input, up_weight)",
            _tensors(input="*K", gate_weight="NK", up_weight="NK"),
            "*N",
            expression="silu(gate) * x",
            inputs=("gate:full",),
        ),
        Op(
            "linear_cross_entropy",
            "loss",
            "F.cross_entropy(F.linear(input, linear_weight, linear_bias).float(), target)",
            _tensors(input="*K", linear_weight="NK", target="*"),
            "",
            bias="linear_bias",
            own_kind="loss",
            options=(
                Option("linear_bias", "Tensor | None", "None", "N"),
                Option("weight", "Tensor | None", "None", "N", yields=True),
                Option("reduction", "str", '"mean"'),
                Option("ignore_index", "int | None", "-100"),
                Option("label_smoothing", "float", "0.0"),
                Option("options", "object", "None", yields=True),
                Option("max_scratch", "int", "2**30"),
            ),
            flags=("--epilogue", "--input"),
        ),
        Op(
            "linear_log_probs",
            "log_probs",
            "F.log_softmax(F.linear(input, linear_weight, linear_bias) / temperature) at target",
            _tensors(input="*K", linear_weight="NK", target="*"),
            "*",
            bias="linear_bias",
            own_kind="loss",
            options=(
                Option("linear_bias", "Tensor | None", "None", "N"),
                Option("temperature", "float", "1.0"),
                Option("ignore_index", "int | None", "-100"),
                Option("max_scratch", "int", "2**30"),
            ),
            flags=("--epilogue", "--input"),
        ),
        Op(
            "grouped_mm",
            "grouped_mm",
            "F.grouped_mm(mat_a, mat_b, offs=offs)",
            _tensors(mat_a="TK", mat_b="GKN"),
            "TN",
            own_kind="grouped",
            options=(
                Option("offs", "Tensor", axes="G"),
                Option("out_dtype", "torch.dtype | None", "None"),
            ),
        ),
        Op(
            "experts",
            "experts",
            "The weighted sum of each token's experts, down(silu(gate(x)) * up(x)),",
            _tensors(
                input="TH",
                gate_up_weight="G 2I H",
                down_weight="GHI",
                top_k_index="T top",
                top_k_weights="T top",
            ),
            "TH",
            expression="silu(gate) * x",
            inputs=("gate:full",),
            own_kind="grouped",
            options=(
                Option("gate_up_bias", "Tensor | None", "None", "G 2I", yields=True),
                Option("down_bias", "Tensor | None", "None", "GH", yields=True),
                Option("gate_limit", "float | None", "None", yields=True),
                Option("up_limit", "float | None", "None", yields=True),
                Option("alpha", "float", "1.0", yields=True),
                Option("up_offset", "float", "0.0", yields=True),
                Option("interleaved", "bool", "False", yields=True),
            ),
            flags=("--activation", "--lora"),
            layers=(("gate_up_", "G 2I H"), ("down_", "GHI")),
        ),
        Op(
            "mlp",
            "mlp",
            "residual + down(silu(gate(x)) * up(x)), where x is the norm of input,",
            _tensors(input="*H", gate_weight="IH", up_weight="IH", down_weight="HI"),
            "*H",
            expression="silu(gate) * x",
            inputs=("gate:full",),
            own_kind="block",
            options=(
                *_optional(residual="*H", gate_bias="I", up_bias="I", down_bias="H"),
                *_optional(norm_weight="H", norm_bias="H"),
                *_optional(post_norm_weight="H", post_norm_bias="H"),
                *_NORM_OPTIONS,
            ),
            flags=("--activation", "--weights", "--lora", "--math"),
            layers=(("gate_", "IH"), ("up_", "IH"), ("down_", "HI")),
        ),
        Op(
            "qkv",
            "qkv",
            "An attention's q, k and v from the norm of input, with q and k normed and rotated,",
            _tensors(input="BSH", q_weight="QH", k_weight="KV H", v_weight="KV H"),
            "B heads S head_dim",
            own_kind="block",
            options=(
                Option("head_dim", "int"),
                *_optional(cos="BSR", sin="BSR"),
                Option("interleaved", "bool", "False"),
                *_optional(q_bias="Q", k_bias="KV ", v_bias="KV "),
                *_optional(norm_weight="H", norm_bias="H"),
                *_optional(q_norm_weight="head_dim ", k_norm_weight="head_dim "),
                *_NORM_OPTIONS,
                Option("return_input", "bool", "False"),
            ),
            flags=("--weights", "--lora", "--math"),
            layers=(("q_", "QH"), ("k_", "KV H"), ("v_", "KV H")),
        ),
        Op(
            "mul_relu",
            "mul_relu",
            "relu(x * y[:, None])",
            _tensors(x="MN"),
            "MN",
            expression="relu(x * y)",
            inputs=("y:row",),
        ),
        Op("pointwise", "pointwise", "its --epilogue", _tensors(x="*N"), "*N"),
    )
}
