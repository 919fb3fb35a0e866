"""Reads off an autograd graph what follows each product. The recorder has marked their nodes."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

# These change a value's place or its dtype, and nothing else.
MOVES = re.compile("(Unsafe)?View|Reshape.*|T|Transpose|Permute|ToCopy|Clone|Alias|(Un)?[sS]queeze")
ON_LOGITS = "Slice", "Mul", "Div", "Tanh"
CUTS = "Split", "SplitWithSizes"


def op_of(node: Any) -> str:
    return "" if node is None else re.sub(r"Backward\d*$", "", node.name())


def product_of(node: Any) -> Any:
    return None if node is None else node.metadata.get("kgen")


def inputs_of(node: Any) -> list[Any]:
    """The nodes that made its inputs, but for those that only move them."""
    found = []
    for each, _ in node.next_functions:
        while MOVES.fullmatch(op_of(each)):
            each = each.next_functions[0][0]
        found.append(each)
    return found


def is_leaf(node: Any) -> bool:
    return node is None or not node.next_functions


class Graph:
    def __init__(self, roots: list[Any]) -> None:
        self.nodes = [root for root in roots if root is not None]
        self.readers: dict[Any, list[Any]] = defaultdict(list)
        for node in self.nodes:  # It grows as it is walked.
            for each in {each for each, _ in node.next_functions} - {None}:
                if each not in self.readers:
                    self.nodes.append(each)
                self.readers[each].append(node)

    def after(self, node: Any) -> Any:
        """The one node that computes with this one's result, or None."""
        while len(self.readers[node]) == 1:
            (node,) = self.readers[node]
            if not MOVES.fullmatch(op_of(node)):
                return node
        return None

    def activation(self, node: Any) -> tuple[str, Any]:
        """Its name, or "" if it is none, and its last node."""
        op, later = op_of(node), self.after(node)
        if op == "Gelu":
            return "gelu_tanh" if node._saved_approximate == "tanh" else "gelu", node
        is_power = op_of(later) == "Pow" and getattr(later, "_saved_exponent", None) == 2
        if op == "Relu" and (is_power or op_of(later) == "Mul" and inputs_of(later) == [node] * 2):
            return "relu_squared", later
        return op.lower() if op in ("Relu", "Silu") else "", node

    def gate(self, node: Any) -> Iterator[tuple[Any, str]]:
        """The products of activation(gate) * up, if this node is such an activation."""
        name, last = self.activation(node)
        if not name or op_of(product := self.after(last)) != "Mul":
            return
        sources = [*inputs_of(node), *(x for x in inputs_of(product) if x is not last)]
        sources = [inputs_of(x)[0] if op_of(x) in CUTS else x for x in sources]
        products = [product_of(x) for x in sources]
        if len(products) == 2 and all(products):
            sizes = {tuple(x[size] for size in "mnk") for x in products}
            yield from ((x, f"{name} gate") for x in sources if len(sizes) == 1)

    def loss(self, node: Any) -> str:
        ops = []
        while op_of(node) in ON_LOGITS and sum(x is not None for x in inputs_of(node)) == 1:
            ops.append(op_of(node))
            node = self.after(node)
        if op_of(node) != "LogSoftmax" or not op_of(self.after(node)).startswith("NllLoss"):
            return ""
        return "capped loss" if "Tanh" in ops else "scaled loss" if {*ops} - {"Slice"} else "loss"

    def fusion(self, product: Any) -> str:
        node = self.after(product)
        if op_of(node) == "Add" and any(map(is_leaf, inputs_of(node))):  # A bias.
            node = self.after(node)
        if op_of(node) == "Add":
            return "residual"
        return self.activation(node)[0] or self.loss(node)


def fusions(roots: list[Any]) -> Iterator[tuple[Any, str]]:
    graph = Graph(roots)
    gated = dict(each for node in graph.nodes for each in graph.gate(node))
    for node in filter(product_of, graph.nodes):
        if fusion := gated.get(node) or graph.fusion(node):
            yield product_of(node), fusion
