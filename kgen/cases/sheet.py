"""Reads cases from a CSV file, as a spreadsheet saves it."""

from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from kgen.cases.case import Case, as_usage_error
from kgen.errors import UsageError
from kgen.runtime.table import _COLUMNS, _parse_table, _table_text

SCAN_COLUMNS = ("grads", "count", "flops")  # What `kgen scan` adds for the reader.
MAX_BYTES = 1_000_000


class Sheet(NamedTuple):
    cases: list[Case]
    ignored_columns: list[str]


def read_sheet(path: Path, required: Collection[str] = ("m", "n", "k")) -> Sheet:
    with as_usage_error():
        table = _parse_table(path, _read(path))
    header = table.header
    if missing := [name for name in required if name not in header]:
        raise UsageError(f"{path} has no column {missing[0]}. Its header has: {', '.join(header)}")
    cases = [Case(**asdict(row), origin=f"{path}, line {line}") for line, row in table.rows.items()]
    if "grads" in header:  # A scan's rows may differ in that alone.
        cases = list(dict.fromkeys(cases))
    return Sheet(cases, [name for name in header if name not in ("", *_COLUMNS, *SCAN_COLUMNS)])


def _read(path: Path) -> str:
    try:
        text = _table_text(path, most_characters=MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(text) > MAX_BYTES:
        raise UsageError(f"{path} is over {MAX_BYTES // 10**6} MB. Split it")
    return text
