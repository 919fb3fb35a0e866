"""Requests and their samples

A request is one --shape or one range of a table's rows. It stands for many calls, of
which only samples are made.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable

from kgen.runtime.precompile.flags import _FlagValues
from kgen.runtime.precompile.shapes import _sampled_sizes
from kgen.runtime.table import _NO_BIAS, _TableRow

_MAX_SAMPLES = 100_000  # Some minutes of planning.


@dataclasses.dataclass(frozen=True)
class _Request:
    shape: dict[str, range]  # The sizes of each axis.
    flags: _FlagValues
    row: _TableRow | None = None  # If it is from a table, the first of its rows.


@dataclasses.dataclass(frozen=True)
class _Sample:
    """One size for each axis of a request, with one layout, dtype and form of bias."""

    sizes: dict[str, int]
    layout: str
    dtype: str
    bias_form: str
    flags: _FlagValues
    row: _TableRow | None


def _samples_of(request: _Request) -> Iterable[_Sample]:
    for *sizes, layout, dtype, form in itertools.product(*_sampled_values(request)):
        by_axis = dict(zip(request.shape, sizes, strict=True))
        yield _Sample(by_axis, layout, dtype, form, request.flags, request.row)


def _sampled_values(request: _Request) -> list[list]:
    """Those of each axis, and then the layouts, the dtypes and the forms of bias."""
    axes, flags = "".join(request.shape), request.flags
    sizes = [_sampled_sizes(request.shape[axis], axis, axes) for axis in axes]
    bias_forms = flags.bias_forms or [_NO_BIAS]
    return [*sizes, list(flags.layouts), list(flags.dtypes), list(bias_forms)]


def _within_the_limit(requests: Iterable[_Request]) -> list[_Request]:
    """Counts the samples without making them, so that too many are refused at once."""
    accepted, count = [], 0
    for request in requests:
        count += math.prod(len(values) for values in _sampled_values(request))
        if count > _MAX_SAMPLES:
            raise ValueError(
                f"that takes more calls to plan than the limit of {_MAX_SAMPLES:,}. "
                "Give a wide range for one size and numbers for the others, "
                "or split it into several runs"
            )
        accepted.append(request)
    return accepted
