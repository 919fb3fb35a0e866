"""Which optional pieces of the runtime a file holds. The shared runtime holds them all."""

from dataclasses import dataclass

from kgen.codegen.backward import Backward


@dataclass(frozen=True)
class Holdings:
    batches: bool = True  # Matrices with a third dimension: a batch, or float32's planes.
    tf32: bool = True
    sums: bool = True  # Atomic sums, for a vector's gradient.
    pre: bool = True
    numbers: bool = True
    any_rank: bool = True
    approximations: bool = True
    invariance: bool = True
    empties: bool = True  # An op has several results, of which some may be unwanted.
    epilogues: bool = True


def holdings(back: Backward) -> Holdings:
    v, spec = back.v, back.v.spec
    float32_products = spec.op.product and "fp32" in spec.dtypes
    return Holdings(
        batches=spec.op.batched or float32_products,
        tf32=float32_products,
        sums=bool(back.sums),
        pre=v.keeps_pre,
        numbers=bool(v.numbers),
        any_rank=spec.op.any_rank,
        approximations=v.approximates or back.approximates,
        invariance=spec.batch_invariant,
        empties=v.keeps_pre or back.chooses,
        epilogues=v.switchable,
    )
