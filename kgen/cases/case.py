"""A product to measure, as the user wrote it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from kgen.errors import UsageError
from kgen.runtime.table import _MAX_SIZE, _NO_BIAS, _parse_size, _parse_word
from kgen.spec.ops import Op

MAX_SIZE = _MAX_SIZE
NO_BIAS = _NO_BIAS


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
    given: str | None = None  # For the shim of mlp, qkv or experts: what the call holds.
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


@contextmanager
def as_usage_error() -> Iterator[None]:
    """The shims share the table's reader, so it raises ValueError and none of kgen's errors."""
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from None


def parse_size(digits: str) -> int:
    with as_usage_error():
        return _parse_size(digits)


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
    return _choose("layout", text)


def parse_dtype(text: str | None) -> str | None:
    return _choose("dtype", text)


def parse_bias(text: str | None) -> str | None:
    return _choose("bias", text)


def _choose(column: str, text: str | None) -> str | None:
    """An option is spelled as a cell of its column is."""
    if text is None:
        return None
    with as_usage_error():
        return _parse_word(column, text)
