"""From shapes and tables to the samples to plan"""

from collections.abc import Iterable
from pathlib import Path

from kgen.runtime.precompile.families.plain import _PlainFamily
from kgen.runtime.precompile.flags import _FlagValues
from kgen.runtime.precompile.requests import (
    _Request,
    _Sample,
    _samples_of,
    _within_the_limit,
)
from kgen.runtime.precompile.rows import _table_requests
from kgen.runtime.precompile.shapes import _GivenShape, _parse_shape


def _all_samples(
    family: _PlainFamily,
    flags: _FlagValues,
    shapes: Iterable[_GivenShape],
    tables: Iterable[str | Path],
) -> list[_Sample]:
    axes = family.facts.axes
    given = [_Request(_parse_shape(shape, axes), flags) for shape in shapes]
    for path in tables:
        given += _table_requests(path, family, flags)
    # A family may take long to add to a request, so these are counted first.
    given = _within_the_limit(given)
    requests = _within_the_limit(x for each in given for x in family.requests(each))
    return [sample for request in requests for sample in _samples_of(request)]
