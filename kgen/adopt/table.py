"""The text of cases.csv."""

from dataclasses import replace

from kgen.adopt.sites import Findings
from kgen.spec.adoption import Adoption

_COLUMNS = "op", "m", "n", "k", "batch", "top", "layout", "dtype", "bias", "given"
_BETWEEN = 16, 256, 2048, 16384  # Enough to bench or tune in minutes. A shim fills the gaps.


def cases_text(adoption: Adoption, findings: Findings, tokens: range | None) -> str:
    dtype = None if adoption.dtype == "any" else adoption.dtype
    cases = [
        replace(shape, m=m, op=spec.function, dtype=dtype, bias=spec.bias and shape.bias)
        for kind, spec in adoption.modules.items()
        for shape in findings.shapes[kind]
        for m in _counts(tokens or _fused_tokens(findings.min_rows[kind], kind == adoption.weights))
    ]
    rows = [[str(getattr(case, name) or "") for name in _COLUMNS] for case in dict.fromkeys(cases)]
    return "".join(f"{','.join(row)}\n" for row in [_COLUMNS, *rows])


def _fused_tokens(min_rows: int, is_quantised: bool) -> range:
    """From the fewest tokens that `swap` fuses, to more than most steps have."""
    if is_quantised:  # Such a layer is for decoding.
        return range(1, 8192 + 1)
    return range(max(min_rows, 1), max(32768, 2 * min_rows) + 1)


def _counts(tokens: range) -> list[int]:
    return sorted({tokens[0], *(m for m in _BETWEEN if m in tokens), tokens[-1]})
