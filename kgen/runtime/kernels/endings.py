"""The steps that end a tile

Each takes a block of float32 sums, and its origin (m, n) in the result.
"""

import triton
import triton.language as tl

from kgen.runtime.kernels.matrices import _load, _locate, _read, _store


@triton.jit
def _times(block, m, n, factor):
    return block * factor


@triton.jit
def _times_rows(block, m, n, factors):
    return block * _read(factors, m, n, block.shape[0], block.shape[1], "row")


@triton.jit
def _plus(block, m, n, bias, FORM, factor=1.0):
    return block + factor * _read(bias, m, n, block.shape[0], block.shape[1], FORM)


@triton.jit
def _plus_product(block, m, n, low, up):
    """Adds low @ up, where `low` has few columns. It takes a whole block, since strip
    by strip ptxas would run each wgmma by itself.
    """
    for r in range(0, low[2], 16):
        lows = _load(low, m, r, block.shape[0], 16)
        block = tl.dot(lows, _load(up, r, n, 16, block.shape[1]), block, "ieee")
    return block


@triton.jit
def _put(block, m, n, matrix):
    _store(matrix, m, n, block)


@triton.jit
def _put_or_add(block, m, n, matrix, ADD):
    """ADD adds each value once, so the order of a sum stays fixed."""
    if not ADD:
        _store(matrix, m, n, block)
    elif isinstance(matrix, tl.tensor_descriptor):
        matrix.atomic_add([m, n], block)
    else:
        pointers, inside = _locate(matrix, m, n, block.shape[0], block.shape[1])
        tl.atomic_add(pointers, block, inside, sem="relaxed")
