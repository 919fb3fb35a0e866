"""From a table's rows to requests"""

import dataclasses
from pathlib import Path

from kgen.runtime.precompile.facts import _ModuleFacts
from kgen.runtime.precompile.families.plain import _PlainFamily
from kgen.runtime.precompile.flags import _FlagValues
from kgen.runtime.precompile.progress import _say
from kgen.runtime.precompile.requests import _Request
from kgen.runtime.precompile.shapes import _parse_shape
from kgen.runtime.table import _NO_BIAS, _parse_table, _table_text, _TableRow


def _table_requests(
    path: str | Path, family: _PlainFamily, flags: _FlagValues
) -> list[_Request]:
    """Rows that differ only in m are one request, for the range that they span."""
    facts, rows = family.facts, _parse_table(path, _table_text(path)).rows.values()
    fitting = [row for row in rows if _row_fits(row, family)]
    if not fitting:
        what = f"op, dtype, bias and sizes ({','.join(family.size_columns())})"
        raise ValueError(f"no row of {path} fits {facts.module} in {what}")
    _say(f"{path}: passed over {len(rows) - len(fitting)} of {len(rows)} rows")

    groups: dict[tuple, list[_TableRow]] = {}
    for row in fitting:
        sizes = row.batch or 1, row.n, row.k, row.top
        key = *sizes, row.layout, row.dtype, row.bias, row.given
        groups.setdefault(key, []).append(row)
    return [_request_of_rows(group, facts, flags) for group in groups.values()]


def _row_fits(row: _TableRow, family: _PlainFamily) -> bool:
    """Whether `kgen bench` would run this row on the module."""
    facts = family.facts
    names = [name.lower() for name in (facts.module, facts.function, facts.op) if name]
    if row.op and row.op.lower() not in names:
        return False
    if row.dtype and row.dtype not in facts.dtypes:
        return False
    if row.bias == _NO_BIAS:
        if facts.bias and not facts.is_like_linear:
            return False
    elif row.bias and row.bias not in facts.bias_forms:
        return False

    sizes = {"batch": row.batch, "m": row.m, "n": row.n, "k": row.k, "top": row.top}
    if row.batch == 1 and "B" not in facts.axes:
        del sizes["batch"]
    filled = [column for column in sizes if sizes[column]]
    return filled == family.size_columns() and family.can_run(row)


def _request_of_rows(
    rows: list[_TableRow], facts: _ModuleFacts, flags: _FlagValues
) -> _Request:
    """A filled cell replaces its flag."""
    row = rows[0]
    if row.layout and "layout" in facts.flags:
        flags = dataclasses.replace(flags, layouts=[row.layout])
    if row.dtype:
        flags = dataclasses.replace(flags, dtypes=[row.dtype])
    if row.bias and facts.is_like_linear:
        flags = dataclasses.replace(flags, no_bias=row.bias == _NO_BIAS)
    if row.bias and row.bias != _NO_BIAS:
        flags = dataclasses.replace(flags, bias_forms=[row.bias])

    every_m = [each.m for each in rows]
    m = f"{min(every_m)}-{max(every_m)}"
    sizes = {"B": row.batch, "M": m, "N": row.n, "K": row.k}
    shape = ",".join(str(sizes[axis]) for axis in facts.axes)
    return _Request(_parse_shape(shape, facts.axes), flags, row)
