"""What each family of ops tells its template, which has the same name in templates/families/."""

from collections.abc import Callable
from typing import Any

from kgen.codegen.families import (
    block,
    experts,
    grouped_mm,
    linear,
    loss,
    matmul,
    pointwise,
    scaled_mm,
    swiglu,
)
from kgen.spec.variant import Spec

# Each gives a NamedTuple, whose fields become the template's variables.
FAMILIES: dict[str, Callable[[Spec], Any]] = {
    "matmul": matmul.describe,
    "scaled_mm": scaled_mm.describe,
    "linear": linear.describe,
    "quantised": linear.describe_quantised,
    "lora": linear.describe_lora,
    "swiglu": swiglu.describe,
    "pointwise": pointwise.describe,
    "mul_relu": pointwise.describe,
    "loss": loss.describe,
    "log_probs": loss.describe,
    "grouped_mm": grouped_mm.describe,
    "experts": experts.describe,
    "mlp": block.describe_mlp,
    "qkv": block.describe_qkv,
}


def family_of(spec: Spec) -> str:
    return "lora" if spec.lora and not spec.op.own_kind else spec.op.family
