"""Which entries a module can hold, and each as a row of its table `_TUNED`."""

from dataclasses import astuple

from kgen.spec import Spec
from kgen.tuning import Entry
from kgen.variables import Side, Variables

INVARIANT_FLOAT32_K = 32


def why_not_aten(spec: Spec) -> str | None:
    if spec.batch_invariant:
        return "torch's order of summation depends on M, which --batch-invariant forbids"
    return "torch has no product that fuses this module's epilogue" if spec.epilogue else None


def misfit(spec: Spec, entry: Entry) -> str | None:
    """Why a module cannot hold an entry, as after its header's command was changed."""
    product, schedule = entry.product, entry.schedule
    if not spec.op.product or spec.op.batched != bool(product.batch):
        return f"it was not tuned for {spec.op.name}"
    if spec.dtype != "any" and (spec.dtype == "fp32") == (product.math == "half"):
        return f"it was not tuned for {spec.dtype}"
    if product.loads and not _loads_full(spec):
        return "it was tuned for a module that reads a full bias or input"
    if schedule.tile is None:
        return why_not_aten(spec)
    steps = {tile.k for tile in (schedule.tile, schedule.tail) if tile}
    other_step = product.math == "ieee" and steps != {INVARIANT_FLOAT32_K}
    if spec.batch_invariant and (schedule.slices > 1 or other_step):
        return "it changes the order of summation, which --batch-invariant forbids"
    return None


def row(spec: Spec, entry: Entry) -> dict[str, object]:
    """The arguments of the module's `_Tuned`."""
    product, schedule = entry.product, entry.schedule
    fields = {
        "gpu": ((product.gpu, product.sms), True),
        "math": (product.math, "fp32" in spec.dtypes),
        "layout": (product.layout, True),
        "aligned": (product.aligned, True),
        "staged": (product.staged, True),
        "loads": (product.loads, _loads_full(spec)),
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


def _loads_full(spec: Spec) -> bool:
    inputs = spec.epilogue.inputs if spec.epilogue else ()
    return Variables(spec, {x.name: Side(x.name, x.name, x.form) for x in inputs}).loads_full
