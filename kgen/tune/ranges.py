"""Gives each winner its range of M, among the entries that a module has already."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from kgen.runtime.planner.problems import _coarse
from kgen.spec.tuning import Entry, Product, Schedule


def rounded(product: Product) -> Product:
    """Two products that are equal after this are one to the planner."""
    m, n, k = map(_coarse, (product.m, product.n, product.k))
    return replace(product, batch=_coarse(product.batch, 1), m=m, n=n, k=k)


def merge(old: Iterable[Entry], winners: Mapping[Product, Schedule | None]) -> tuple[Entry, ...]:
    """Each product takes its range from the old entries, even where nothing won."""
    timed = {rounded(product) for product in winners}
    entries = [entry for entry in old if rounded(entry.product) not in timed]
    timed |= {rounded(entry.product) for entry in entries}
    for product, winner in winners.items():
        own = rounded(product)
        rows = _rows(own.m, [other.m for other in timed if _same_but_m(other, own)])
        entries = [
            _without(entry, rows) if _same_but_m(rounded(entry.product), own) else entry
            for entry in entries
        ]
        if winner:
            entries.append(Entry(product, rows, winner))
    return tuple(sorted(entries, key=lambda entry: entry.product))


def _same_but_m(one: Product, other: Product) -> bool:
    return replace(one, m=other.m) == other


def _rows(m: int, timed: Iterable[int]) -> range:
    """From one power of two to the next, or halfway to another M that was timed between them."""
    last = 2 ** (m - 1).bit_length()
    first = last // 2 + 1 if last > _coarse(1) else 1
    for other in [other for other in timed if first <= other <= last and other != m]:
        middle = _coarse((m + other) // 2)
        edge = middle if middle < max(m, other) else min(m, other)
        first, last = (max(first, edge + 1), last) if other < m else (first, min(last, edge))
    return range(first, last + 1)


def _without(entry: Entry, rows: range) -> Entry:
    first, stop = entry.rows.start, entry.rows.stop
    if entry.product.m < rows.start:
        return replace(entry, rows=range(first, min(stop, rows.start)))
    return replace(entry, rows=range(max(first, min(rows.stop, entry.product.m)), stop))
