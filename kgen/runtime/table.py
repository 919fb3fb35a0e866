"""A table of cases, as a spreadsheet saves it

`kgen bench`, `kgen tune` and the shims all read their --cases with this. A fault in a
table is a ValueError that names the file and the line.
"""

import collections.abc
import csv
import dataclasses
import io
import re
from collections.abc import Iterable
from pathlib import Path

_COLUMNS = (
    "m", "n", "k", "batch", "layout", "op", "dtype", "bias", "suite", "top", "given",
)  # fmt: skip
_COLUMN_ALIASES = {"b": "batch", "groups": "batch"}
_DELIMITERS = ",;\t|"
_MAX_SIZE = 2**31 - 1
# Thousands may be grouped, but not by dots: 4.000 could as well be 4.
_WHOLE_NUMBER = r"\+?(\d+|[1-9]\d{0,2}(?:[,'\u2019\s]\d{3})+)(?:[.,]00?)?"

_NO_BIAS = "none"
# For each column of words, what it may hold, and the other spellings of each word.
_SPELLINGS: dict[str, dict[str, list[str]]] = {
    "layout": {"NN": [], "NT": [], "TN": [], "TT": []},
    "dtype": {
        "bf16": ["bfloat16", "torch.bfloat16"],
        "fp16": ["float16", "torch.float16", "half", "torch.half"],
        "fp32": ["float32", "torch.float32", "float", "torch.float"],
    },
    "bias": {"row": ["mx1"], "column": ["1xn"], "full": ["mxn"], _NO_BIAS: []},
}


@dataclasses.dataclass(frozen=True)
class _TableRow:
    """An empty cell is None."""

    m: int
    n: int
    k: int | None = None
    batch: int | None = None
    top: int | None = None
    layout: str | None = None
    dtype: str | None = None
    bias: str | None = None
    op: str | None = None
    suite: str | None = None
    given: str | None = None


@dataclasses.dataclass(frozen=True)
class _Table:
    header: list[str]  # In lower case, with the columns that kgen does not know.
    rows: dict[int, _TableRow]  # By their line numbers.


def _table_text(path: str | Path, most_characters: int | None = None) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return file.read(most_characters)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as CSV UTF-8") from None


def _parse_table(path: str | Path, text: str) -> _Table:
    header, lines = _find_header(path, text)
    if doubled := [name for name in _COLUMNS if header.count(name) > 1]:
        raise ValueError(f"{path} has the column {doubled[0]} twice. Remove one")
    rows = {}
    for number, cells in lines:
        try:
            rows[number] = _parse_row(header, cells)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not rows:
        raise ValueError(f"{path} has a header but no cases. Add a row for each shape")
    return _Table(header, rows)


def _find_header(
    path: str | Path, text: str
) -> tuple[list[str], Iterable[tuple[int, list[str]]]]:
    """The first line that names m and n, and the lines below it. A title is skipped."""
    for delimiter in _DELIMITERS:
        lines = _filled_lines(path, text, delimiter)
        for _, cells in lines:
            header = [_COLUMN_ALIASES.get(cell.lower(), cell.lower()) for cell in cells]
            if "m" in header and "n" in header:
                return header, lines
    raise ValueError(
        f"{path} has no header that names the columns m and n. Add one: m,n,k"
    )


def _filled_lines(
    path: str | Path, text: str, delimiter: str
) -> collections.abc.Iterator[tuple[int, list[str]]]:
    """The number and the cells of each line that is neither empty nor a comment."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not cells[0].startswith("# "):
                yield reader.line_num, cells
    except csv.Error as error:
        place = f"{path}, line {reader.line_num}"
        raise ValueError(f"{place}: {error}. Save it as CSV UTF-8") from None


def _parse_row(header: list[str], cells: list[str]) -> _TableRow:
    if any(cells[len(header) :]):
        raise ValueError("more cells than the header. Quote a cell that holds a comma")
    if cells[0].lower() in ("total", "sum"):
        raise ValueError("a row of totals is not a case. Remove it")
    filled = {name: cell for name, cell in zip(header, cells, strict=False) if cell}

    def size(column: str) -> int:
        if column not in filled:
            raise ValueError(f"{column} is empty. Fill it in, or remove the row")
        number = re.fullmatch(_WHOLE_NUMBER, filled[column])
        digits = re.sub(r"\D", "", number[1]) if number else filled[column]
        try:
            return _parse_size(digits)
        except ValueError as error:
            raise ValueError(f"in column {column}, {error}") from None

    def word(column: str) -> str | None:
        return _parse_word(column, filled[column]) if column in filled else None

    return _TableRow(
        m=size("m"),
        n=size("n"),
        k=size("k") if "k" in filled else None,
        batch=size("batch") if "batch" in filled else None,
        top=size("top") if "top" in filled else None,
        layout=word("layout"),
        dtype=word("dtype"),
        bias=word("bias"),
        op=filled.get("op"),
        suite=filled.get("suite"),
        given=filled.get("given"),
    )


def _parse_size(digits: str) -> int:
    if not (digits.isascii() and digits.isdigit()):
        raise ValueError(f"{digits!r} is not a size; write a whole number such as 4096")
    if len(digits) > 20 or not 1 <= int(digits) <= _MAX_SIZE:
        raise ValueError(f"a size must be from 1 to {_MAX_SIZE}, not {digits[:20]}")
    return int(digits)


def _parse_word(column: str, text: str) -> str:
    words = _SPELLINGS[column]
    for word, other_spellings in words.items():
        if text.lower() in (word.lower(), *other_spellings):
            return word
    raise ValueError(f"a {column} is one of {', '.join(words)}; got {text!r}")
