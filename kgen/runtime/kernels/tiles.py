"""Where a tile lies"""

import triton
import triton.language as tl


@triton.jit
def _tile_origin(tile, M, N, BM, BN, PIECES=1, GRAIN=0, BAND=16):
    """A swizzle walks a wide result in bands of tile rows, which share the L2 cache."""
    tile, piece = tile // PIECES, tile % PIECES  # A tail cuts each tile into PIECES.
    down, across = tl.cdiv(M, BM), tl.cdiv(N, BN * PIECES)
    # Tiles of 64 rows are faster if neighbours share their columns, however few.
    band = tl.where((across < 8) & (BM != 64), 1, BAND)
    row, col = tl.swizzle2d(0, tile, down, across, band)
    m, n = row * BM, (col * PIECES + piece) * BN
    if GRAIN:  # TMA is slow past an edge, so an edge tile moves back, by GRAINs.
        m = tl.minimum(m, tl.maximum(tl.cdiv(M, GRAIN) * GRAIN - BM, 0))
        n = tl.minimum(n, tl.maximum(tl.cdiv(N, 64) * 64 - BN, 0))
    return m, n


@triton.jit
def _batched_origin(tile, M, N, BM, BN, PIECES=1, GRAIN=0, BAND=16):
    """A tile's matrix and its origin there. One grid axis holds any size of batch."""
    per_matrix = tl.cdiv(M, BM) * tl.cdiv(N, BN * PIECES) * PIECES
    m, n = _tile_origin(tile % per_matrix, M, N, BM, BN, PIECES, GRAIN, BAND)
    return tile // per_matrix, m, n


@triton.jit
def _count_tiles(M, N, BM, BN, B=1):
    """A plan serves a range of sizes, so it may launch programs for more than these."""
    return B * tl.cdiv(M, BM) * tl.cdiv(N, BN)


@triton.jit
def _block_origin(m, n, i, TILE):
    """Of block i of the tile at (m, n). The wide blocks come before the narrow ones."""
    down = (i if i < TILE.parts else i - TILE.parts) * TILE.rows
    across = 0 if i < TILE.parts else TILE.wide
    return (m + across, n + down) if TILE.transposed else (m + down, n + across)


@triton.jit
def _strips(acc, WIDTH):
    """Narrow strips need less shared memory, which leaves room for another stage."""
    strips = (acc,)
    for _ in tl.static_range(3):  # Recursion would put __name__ in Triton's cache key.
        if strips[0].shape[1] > WIDTH:
            halves = ()
            for i in tl.static_range(len(strips)):
                pairs = strips[i].reshape(acc.shape[0], 2, strips[i].shape[1] // 2)
                halves += pairs.permute(0, 2, 1).split()
            strips = halves
    return strips


@triton.jit
def _detached(acc, out):
    """If TMA stored the K loop's very sums, Triton would give them shared memory while
    that loop still held its own, and some tiles would not fit.
    """
    if isinstance(out, tl.tensor_descriptor) and out.dtype == tl.float32:
        acc += 0.0
    return acc


@triton.jit
def _live_part(live, M, K, ALONG_K=False):
    """A product's M and K, once the tokens past the first `live` are cut off."""
    tokens = tl.load(live[0])
    if ALONG_K:
        return tl.where(tokens > 0, M, 0), tl.minimum(K, tokens)
    else:
        return tl.minimum(M, tokens), K
