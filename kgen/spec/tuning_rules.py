"""Which entries of tuning a module can hold."""

from kgen.spec.tuning import Entry
from kgen.spec.variant import Spec
from kgen.spec.weights import WEIGHTS

INVARIANT_FLOAT32_K = 32


def why_not_aten(spec: Spec) -> str | None:
    if spec.op.own_kind:
        return f"torch has no product that does what those of {spec.op.name} do"
    if spec.weights:
        return "torch has no product that reads a quantised weight"
    if spec.lora:
        return "torch has no product that adds an adapter's term"
    if spec.batch_invariant:
        return "torch's order of summation depends on M, which --batch-invariant forbids"
    return "torch has no product that fuses this module's epilogue" if spec.epilogue else None


def misfit(spec: Spec, entry: Entry) -> str | None:
    """Why a module cannot hold an entry, as after its header's command was changed."""
    product, schedule = entry.product, entry.schedule
    if not spec.op.product or (spec.op.batched or spec.op.grouped) != bool(product.batch):
        return f"it was not tuned for {spec.op.name}"
    if spec.math:
        return "a module with --math holds no tuning"
    if product.math in WEIGHTS and WEIGHTS[product.math] != spec.weights:
        return f"it was tuned for --weights {product.math}"
    if spec.dtype != "any" and (spec.dtype == "fp32") == (product.math in ("half", *WEIGHTS)):
        return f"it was not tuned for {spec.dtype}"
    if product.loads and not spec.loads_full:
        return "it was tuned for a module that reads a full bias or input"
    if schedule.tile is None:
        return why_not_aten(spec)
    steps = {tile.k for tile in (schedule.tile, schedule.tail) if tile}
    other_step = product.math == "ieee" and steps != {INVARIANT_FLOAT32_K}
    if spec.batch_invariant and (schedule.slices > 1 or other_step):
        return "it changes the order of summation, which --batch-invariant forbids"
    return None
