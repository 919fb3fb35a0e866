"""Which optional pieces of the runtime a file holds. The shared runtime holds them all."""

from dataclasses import dataclass, replace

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
    adapters: bool = True
    plain_tiles: bool = True  # Tiles and blocks of matrices whose sizes the host knows.


def holdings(back: Backward) -> Holdings:
    v, spec, epilogue = back.v, back.v.spec, back.v.spec.epilogue
    float32_products = spec.op.product and "fp32" in spec.dtypes
    found = Holdings(
        batches=spec.op.batched or float32_products,
        tf32=float32_products,
        sums=bool(back.sums),
        pre=v.keeps_pre or (spec.lora and spec.backward),
        numbers=bool(v.numbers) or spec.lora,
        any_rank=spec.op.any_rank,
        approximations=v.approximates or back.approximates,
        invariance=spec.batch_invariant,
        empties=v.keeps_pre or back.chooses,
        epilogues=v.switchable,
        adapters=spec.lora and spec.dtype != "fp32",
    )
    if spec.op.own_kind:  # It has its own backward pass, and keeps several tensors for it.
        keeps = spec.backward and spec.op.family != "grouped_mm"
        return replace(
            found,
            batches=found.batches or spec.op.grouped,
            sums=False,
            pre=keeps,
            numbers=spec.op.kind == "loss",
            approximations=v.approximates or bool(epilogue and epilogue.gradients_approximate),
            empties=keeps,
            epilogues=False,
            plain_tiles=not spec.op.grouped,
        )
    return found
