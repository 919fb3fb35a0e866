"""Summing a vector's gradient"""

import triton
import triton.language as tl

from kgen.runtime.kernels.matrices import _locate


@triton.jit
def _add_sums(sums, m, n, block, AXIS: tl.constexpr):
    """Adds a block's sums along AXIS to its slot, which _plan_sums has laid out."""
    _, inside = _locate(sums, m, n, block.shape[0], block.shape[1])
    total = tl.sum(tl.where(inside, block, 0), AXIS, keep_dims=True)
    row, col = (m // block.shape[0], n) if AXIS == 0 else (m, n // block.shape[1])
    pointers, wanted = _locate(sums, row, col, total.shape[0], total.shape[1])
    tl.atomic_add(pointers, total, wanted, sem="relaxed")
