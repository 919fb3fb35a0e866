"""Each entry of tuning as a row of a module's table `_TUNED`."""

from dataclasses import astuple
from typing import Any

from kgen.spec.tuning import Entry


def row(entry: Entry) -> dict[str, Any]:
    """The arguments of the module's `_Tuned`."""
    product, schedule = entry.product, entry.schedule
    fields: dict[str, Any] = {
        "gpu": (product.gpu, product.sms),
        "math": product.math,
        "layout": product.layout,
        "aligned": product.aligned,
        "epilogue": (product.staged, product.loads),
        "batch": product.batch or 1,
        "m": entry.rows,
        "n": product.n,
        "k": product.k,
    }
    if schedule.tile:
        fields["tile"] = astuple(schedule.tile)
    if schedule.slices > 1:
        fields["slices"] = schedule.slices
    if schedule.tail:
        fields["tail"] = astuple(schedule.tail)
    return fields
