"""Expressions as graphs in which equal terms are one node."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

COMPARISONS = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}  # And mirrors.
FP32_SMALLEST, FP32_LARGEST = 2.0**-126, (2 - 2.0**-23) * 2.0**127


@dataclass(frozen=True, eq=False)
class Node:
    """Build one with the functions below: they make equal nodes identical."""

    op: str  # "number", "tensor", "scalar", an operator's symbol or a function's name.
    args: tuple["Node", ...] = ()
    name: str = ""
    value: float = 0.0
    tensors: frozenset[str] = frozenset()  # The tensors that it is computed from.

    @property
    def is_number(self) -> bool:
        return self.op == "number"

    def __add__(self, other: "Node") -> "Node":
        if other.op == "negate":
            return self - other.args[0]
        return number(2) * self if other is self else apply("+", self, other)

    def __sub__(self, other: "Node") -> "Node":
        return apply("-", self, other)

    def __mul__(self, other: "Node") -> "Node":
        if number(1) in (self, other):
            return other if self is number(1) else self
        return apply("*", self, other)

    def __truediv__(self, other: "Node") -> "Node":
        if other.tensors or (other.is_number and not fits_fp32(1 / other.value)):
            return apply("/", self, other)
        # One division for the whole block, as torch on CUDA does it.
        return self if other is number(1) else self * apply("inverse", other)

    def __pow__(self, other: "Node") -> "Node":
        return self if other is number(1) else apply("**", self, other)

    def __neg__(self) -> "Node":
        return self.args[0] if self.op == "negate" else apply("negate", self)


@cache
def apply(op: str, *args: Node) -> Node:
    if op in COMPARISONS and args[0].is_number and not args[1].is_number:
        return apply(COMPARISONS[op], args[1], args[0])
    return Node(op, args, tensors=frozenset().union(*(arg.tensors for arg in args)))


@cache
def tensor(name: str) -> Node:
    return Node("tensor", name=name, tensors=frozenset({name}))


@cache
def scalar(name: str) -> Node:
    return Node("scalar", name=name)


def number(value: float) -> Node:
    return _number(value + 0.0)  # One key for 1 and 1.0, and for 0.0 and -0.0.


@cache
def _number(value: float) -> Node:
    return Node("number", value=value)


def fits_fp32(value: float) -> bool:
    return value == 0 or FP32_SMALLEST <= abs(value) <= FP32_LARGEST


def walk(roots: Iterable[Node]) -> list[Node]:
    """Every node under the roots, once, and after its arguments."""
    seen: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in seen:
            for arg in node.args:
                visit(arg)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)


def names_in(roots: Iterable[Node]) -> frozenset[str]:
    return frozenset(node.name for node in walk(roots) if node.name)
