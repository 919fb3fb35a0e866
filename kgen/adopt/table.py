"""The text of cases.csv."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kgen.cases.case import Case
from kgen.spec.adoption import Adoption

_COLUMNS = "op", "m", "n", "k", "batch", "top", "layout", "dtype", "bias"
_BETWEEN = 16, 256, 2048, 16384  # Enough to bench or tune in minutes. A shim fills the gaps.


def cases_text(adoption: Adoption, shapes: Mapping[str, Sequence[Case]], tokens: range) -> str:
    counts = sorted({tokens[0], *(m for m in _BETWEEN if m in tokens), tokens[-1]})
    dtype = None if adoption.dtype == "any" else adoption.dtype
    cases = [
        replace(shape, m=m, op=spec.function, dtype=dtype, bias=spec.bias and shape.bias)
        for kind, spec in adoption.modules.items()
        for shape in shapes[kind]
        for m in counts
    ]
    rows = [[str(getattr(case, name) or "") for name in _COLUMNS] for case in dict.fromkeys(cases)]
    return "".join(f"{','.join(row)}\n" for row in [_COLUMNS, *rows])
