"""What a scan prints, and its CSV file."""

import csv
import io
import os
from collections import Counter
from collections.abc import Iterator, Sequence

from kgen.cases.sheet import SCAN_COLUMNS
from kgen.scan.advice import command_for
from kgen.scan.rows import Row, Scan, without_lines

COLUMNS = ("op", "batch", "m", "n", "k", "layout", "dtype", "bias", *SCAN_COLUMNS)
HEADER = ",".join(COLUMNS).encode()
NUMBERS = ("share", "batch", "m", "n", "k", "count")
MOST_ROWS = 40
NO_GAIN = "torch is as fast on these, and nothing that follows them can be fused"
ADOPT = "`kgen adopt --script` writes the fused modules for a model, and a patch that calls them."
COMPILED = (
    "torch.compile rewrote some products, and may have hidden others. "
    "To see them as written, scan with TORCH_COMPILE_DISABLE=1."
)


def as_csv(rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
    writer.writeheader()
    writer.writerows(map(_cells, without_lines(rows)))
    return text.getvalue()


def as_text(scan: Scan) -> str:
    parts = _sections(scan.rows) if scan.rows else [["No matrix products were seen."]]
    if scan.compiled:
        parts.append([COMPILED])
    return "\n\n".join("\n".join(lines) for lines in parts)


def _sections(rows: Sequence[Row]) -> list[list[str]]:
    total = sum(row.flops for row in rows)
    commands: Counter[str] = Counter()
    obstacles: Counter[str] = Counter()
    level: Counter[str] = Counter()
    for row in rows:
        if row.obstacle:
            obstacles[f"{row.product.op}: {row.obstacle}"] += row.flops
        elif command := command_for(row):
            commands[command] += row.flops
        else:
            level[NO_GAIN] += row.flops
    calls = sum(row.count for row in rows)
    sections = [[f"Products: {calls:,}. FLOPs: {total:.3g}.", *_table(rows, total)]]
    titled = {"These would gain:": commands, "Leave to torch:": level, "Not served:": obstacles}
    for title, shares in titled.items():
        if shares:
            lines = [f"{_share(flops, total):>6}  {text}" for text, flops in shares.most_common()]
            sections.append([title, *lines])
    return [*sections, [ADOPT]] if any(row.fusion for row in rows) else sections


def _table(rows: Sequence[Row], total: int) -> Iterator[str]:
    names = ["share", *(name for name in COLUMNS if name != "flops"), "line", "then"]
    table = [{name: name for name in names}]
    table += [_cells(row) | _for_the_screen(row, total) for row in rows[:MOST_ROWS]]
    widths = {name: max(len(cells[name]) for cells in table) for name in names}
    for cells in table:
        pad = {name: str.rjust if name in NUMBERS else str.ljust for name in names}
        yield "  ".join(pad[name](cells[name], widths[name]) for name in names).rstrip()
    if rest := rows[MOST_ROWS:]:
        share = _share(sum(row.flops for row in rest), total)
        yield f"{share:>{widths['share']}}  in {len(rest):,} more. -o writes every row"


def _cells(row: Row) -> dict[str, str]:
    values = row.product._asdict() | {"dtype": row.dtype, "grads": row.grads}
    values |= {"count": row.count, "flops": row.flops}
    return {name: "" if values[name] is None else str(values[name]) for name in COLUMNS}


def _for_the_screen(row: Row, total: int) -> dict[str, str]:
    line = row.product.line.removeprefix(os.getcwd() + os.sep).rpartition(f"-packages{os.sep}")[2]
    return {"share": _share(row.flops, total), "line": line, "then": row.fusion}


def _share(flops: int, total: int) -> str:
    return f"{flops / (total or 1):.1%}"
