"""Shapes, and the few sizes that stand for a range"""

import math
import re
from collections.abc import Iterable, Sequence

from kgen.runtime.planner.problems import _rounded

_GivenShape = str | Sequence[int | range]


def _parse_shape(shape: _GivenShape, axes: str) -> dict[str, range]:
    """The sizes of each axis."""
    parts = shape if isinstance(shape, tuple | list) else str(shape).split(",")
    ranges = [_parse_range(part) for part in parts]
    if len(ranges) != len(axes) or not all(each and each[0] > 0 for each in ranges):
        rule = "each a size from 1 up or a rising range such as 1-8192"
        raise ValueError(f"--shape {shape}: give {','.join(axes)}, {rule}")

    largest = [each[-1] for each in ranges]
    values_in_a_tensor = math.prod(largest)
    if "K" in axes:  # Each matrix of a product lacks one of M, N and K.
        values_in_a_tensor //= min(largest[-3:])
    if max(largest) > 2**31 - 2**12 or values_in_a_tensor > 2**40:
        raise ValueError(f"--shape {shape} is too large for any GPU")
    return dict(zip(axes, ranges, strict=True))


def _parse_range(size: str | int | range) -> range:
    """Empty if it is neither a size nor a rising range."""
    if isinstance(size, range):
        return size if size.step > 0 else range(0)
    if ends := re.fullmatch(r" *(\d+)(?:-(\d+))? *", str(size)):
        first, last = ends[1], ends[2] or ends[1]
        return range(int(first), int(last) + 1)
    return range(0)


def _sampled_sizes(sizes: range, axis: str, axes: str) -> list[int]:
    """The few sizes that between them reach every kernel that all of `sizes` do.

    A plan sees only a rounded size, and Triton sees whether a size is 1 and how it
    divides by 16. The first and last of each kind stand on both sides of any limit.
    """
    found: set[int] = set()
    while sizes:
        rounded = _size_in_a_plan(sizes[0], axis, axes)
        count = (rounded - sizes[0]) // sizes.step + 1
        alike, sizes = sizes[:count], sizes[count:]
        found |= _first_of_each_kind(alike[:17])  # Any 16 sizes above 1 have them all.
        found |= _first_of_each_kind(reversed(alike[-16:]))
    return sorted(found)


def _size_in_a_plan(size: int, axis: str, axes: str) -> int:
    if "K" not in axes:  # An elementwise kernel's block is the next power of two.
        return 2 ** (size - 1).bit_length()
    return _rounded(size, least=1 if axis == "B" else 16)


def _first_of_each_kind(sizes: Iterable[int]) -> set[int]:
    firsts: dict[tuple[bool, int], int] = {}
    for size in sizes:
        kind = size == 1, math.gcd(size, 16)
        firsts.setdefault(kind, size)
    return set(firsts.values())
