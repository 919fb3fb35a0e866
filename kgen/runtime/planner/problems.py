"""What the planner knows of a product, and the ways to compute it"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kgen.runtime.planner.cards import _Gpu
from kgen.runtime.planner.tiles import _Tile


def _grain(size: int, least: int = 16) -> int:
    """It keeps the count exact for tiles of 32 up to 4096, and of 128 up to 16384."""
    grain = 1 << (size - 1).bit_length() >> (7 if size <= 16384 else 6)
    return max(grain, least)


def _rounded(size: int, least: int = 16) -> int:
    """Up to a multiple of `least`, or by 3% at most, so that sizes can share a plan."""
    return size + -size % _grain(size, least)


def _coarse(size: int, grain: int = 16) -> int:
    """Stored tuning takes two sizes for the same if they are equal after this."""
    grain = max(grain, 2 ** size.bit_length() // 64)
    return math.ceil(size / grain) * grain


class _Schedule(NamedTuple):
    """The last wave of tiles may leave SMs idle. It is then cut into smaller work."""

    tile: _Tile
    slices: int = 1  # Split-K: how many programs share each tile of that wave.
    tail: _Tile | None = None  # Or a narrower tile for it.


class _Problem(NamedTuple):
    """All that the choice of a schedule depends on."""

    gpu: _Gpu
    batch: int
    m: int
    n: int
    k: int
    copies: tuple[bool, ...]  # Whether a and b must be copied before TMA can read them.
    aligned: bool  # Whether pointers can load 16 bytes at a time.
    epilogue_bytes: int  # What passes through shared memory for a value of the result.
    epilogue_loads: bool  # Whether some of that is on its way in.
    may_split: bool = True  # Whether the order of a sum may depend on M.
    # How cache lines lie in a and in b: "along k", "across k", or "straddled" by rows.
    lines: tuple[str, ...] = ("along k", "along k")
    math: str = "half"  # For float32: "tf32", "planes" or "ieee". Or a quantised kind.
    itemsize: int = 2  # Bytes that TMA loads for each value.
    passes: float = 1  # The tensor cores' time, as a multiple of half precision's.

    def waves(self, tile: _Tile) -> tuple[int, int]:
        """How many tiles are in full waves, and how many are left over."""
        count = self.batch * math.ceil(self.m / tile.m) * math.ceil(self.n / tile.n)
        rest = count % (self.gpu.sms * tile.per_sm)
        return count - rest, rest

    def strip(self, tile: _Tile) -> int:
        """The width in which a block is stored, so that it takes 32 KiB of each SM."""
        _, rows, wide, _ = tile.blocks()
        if tile.transposed:
            return rows
        # A strip that loads waits for that, which costs more than a stage would gain.
        room = 65536 if self.epilogue_loads and tile.per_sm == 1 else 32768
        column = tile.per_sm * rows * self.epilogue_bytes
        return min(wide, max(32, room >> (column - 1).bit_length()))

    def trusted(self, tiles: Sequence[_Tile]) -> list[_Tile]:
        """The tiles that the planner picks from. `kgen tune` may time the others."""
        return [tile for tile in tiles if self.trusts(tile)]

    def trusts(self, tile: _Tile) -> bool:
        prefers_tma = self.gpu.card.prefers_tma
        if tile.tma:
            spills = tile.n >= 384 and self.epilogue_loads
            # Its short rows, if they straddle cache lines too, halve its speed.
            starves = tile.k * self.itemsize < 128 and "straddled" in self.lines
            return prefers_tma and not spills and not starves
        if tile.m * tile.n > 64 * 64 and prefers_tma and not any(self.copies):
            return False  # It is never faster than its like by TMA.
        if tile.persistent and self.batch == 1:  # It serves the short K of attention.
            return False
        # A crowded tile has no registers for anything unusual. And it pays only with
        # two programs on an SM, which takes much shared memory.
        is_usual = self.aligned and self.math == "half" and self.epilogue_bytes == 2
        return not tile.is_crowded or (is_usual and self.gpu.shared > 2**17)

    def fitted(self, tiles: Sequence[_Tile]) -> Iterator[_Tile]:
        """The tiles that this GPU can run, with the stages that shared memory holds."""
        card = self.gpu.card
        for tile in tiles:
            if tile.tma and not (card.has_tma and self.k):
                continue
            room = self.gpu.shared - 2048  # Barriers and vectors need a little.
            if tile.persistent:  # It stores one tile while it loads the next.
                room -= tile.m * self.strip(tile) * self.epilogue_bytes + card.staging
            itemsize = self.itemsize if tile.tma else min(self.itemsize, 4)
            stages = min(tile.stages, room // ((tile.m + tile.n) * tile.k * itemsize))
            if stages and card.stages:  # AMD's two stages take one buffer.
                stages = card.stages
            if stages >= 2:
                yield tile._replace(stages=stages)

    def shortens(self, tiles: int, pieces: float) -> bool:
        """Whether cutting these tiles into pieces leaves the busiest SM less to do."""
        cut, whole = (math.ceil(x * tiles / self.gpu.sms) for x in (pieces, 1))
        return pieces in (2, 4) and cut < pieces * whole

    def schedules(self, tiles: Sequence[_Tile]) -> Iterator[_Schedule]:
        tiles = list(self.fitted(tiles))
        for tile in tiles:
            yield _Schedule(tile)
            wave, (whole, rest) = self.gpu.sms * tile.per_sm, self.waves(tile)
            if whole and rest:
                for tail in tiles:
                    is_alike = tail.m == tile.m and tail.tma == tile.tma
                    if is_alike and self.shortens(rest, pieces=tile.n / tail.n):
                        yield _Schedule(tile, tail=tail)
            # After many waves a split gains too little to be worth its scratch memory.
            if self.may_split and rest and whole <= 2 * wave and tile.n % 32 == 0:
                most = min(wave // rest, self.k // (2 * tile.k))
                yield from (_Schedule(tile, s) for s in (most, most // 2) if s > 1)


class _OneBlockProblem(_Problem):
    """Its ending needs each tile whole, as one block that is not transposed."""

    def trusts(self, tile: _Tile) -> bool:
        """Such an ending needs registers that pointers take, and shared memory that
        two persistent programs take.
        """
        is_tight = tile.persistent and tile.per_sm > 1 if tile.tma else tile.is_crowded
        return super().trusts(tile) and not is_tight

    def schedules(self, tiles: Sequence[_Tile]) -> Iterator[_Schedule]:
        for tile in self.fitted(tiles):
            if tile.blocks() == (1, tile.m, tile.n, 0) and not tile.transposed:
                yield _Schedule(tile)


class _GroupedProblem(_OneBlockProblem):
    """The planner sees a batch of groups of the mean size. No operand is copied."""

    def fitted(self, tiles: Sequence[_Tile]) -> Iterator[_Tile]:
        return super().fitted([x for x in tiles if not (x.tma and any(self.copies))])


class _StackProblem(_Problem):
    """Its K loop takes a tile of one block. No operand is copied."""

    def fitted(self, tiles: Sequence[_Tile]) -> Iterator[_Tile]:
        for tile in super().fitted(tiles):
            is_one_block = (tile.m * tile.n).bit_count() == 1
            if is_one_block and not (tile.tma and any(self.copies)):
                yield tile
