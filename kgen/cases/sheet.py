"""Reads cases from a CSV file, as a spreadsheet saves it."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from kgen.cases.case import Case, parse_bias, parse_dtype, parse_layout, parse_size
from kgen.errors import UsageError

COLUMNS = ("m", "n", "k", "batch", "layout", "op", "dtype", "bias", "suite", "top")
SCAN_COLUMNS = ("grads", "count", "flops")  # What `kgen scan` adds for the reader.
ALIASES = {"b": "batch", "groups": "batch"}
DELIMITERS = ",;\t|"
MAX_BYTES = 1_000_000
# Thousands may be grouped, but not by dots: 4.000 could as well be 4.
WHOLE_NUMBER = re.compile(r"\+?(\d+|[1-9]\d{0,2}(?:[,'’\s]\d{3})+)(?:[.,]00?)?")

Rows = Iterator[tuple[int, list[str]]]  # Each with its line number.


class Sheet(NamedTuple):
    cases: list[Case]
    ignored_columns: list[str]


def read_sheet(path: Path, required: Collection[str] = ("m", "n", "k")) -> Sheet:
    header, rows = _find_header(path, _read(path))
    if missing := [name for name in required if name not in header]:
        raise UsageError(f"{path} has no column {missing[0]}. Its header has: {', '.join(header)}")
    if doubled := [name for name in COLUMNS if header.count(name) > 1]:
        raise UsageError(f"{path} has the column {doubled[0]} twice. Remove one")
    cases = []
    for line, cells in rows:
        origin = f"{path}, line {line}"
        try:
            if any(cells[len(header) :]):
                raise UsageError("more cells than the header. Quote a cell that holds a comma")
            if cells[0].lower() in ("total", "sum"):
                raise UsageError("a row of totals is not a case. Remove it")
            cases.append(_case(dict(zip(header, cells, strict=False)), origin))
        except UsageError as error:
            raise UsageError(f"{origin}: {error}") from None
    if not cases:
        raise UsageError(f"{path} has a header but no cases. Add a row for each shape")
    if "grads" in header:  # A scan's rows may differ in that alone.
        cases = list(dict.fromkeys(cases))
    return Sheet(cases, [name for name in header if name not in ("", *COLUMNS, *SCAN_COLUMNS)])


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as CSV UTF-8") from None
    if len(text) > MAX_BYTES:
        raise UsageError(f"{path} is over {MAX_BYTES // 10**6} MB. Split it")
    return text


def _find_header(path: Path, text: str) -> tuple[list[str], Rows]:
    """The first row that names m and n gives the delimiter. A title above it is passed over."""
    for delimiter in DELIMITERS:
        rows = _rows(path, text, delimiter)
        for _, cells in rows:
            header = [ALIASES.get(cell.lower(), cell.lower()) for cell in cells]
            if {"m", "n"} <= set(header):
                return header, rows
    raise UsageError(f"{path} has no header that names the columns m and n. Add one: m,n,k")


def _rows(path: Path, text: str, delimiter: str) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not cells[0].startswith("# "):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}. Save it as CSV UTF-8") from None


def _case(row: Mapping[str, str], origin: str) -> Case:
    cells = {name: cell for name, cell in row.items() if cell}
    return Case(
        m=_size("m", cells),
        n=_size("n", cells),
        k=_size("k", cells) if "k" in cells else None,
        batch=_size("batch", cells) if "batch" in cells else None,
        layout=parse_layout(cells.get("layout")),
        op=cells.get("op"),
        dtype=parse_dtype(cells.get("dtype")),
        bias=parse_bias(cells.get("bias")),
        suite=cells.get("suite"),
        top=_size("top", cells) if "top" in cells else None,
        origin=origin,
    )


def _size(column: str, cells: Mapping[str, str]) -> int:
    if column not in cells:
        raise UsageError(f"{column} is empty. Fill it in, or remove the row")
    number = WHOLE_NUMBER.fullmatch(cells[column])
    try:
        return parse_size(re.sub(r"\D", "", number[1]) if number else cells[column])
    except UsageError as error:
        raise UsageError(f"in column {column}, {error}") from None
