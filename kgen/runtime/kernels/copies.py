"""Copying an operand into aligned rows, which are padded with zeros"""

import triton
import triton.language as tl

from kgen.runtime.kernels.matrices import _load, _pick, _store
from kgen.runtime.kernels.tiles import _batched_origin, _tile_origin


@triton.jit
def _copy_kernel(source, target, M, N, BM: tl.constexpr, BN: tl.constexpr):
    m, n = _tile_origin(tl.program_id(0), M, N, BM, BN, BAND=1)
    _store(target, m, n, _load(source, m, n, BM, BN))


@triton.jit
def _copy_batch_kernel(source, target, M, N, BM: tl.constexpr, BN: tl.constexpr):
    z, m, n = _batched_origin(tl.program_id(0), M, N, BM, BN, BAND=1)
    _store(_pick(target, z), m, n, _load(_pick(source, z), m, n, BM, BN))
