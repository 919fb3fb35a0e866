"""From the recorder's events to a row for each kind of product."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kgen.cases.case import MAX_SIZE
from kgen.spec.flags import DTYPE_ALIASES
from kgen.spec.ops import OPS
from kgen.spec.variant import DTYPES


class Product(NamedTuple):
    op: str
    batch: int | None
    m: int
    n: int
    k: int
    layout: str | None
    dtype: str  # torch's name.
    math: str | None  # Of a scaled_mm. It is None if no module takes its operands and scales.
    bias: str
    grads: str  # Any of a, b and bias.
    line: str  # As FILE:NUMBER.

    @property
    def flops(self) -> int:
        batch = self.batch if OPS[self.op].batched else 1  # Groups share their rows.
        return 2 * (batch or 0) * self.m * self.n * self.k

    @property
    def outline(self) -> tuple[object, ...]:
        """What a product has in common with the products of its backward."""
        return self.dtype, self.batch, *sorted((self.m, self.n, self.k))


@dataclass
class Row:
    product: Product
    count: int = 0
    flops: int = 0  # Of every call, and of every backward that ran.
    hidden_grads: bool = False  # It had a backward, but not one of torch's formulas.
    fusion: str = ""  # What follows it, that a kernel could do too.

    @property
    def dtype(self) -> str:
        return DTYPE_ALIASES.get(self.product.dtype, self.product.dtype)

    @property
    def grads(self) -> str:
        """By the names of the arguments of kgen's function."""
        op = OPS[self.product.op]
        names = {"a": op.operands[0], "b": op.operands[1], "bias": str(op.bias)}
        needed = " ".join(names[role] for role in self.product.grads.split())
        return "unknown" if self.hidden_grads else needed or "none"

    @property
    def obstacle(self) -> str | None:
        """Why no module can serve it."""
        product = self.product
        sizes = [x for x in (product.batch, product.m, product.n, product.k) if x is not None]
        if OPS[product.op].takes_8_bits:
            if product.math is None:
                return "kgen takes int8 or float8_e4m3fn, scaled by tensor, by row or by column"
            if self.dtype not in DTYPES:
                return f"kgen's results are {', '.join(DTYPES)}, but not {self.dtype}"
        if self.dtype not in DTYPES:
            return f"kgen multiplies {', '.join(DTYPES)}, but not {self.dtype}"
        if min(sizes) == 0:
            return "a size is 0, so there is nothing to multiply"
        if max(sizes) > MAX_SIZE:
            return f"a size is over {MAX_SIZE}"
        if product.layout is None:
            return "kgen's groups divide M or K, not N"
        return None


class Scan(NamedTuple):
    rows: list[Row]  # The most FLOPs first.
    compiled: bool  # Some products went through torch.compile.


def tally(events: Mapping[bytes, int]) -> Scan:
    rows: dict[Product, Row] = {}
    ownerless: Counter[Product] = Counter()
    fusions: dict[Product, Counter[str]] = defaultdict(Counter)
    compiled = False
    for line, count in events.items():
        event, fields, detail = json.loads(line)
        if event == "compiled":
            compiled = True
        elif event == "forward":
            _add_calls(rows, Product(**fields), count)
        elif event == "fusion":
            fusions[Product(**fields)][detail] += count
        elif detail:
            rows[Product(**detail)].flops += count * Product(**fields).flops
        else:
            ownerless[Product(**fields)] += count
    _place_by_sizes(rows, ownerless)
    for product, seen in fusions.items():
        rows[product].fusion = seen.most_common(1)[0][0]
    return Scan(sorted(rows.values(), key=lambda row: -row.flops), compiled)


def without_lines(rows: Iterable[Row]) -> list[Row]:
    """Joins the rows that differ only in their line."""
    joined: dict[Product, Row] = {}
    for row in rows:
        product = row.product._replace(line="")
        total = joined.setdefault(product, Row(product, hidden_grads=row.hidden_grads))
        total.count += row.count
        total.flops += row.flops
    return sorted(joined.values(), key=lambda row: -row.flops)


def _add_calls(rows: dict[Product, Row], product: Product, count: int) -> None:
    row = rows.setdefault(product, Row(product))
    row.count += count
    row.flops += count * product.flops


def _place_by_sizes(rows: dict[Product, Row], backward: Mapping[Product, int]) -> None:
    """Compiled code, an autograd.Function and a subclass do not say whose backward a product is.

    It goes to the rows that have its sizes, and first to those that showed no gradients.
    """
    candidates = defaultdict(list)
    for row in rows.values():
        candidates[row.product.outline].append(row)
    for product, count in backward.items():
        alike = candidates[product.outline]
        owners = [row for row in alike if not row.product.grads] or alike
        calls = sum(owner.count for owner in owners)
        for owner in owners:
            owner.flops += count * product.flops * owner.count // calls
            owner.hidden_grads = not owner.product.grads
        if not owners:
            _add_calls(rows, product, count)
