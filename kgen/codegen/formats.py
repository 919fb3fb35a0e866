"""How a module multiplies its dtypes. A new format is a row here, and a folder of templates."""

from typing import NamedTuple

from kgen.spec.variant import Spec


class Format(NamedTuple):
    folder: str  # With its kernels, its planning, and its step of `_plan`.
    k_loop: str  # The Triton function that sums a tile,
    operands: list[str]  # the matrices that it reads,
    constants: tuple[str, ...] = ()  # and its constants besides TILE.
    wide: "Format | None" = None  # For a narrow weight: what multiplies it once it is widened.


HALF = Format("formats/half", "_multiply", ["left", "right", "narrow"])
FLOAT32 = Format("formats/float32", "_multiply_float32", [*HALF.operands, "raw_a", "raw_b"])

# float32's K loop hands half precision on to the plain one, so it serves `any` too.
FORMATS = {"bf16": HALF, "fp16": HALF, "fp32": FLOAT32, "any": FLOAT32}


def format_of(spec: Spec) -> Format:
    wide = FORMATS[spec.dtype]
    if spec.weights is None:
        return wide
    if spec.dtype == "fp32":  # Only half precision is widened in registers.
        return wide._replace(folder="formats/narrow", wide=wide)
    operands = [*wide.operands, "scale"]
    return Format("formats/narrow", "_multiply_narrow", operands, ("SCALES",), wide)


def loop_format_of(spec: Spec) -> Format:
    """What the kernels call. In half precision, an adapter wraps the format's K loop."""
    own = format_of(spec)
    if not spec.lora or spec.dtype == "fp32":
        return own
    adapter = ["lora_left", "lora_right", "lora_narrow", "rank"]
    return own._replace(k_loop="_multiply_adapted", operands=own.operands + adapter)
