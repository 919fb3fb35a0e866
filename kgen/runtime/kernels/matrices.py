"""Reading and writing blocks of a matrix

A matrix reaches a kernel as a TMA descriptor, on Hopper, or as a tuple of its
pointer, sizes and strides, on any GPU.
"""

import triton
import triton.language as tl


@triton.jit
def _locate(matrix, row, col, ROWS, COLS):
    """The 64-bit addresses of a block of a strided matrix, and which are inside it."""
    base, height, width, row_stride, col_stride = matrix
    rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    # Kept apart from the corner, the offsets are computed once for a whole K loop.
    offsets = rows.to(tl.int64) * row_stride + cols.to(tl.int64) * col_stride
    corner = tl.cast(row, tl.int64) * row_stride + tl.cast(col, tl.int64) * col_stride
    return base + corner + offsets, (rows < -row + height) & (cols < -col + width)


@triton.jit
def _load(matrix, row, col, ROWS, COLS, T: tl.constexpr = False):
    """A block with zeros past the edges. With T, TMA brings its transpose."""
    if isinstance(matrix, tl.tensor_descriptor):
        return matrix.load([col, row] if T else [row, col])
    elif isinstance(matrix[1], tl.tensor_descriptor):  # An operand and its adapter.
        chosen = matrix[0]
        if tl.minimum(row, col) < 0:  # Step -1 of K reads the adapter's first block.
            chosen = matrix[1]
        row, col = tl.maximum(row, -row - ROWS), tl.maximum(col, -col - COLS)
        block = chosen.load(matrix[2:] + ((col, row) if T else (row, col)))
        return block.reshape(COLS if T else ROWS, ROWS if T else COLS)
    elif isinstance(matrix[0], tl.tensor_descriptor):  # With its leading coordinates.
        block = matrix[0].load(matrix[1:] + ((col, row) if T else (row, col)))
        return block.reshape(COLS if T else ROWS, ROWS if T else COLS)
    elif len(matrix) == 2:  # An operand and its adapter, by pointers.
        is_adapter, chosen = tl.minimum(row, col) < 0, ()
        for i in tl.static_range(len(matrix[0])):
            chosen += (tl.where(is_adapter, matrix[1][i], matrix[0][i]),)
        row = tl.where(row < 0, -row - ROWS, row)
        col = tl.where(col < 0, -col - COLS, col)
        pointers, inside = _locate(chosen, row, col, ROWS, COLS)
        return tl.load(pointers, inside, 0)
    else:
        pointers, inside = _locate(matrix, row, col, ROWS, COLS)
        return tl.load(pointers, inside, 0.0)  # Triton casts no integer to fp8.


@triton.jit
def _store(matrix, row, col, block):
    if isinstance(matrix, tl.tensor_descriptor):
        matrix.store([row, col], block.to(matrix.dtype))
    elif isinstance(matrix[0], tl.tensor_descriptor):  # With its leading coordinates.
        block = block.to(matrix[0].dtype).reshape(matrix[0].block_shape)
        matrix[0].store(matrix[1:] + (row, col), block)
    else:
        pointers, inside = _locate(matrix, row, col, block.shape[0], block.shape[1])
        tl.store(pointers, block, inside)


@triton.jit
def _pick(batch, z):
    """Matrix z of a batch. Triton cannot return None, so no matrix at all is (z,)."""
    if batch is None:
        return (z,)
    elif isinstance(batch, tl.tensor_descriptor):
        return batch, z
    else:
        base, height, width, z_stride, row_stride, col_stride = batch
        base += tl.cast(z, tl.int64) * z_stride
        return base, height, width, row_stride, col_stride


@triton.jit
def _read(matrix, m, n, ROWS, COLS, FORM):
    """An input's part of the block at (m, n), in float32. A vector stays a vector."""
    if FORM == "row":  # Read as a matrix, it would take a trip through shared memory.
        block = _load(matrix, m, 0, ROWS, 1).reshape(ROWS)[:, None]
    elif FORM == "column":
        block = _load(matrix, 0, n, 1, COLS).reshape(COLS)[None, :]
    else:
        block = _load(matrix, m, n, ROWS, COLS)
    return block.to(tl.float32)
