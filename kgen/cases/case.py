"""A product to measure, as the user wrote it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from kgen.errors import UsageError
from kgen.spec.flags import BIAS_ALIASES, DTYPE_ALIASES
from kgen.spec.ops import Op
from kgen.spec.variant import BIAS_SHAPES, DTYPES

LAYOUTS = ("NN", "NT", "TN", "TT")
MAX_SIZE = 2**31 - 1
NO_BIAS = "none"


@dataclass(frozen=True)
class Case:
    """What is None is left to the module."""

    m: int
    n: int
    k: int | None = None
    batch: int | None = None
    layout: str | None = None
    op: str | None = None
    dtype: str | None = None
    bias: str | None = None
    suite: str | None = None
    top: int | None = None  # The experts that each token chooses. Their count is the batch.
    origin: str = field(default="", compare=False)  # Where it was written, for messages.

    @property
    def shape(self) -> str:
        return "x".join(
            str(size) for size in (self.batch, self.m, self.n, self.k, self.top) if size
        )


def shape_form(op: Op) -> str:
    if op.grouped:
        return "G,T,I,H,top" if op.gated else "G,T,N,K"
    return "B,M,N,K" if op.batched else "M,N,K" if op.product else "M,N"


def parse_size(digits: str) -> int:
    if not (digits.isascii() and digits.isdigit()):
        raise UsageError(f"{digits!r} is not a size; write a whole number such as 4096")
    if len(digits) > 20 or not 1 <= int(digits) <= MAX_SIZE:
        raise UsageError(f"a size must be from 1 to {MAX_SIZE}, not {digits[:20]}")
    return int(digits)


def parse_shape(text: str) -> Case:
    """Reads M,N or M,N,K or B,M,N,K, or that and `top`."""
    origin = f"--shape {text}"
    parts = text.lower().replace("x", ",").split(",")
    if not 2 <= len(parts) <= 5:
        raise UsageError(
            f"{origin}: write M,N,K; B,M,N,K for a batch; M,N for a pointwise op; "
            "G,T,I,H,top for experts"
        )
    try:
        sizes = [parse_size(part.strip()) for part in parts]
    except UsageError as error:
        raise UsageError(f"{origin}: {error}") from None
    top = sizes.pop() if len(sizes) == 5 else None
    batch = sizes.pop(0) if len(sizes) == 4 else None
    return Case(sizes[0], sizes[1], sizes[2] if sizes[2:] else None, batch, top=top, origin=origin)


def parse_layout(text: str | None) -> str | None:
    return _choose("layout", text, LAYOUTS, {})


def parse_dtype(text: str | None) -> str | None:
    return _choose("dtype", text, DTYPES, DTYPE_ALIASES)


def parse_bias(text: str | None) -> str | None:
    return _choose("bias", text, [*BIAS_SHAPES, NO_BIAS], BIAS_ALIASES)


def _choose(
    what: str, text: str | None, choices: Collection[str], aliases: Mapping[str, str]
) -> str | None:
    if text is None:
        return None
    spellings = {choice.lower(): choice for choice in choices} | dict(aliases)
    if text.lower() not in spellings:
        raise UsageError(f"a {what} is one of {', '.join(choices)}; got {text!r}")
    return spellings[text.lower()]
