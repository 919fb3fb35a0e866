"""Each entry of tuning as a row of a module's table `_TUNED`."""

from dataclasses import astuple

from kgen.spec.tuning import Entry
from kgen.spec.variant import Spec


def row(spec: Spec, entry: Entry) -> dict[str, object]:
    """The arguments of the module's `_Tuned`."""
    product, schedule = entry.product, entry.schedule
    fields = {
        "gpu": ((product.gpu, product.sms), True),
        "math": (product.math, "fp32" in spec.dtypes),
        "layout": (product.layout, True),
        "aligned": (product.aligned, True),
        "staged": (product.staged, True),
        "loads": (product.loads, spec.loads_full),
        "batch": (product.batch, spec.op.batched),
        "m": (entry.rows, True),
        "n": (product.n, True),
        "k": (product.k, True),
        "tile": (schedule.tile and astuple(schedule.tile), schedule.tile),
        "slices": (schedule.slices, schedule.slices > 1),
        "tail": (schedule.tail and astuple(schedule.tail), schedule.tail),
        "by_torch": (True, not schedule.tile),
    }
    return {name: value for name, (value, present) in fields.items() if present}


def written_row(spec: Spec, entry: Entry) -> list[str]:
    return [f"{name}={value!r}".replace("'", '"') for name, value in row(spec, entry).items()]
