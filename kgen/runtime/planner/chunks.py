"""Padded rows, and how many tokens of a loss are taken at a time"""


def _padded(size: int) -> int:
    return (size + 63) // 64 * 64  # So that each row of terms starts on a cache line.


def _chunk_rows(vocabulary: int, itemsize: int, has_slopes: bool, limit: int) -> int:
    """As many tokens as `limit` bytes hold terms for, in whole tiles if it can.

    Slopes are held beside the terms to train through an epilogue with label smoothing.
    """
    each = 10 if itemsize == 4 else 2  # Bytes. In float32, TMA's planes count too.
    if has_slopes:
        each += itemsize
    rows = limit // (_padded(vocabulary) * each)
    return rows // 128 * 128 or max(rows // 8 * 8, 8)
