"""The results of `kgen tune`, and their form in a generated file's header.

Users commit that form, so a later kgen must go on reading it: a new word needs a default.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from kgen.spec.weights import WEIGHTS

MAX_SIZE = 2**31
BACKENDS = ("triton", "aten")
MATHS = ("half", "tf32", "planes", "ieee", *WEIGHTS)
QUANTISED_STEP = 128  # The largest group of scales. Up to 128 rows, a step holds it whole.
BLOCK_SIZES = (16, 32, 64, 128, 256)
# One side of a tile is cut into equal blocks, and the other into one or two.
TILE_HEIGHTS = tuple(sorted(parts * rows for parts in (1, 3, 5, 7) for rows in BLOCK_SIZES))
TILE_WIDTHS = tuple(sorted({a + b for a in BLOCK_SIZES for b in (0, *BLOCK_SIZES) if b < a}))


@dataclass(frozen=True, order=True)
class Product:
    """A product that was timed, as a module's planner tells it from others."""

    gpu: str
    sms: int
    math: str
    layout: str
    aligned: bool
    staged: int  # Bytes that pass through shared memory for each value of the result.
    loads: bool  # Whether some of them are on their way in.
    batch: int  # 0 for an op that has none.
    n: int
    k: int
    m: int

    def __post_init__(self) -> None:
        known = re.fullmatch(r"sm_[0-9]{2,3}|gfx[0-9a-f]{3,4}|interpreter", self.gpu)
        _require(bool(known), "gpu must be an architecture, such as sm_90 or gfx942")
        _among("math", self.math, MATHS)
        _among("layout", self.layout, ("NN", "NT", "TN", "TT"))
        _between("sms", self.sms, 1, 4096)
        _between("staged", self.staged, 1, 64)
        _between("batch", self.batch, 0, MAX_SIZE)
        for name, size in (("timed_m", self.m), ("n", self.n), ("k", self.k)):
            _between(name, size, 1, MAX_SIZE)

    @property
    def label(self) -> str:
        shape = "x".join(str(size) for size in (self.batch, self.m, self.n, self.k) if size)
        return f"{shape} {self.layout} {self.math} staged={self.staged}"


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    warps: int
    stages: int
    per_sm: int
    tma: bool
    persistent: bool
    transposed: bool = False  # Whether it is computed that way. A line calls this `swap`.

    def __post_init__(self) -> None:
        _among("a tile's m", self.m, TILE_WIDTHS if self.transposed else TILE_HEIGHTS)
        _among("a tile's n", self.n, TILE_HEIGHTS if self.transposed else TILE_WIDTHS)
        _among("a tile's k", self.k, BLOCK_SIZES)
        _among("warps", self.warps, (1, 2, 4, 8, 16))
        _between("stages", self.stages, 2, 16)
        _between("per_sm", self.per_sm, 1, 32)
        _require(
            not self.persistent or self.is_one_block,
            "a persistent tile needs an m and n that are powers of two",
        )

    @property
    def is_one_block(self) -> bool:
        return self.m in BLOCK_SIZES and self.n in BLOCK_SIZES

    def suits(self, math: str) -> bool:
        if math in WEIGHTS:
            return (
                self.is_one_block
                and self.transposed
                and not self.persistent
                and self.k >= (QUANTISED_STEP if self.m <= 128 else 32)
            )
        plain = self.is_one_block and not (self.persistent or self.transposed)
        return math != "planes" or (plain and self.k == 32)


def is_transposed_by_default(m: int, n: int, math: str) -> bool:
    """For a line without the word `swap`: wgmma takes rows by 64s."""
    return math in WEIGHTS or (m % 64 != 0 and n >= 64 and math != "planes")


@dataclass(frozen=True)
class Schedule:
    """How a product runs. Its last wave may have slices of K, or a narrower tile."""

    tile: Tile | None  # None leaves the product to torch.
    slices: int = 1
    tail: Tile | None = None

    def __post_init__(self) -> None:
        _between("slices", self.slices, 1, 2**16)
        if self.tile and self.slices > 1:
            _require(self.tile.n % 32 == 0, "slices need a tile whose n is a multiple of 32")
        if tail := self.tail:
            tile = self.tile or tail
            narrower = (tail.m, tail.tma) == (tile.m, tile.tma) and tail.n < tile.n
            divides = narrower and tile.n % tail.n == 0
            _require(divides, "a tail needs the tile's m and tma, and a smaller n that divides its")
            _require(self.slices == 1, "a tail cannot go with slices")

    @property
    def backend(self) -> str:
        return "triton" if self.tile else "aten"

    def __str__(self) -> str:
        return self.written("half")

    def written(self, math: str) -> str:
        words: dict[str, object] = {"backend": self.backend}
        if self.tile:
            words |= _tile_words("tile", "", self.tile, math) | {"slices": self.slices}
        if self.tail:
            words |= _tile_words("tail", "tail_", self.tail, math)
        return _join(words)


@dataclass(frozen=True)
class Entry:
    """What runs one kind of product, on one GPU, over a range of M."""

    product: Product
    rows: range
    schedule: Schedule

    def __post_init__(self) -> None:
        _require(
            1 <= self.rows.start <= self.product.m < self.rows.stop <= MAX_SIZE + 1,
            f"m must be a range within 1-{MAX_SIZE} that holds timed_m",
        )
        tiles = list(filter(None, (self.schedule.tile, self.schedule.tail)))
        if (math := self.product.math) in WEIGHTS:
            _require(
                len(tiles) == 1 and tiles[0].suits(math),
                f"math={math} needs a tile with a k of 128 or 256, an m and n that are powers of "
                "two, persistent=no and swap=yes, and no tail",
            )
        _require(
            all(tile.suits(self.product.math) for tile in tiles),
            "math=planes needs a tile with a k of 32, an m and n that are powers of two, "
            "persistent=no and swap=no",
        )

    def __str__(self) -> str:
        p = self.product
        words: dict[str, object] = {"gpu": p.gpu, "sms": p.sms, "math": p.math, "layout": p.layout}
        words |= {"batch": p.batch} if p.batch else {}
        words |= {"m": f"{self.rows.start}-{self.rows.stop - 1}", "n": p.n, "k": p.k}
        words |= {"timed_m": p.m, "aligned": p.aligned, "staged": p.staged, "loads": p.loads}
        return f"{_join(words)} {self.schedule.written(p.math)}"

    @classmethod
    def parse(cls, text: str) -> "Entry":
        """Reads `str(entry)`, with its words in any order. Raises ValueError for all else."""
        words = _Words(text)
        product = Product(
            gpu=words.take("gpu"),
            sms=words.number("sms"),
            math=words.take("math"),
            layout=words.take("layout"),
            aligned=words.flag("aligned"),
            staged=words.number("staged"),
            loads=words.flag("loads"),
            batch=words.number("batch") if "batch" in words.left else 0,
            n=words.number("n"),
            k=words.number("k"),
            m=words.number("timed_m"),
        )
        first, last = words.numbers("m", "1-16")
        backend, schedule = words.take("backend"), BY_TORCH
        _among("backend", backend, BACKENDS)
        if backend == "triton":
            tail = words.tile("tail", "tail_", product.math) if "tail" in words.left else None
            schedule = Schedule(words.tile("tile", "", product.math), words.number("slices"), tail)
        _require(not words.left, f"it should have no {' or '.join(words.left)}")
        return cls(product, range(first, last + 1), schedule)


class _Words:
    """The `key=value` words of a line. Each is taken once."""

    def __init__(self, text: str) -> None:
        self.left: dict[str, str] = {}
        for word in text.split():
            key, _, value = word.partition("=")
            _require(bool(key and value), f"{word!r} is not key=value")
            _require(key not in self.left, f"{key} is given twice")
            self.left[key] = value

    def take(self, key: str) -> str:
        _require(key in self.left, f"{key} is missing")
        return self.left.pop(key)

    def numbers(self, key: str, example: str) -> list[int]:
        found = re.fullmatch(re.sub("[0-9]+", "([1-9][0-9]{0,9})", example), self.take(key))
        if not found:
            raise ValueError(f"{key} must be written like {example}, with numbers from 1 up")
        return [int(digits) for digits in found.groups()]

    def number(self, key: str) -> int:
        return self.numbers(key, "4")[0]

    def flag(self, key: str) -> bool:
        value = self.take(key)
        _among(key, value, ("yes", "no"))
        return value == "yes"

    def tile(self, key: str, prefix: str, math: str) -> Tile:
        m, n, k = self.numbers(key, "128x256x64")
        warps, stages, per_sm = (self.number(prefix + x) for x in ("warps", "stages", "per_sm"))
        tma, persistent = self.flag(f"{prefix}tma"), self.flag(f"{prefix}persistent")
        said = f"{prefix}swap" in self.left
        transposed = self.flag(f"{prefix}swap") if said else is_transposed_by_default(m, n, math)
        return Tile(m, n, k, warps, stages, per_sm, tma, persistent, transposed)


def _tile_words(key: str, prefix: str, tile: Tile, math: str) -> dict[str, object]:
    names = ["warps", "stages", "per_sm", "tma", "persistent"]
    words = {key: f"{tile.m}x{tile.n}x{tile.k}"} | {prefix + x: getattr(tile, x) for x in names}
    if tile.transposed != is_transposed_by_default(tile.m, tile.n, math):
        words[f"{prefix}swap"] = tile.transposed
    return words


def _join(words: dict[str, object]) -> str:
    return " ".join(f"{key}={_word(value)}" for key, value in words.items())


def _word(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise ValueError(rule)


def _between(name: str, value: int, least: int, most: int) -> None:
    _require(least <= value <= most, f"{name} must be from {least} to {most}")


def _among(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}")


BY_TORCH = Schedule(None)
