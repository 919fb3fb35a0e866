"""The tiles that the planner chooses among"""

import math
from typing import NamedTuple


class _Tile(NamedTuple):
    """A piece of the result that one program computes."""

    m: int
    n: int
    k: int
    warps: int
    stages: int  # Steps of K whose loads are in flight.
    per_sm: int  # Programs that share an SM.
    tma: bool  # Whether it loads by TMA or by pointers.
    persistent: bool  # Whether a program takes many tiles, and loads while it stores.
    transposed: bool  # Whether it is computed that way: wgmma takes rows by 64s.

    @property
    def is_crowded(self) -> bool:
        """Whether its sums take half of the registers that a thread can have."""
        return self.m * self.n >= 128 * 32 * self.warps

    def blocks(self) -> tuple[int, int, int, int]:
        """Triton's blocks are powers of two, so a tile of 64 x 192 is two of them:
        | rows x wide: 64 x 128 | rows x narrow: 64 x 64 |   stacked `parts` high
        """
        height, width = (self.n, self.m) if self.transposed else (self.m, self.n)
        rows, wide = math.gcd(height, 256), 2 ** (width.bit_length() - 1)
        return height // rows, rows, wide, width - wide


# Each tile, and its pace: the time that it really takes, over the cost model's.
_PACES = {
    #       m    n    k  warps stages per_sm tma    persistent transposed  pace
    _Tile(128, 256,  64, 8,    4,     1,     True,  True,      False):     1.03,
    _Tile(128, 128,  64, 4,    6,     1,     True,  True,      False):     1.01,
    _Tile(128, 128,  64, 4,    3,     2,     True,  True,      False):     0.99,
    _Tile(128,  64,  64, 4,    4,     2,     True,  True,      False):     0.94,
    _Tile( 64, 128,  64, 4,    4,     2,     True,  True,      False):     1.01,
    _Tile(192, 128,  64, 4,    5,     1,     True,  False,     False):     1.04,
    _Tile( 64, 384,  64, 4,    4,     1,     True,  False,     False):     0.99,
    _Tile(192, 128,  32, 4,    5,     2,     True,  False,     False):     0.98,
    _Tile(320,  64,  64, 4,    4,     1,     True,  False,     True):      1.05,
    _Tile( 64, 320,  64, 4,    4,     1,     True,  False,     False):     0.97,
    _Tile(160, 128,  64, 4,    3,     2,     True,  False,     True):      1.03,
    _Tile( 64, 320,  32, 4,    4,     2,     True,  False,     False):     0.96,
    _Tile(144, 128,  64, 4,    3,     2,     True,  False,     True):      1.03,
    _Tile( 64, 256,  64, 4,    5,     1,     True,  False,     False):     1.01,
    _Tile(128, 128,  64, 4,    3,     2,     True,  False,     False):     0.99,
    _Tile( 64, 192,  64, 4,    7,     1,     True,  False,     False):     0.97,
    _Tile( 64, 160,  64, 4,    7,     1,     True,  False,     False):     1.03,
    _Tile(128,  64, 128, 4,    4,     1,     True,  False,     False):     0.99,
    _Tile( 64, 128, 128, 4,    4,     1,     True,  False,     False):     1.02,
    _Tile( 64, 128,  64, 4,    3,     3,     True,  False,     False):     0.93,
    _Tile( 64,  64, 128, 4,    7,     1,     True,  False,     False):     1.05,
    _Tile( 32, 128, 128, 4,    5,     1,     True,  False,     True):      0.96,
    _Tile( 32,  64, 256, 4,    4,     1,     True,  False,     True):      1.12,
    _Tile(128, 128,  32, 4,    4,     2,     False, True,      False):     1.25,
    _Tile(128, 128,  64, 4,    3,     2,     False, False,     False):     0.97,
    _Tile(128, 128,  64, 8,    3,     2,     False, False,     False):     1.03,
    _Tile( 64, 128,  64, 4,    3,     3,     False, False,     False):     0.93,
    _Tile( 64,  64,  64, 4,    3,     4,     False, False,     False):     0.97,
    _Tile( 16,  64, 256, 4,    5,     1,     False, False,     True):      1.06,
    _Tile( 16,  64, 128, 4,    5,     2,     False, False,     True):      0.96,
    _Tile( 32,  32,  64, 1,    2,     8,     False, False,     False):     1.00,
}  # fmt: skip
_TILES = tuple(_PACES)

# One K step for all keeps the order of summation the same.
_FLOAT32_TILES: tuple[_Tile, ...] = (
    #       m    n   k  warps stages per_sm tma    persistent transposed
    _Tile(128, 128, 32, 8,    4,     1,     True,  False,     False),
    _Tile( 64,  64, 32, 4,    4,     2,     True,  False,     False),
    _Tile( 64,  64, 32, 4,    3,     2,     False, False,     False),
    _Tile( 16,  64, 32, 4,    4,     2,     False, False,     False),
)  # fmt: skip

# TF32 takes twice the shared memory, and so half the step. Its tiles are single blocks.
_TF32_TILES = tuple(
    tile._replace(k=tile.k // 2)
    for tile in _TILES
    if (tile.m * tile.n).bit_count() == 1 and tile.k >= 64
)

# For 8-bit operands, of which a step of K takes twice as many.
_BYTE_TILES = (
    #       m    n    k  warps stages per_sm tma    persistent transposed
    _Tile(128, 256, 128, 8,    4,     1,     True,  True,      False),
    _Tile(128, 128, 128, 4,    3,     2,     True,  True,      False),
    _Tile(128, 128, 128, 4,    3,     2,     True,  False,     False),
    _Tile(128, 128, 128, 8,    4,     1,     True,  False,     False),
    _Tile( 64, 128, 128, 4,    4,     2,     True,  False,     False),
    _Tile( 64, 128, 256, 4,    4,     1,     True,  False,     False),
    _Tile( 64,  64, 256, 4,    6,     1,     True,  False,     False),
    _Tile(128, 128, 128, 8,    3,     1,     False, False,     False),
    _Tile( 64,  64, 128, 4,    3,     4,     False, False,     False),
    _Tile( 16,  32, 256, 4,    5,     2,     False, False,     False),
)  # fmt: skip

_GROUP_TILES = (
    #       m    n    k  warps stages per_sm tma    persistent transposed
    _Tile(128, 256,  64, 8,    4,     1,     True,  True,      False),
    _Tile(128, 128,  64, 4,    3,     2,     True,  False,     False),
    _Tile( 64, 128, 128, 4,    4,     1,     True,  True,      False),
    _Tile(128, 128,  64, 8,    3,     2,     False, False,     False),
    _Tile( 64,  64,  64, 4,    3,     4,     False, False,     False),
    _Tile( 16,  64, 128, 4,    4,     2,     False, False,     False),
)  # fmt: skip
