"""grouped_mm: its groups divide the rows of its first operand, or K."""

from typing import NamedTuple

from kgen.codegen.product import Ending, GroupedProduct, Loop, Step, loop_for, store
from kgen.spec.variant import Spec


class GroupedMm(NamedTuple):
    rows: GroupedProduct
    along_k: GroupedProduct


def describe(spec: Spec) -> GroupedMm:
    loop = loop_for(spec.dtypes)
    summary = "Each group's rows of `left` times its own matrix of `right`."
    rows = GroupedProduct("rows", loop, stored_in("_ending_at(out, end)"), summary)
    return GroupedMm(rows, along_k("along_k", loop))


def stored_in(view: str) -> Ending:
    """`view` is the part of `out` that the tile lies in."""
    return Ending(on_block=[Step("into", view)], on_strip=[store("_put", "into")])


def along_k(name: str, loop: Loop) -> GroupedProduct:
    return GroupedProduct(
        name,
        loop,
        stored_in("_pick(out, group)"),
        summary="The transpose of each group's rows of `left`, times the same rows of `right`.",
        left="_ending_at(left, end, T=True)",
        right="_ending_at(right, end)",
        along_k=True,
    )
