"""Print a graph as the body of a Triton function."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kgen.epilogue.approximation import approximable
from kgen.epilogue.graph import COMPARISONS, Node, walk

_CHOICE, _COMPARISON, _BITWISE, _SUM, _PRODUCT, _SIGN, _ATOM = range(7)  # Python's precedence.
_INFIX = {"&": _BITWISE, "|": _BITWISE, "+": _SUM, "-": _SUM, "*": _PRODUCT, "/": _PRODUCT}
_INFIX |= dict.fromkeys(COMPARISONS, _COMPARISON)

# Any other function is the helper of its own name, in kgen/runtime/kernels/elementwise.py.
_EXACT = {
    op: f"tl.{op}" for op in ("sigmoid", "log", "sqrt", "rsqrt", "abs", "where", "zeros_like")
}
_EXACT |= {"clamp_min": "_maximum", "clamp_max": "_minimum"}
_FAST = {"exp": "tl.exp"}
_ROOTS = {0.5: "tl.sqrt", -0.5: "tl.rsqrt"}  # As in torch.pow.
_LONGEST_PRODUCT = 8  # Whole powers up to this one are multiplied out.
_LONGEST_TERM = 56  # A longer one gets a line of its own.
_COSTLY_CALL = re.compile(r"\b(?:_(?:gelu|tanh|silu|exp|pow)\w*|tl\.(?:sigmoid|log))\(")
_MOST_COSTLY_CALLS = 8  # Inlined, each takes ptxas up to 3 s for the largest tile.

_NOUNS = {"+": "total", "-": "difference", "*": "product", "/": "ratio", "**": "power"}
_NOUNS |= {"negate": "negated", "where": "chosen", "abs": "magnitude"}
_NOUNS |= dict.fromkeys(("clamp", "clamp_min", "clamp_max"), "clamped")
_NOUNS |= {"==": "equal", "!=": "unequal", "&": "inside", "|": "outside"}
_NOUNS |= {"<": "below", "<=": "at_most", ">": "above", ">=": "at_least"}


@dataclass(frozen=True)
class Body:
    lines: tuple[str, ...]

    @property
    def approximates(self) -> bool:
        return any(re.search(r"\bFAST\b(?!=)", line) for line in self.lines)

    @property
    def is_long(self) -> bool:
        """Whether a copy of it for each of a thread's values would be slow to compile."""
        return len(_COSTLY_CALL.findall("\n".join(self.lines))) > _MOST_COSTLY_CALLS


def print_body(roots: Sequence[Node], taken: Iterable[str], terms: Mapping[Node, Node]) -> Body:
    """Lines that return the roots. `terms` says which nodes are gradients, and of what."""
    return _Printer(roots, taken, terms).body()


def _factors(node: Node) -> int:
    """For a power that is multiplied out, how many factors it has; else 0."""
    if node.op != "**" or not node.args[1].is_number:
        return 0
    size = abs(node.args[1].value)
    return int(size) if size.is_integer() and size <= _LONGEST_PRODUCT else 0


def _root(node: Node) -> str | None:
    return _ROOTS.get(node.args[1].value) if node.op == "**" else None


class _Printer:
    def __init__(
        self, roots: Sequence[Node], taken: Iterable[str], terms: Mapping[Node, Node]
    ) -> None:
        self.roots, self.taken, self.terms = roots, set(taken), terms
        self.fast = {n for n in approximable(roots) if not (_factors(n) or _root(n))}
        self.names: dict[Node, str] = {}
        self.printed: dict[Node, tuple[str, int]] = {}  # With the precedence of each.

    def body(self) -> Body:
        order, lines = walk(self.roots), []
        uses = Counter(self.roots)
        for node in order:
            repeats = 2 if node in self.fast and node.op != "**" else _factors(node) or 1
            uses.update(node.args * repeats)
        for node in order:
            text, precedence = self.printed[node] = self.expression(node)
            if node.op in COMPARISONS and node.args[0] is node.args[1]:
                text, named = f"{text}  # noqa: PLR0124", True
            elif node.op == "inverse":  # Triton folds that of a number.
                named = not node.args[0].is_number
            elif node in self.roots:
                named = len(self.roots) > 1
            else:
                named = precedence == _CHOICE or len(text) > _LONGEST_TERM
            if node.args and (named or (uses[node] > 1 and node.op != "inverse")):
                self.names[node] = self.fresh(self.noun(node))
                self.printed[node] = self.names[node], _ATOM
                lines.append(f"{self.names[node]} = {text}")
        return Body((*lines, f"return {', '.join(map(self.operand, self.roots))}"))

    def operand(self, node: Node, at_least: int = _CHOICE) -> str:
        text, precedence = self.printed[node]
        return text if precedence >= at_least else f"({text})"

    def expression(self, node: Node) -> tuple[str, int]:
        op, args = node.op, node.args
        if not args:
            return node.name or repr(node.value), _SIGN if node.value < 0 else _ATOM
        if op in _INFIX:
            level = _INFIX[op]
            return f"{self.operand(args[0], level)} {op} {self.operand(args[1], level + 1)}", level
        if op == "negate":
            return f"-{self.operand(args[0], _ATOM)}", _SIGN
        if op == "inverse":
            return f"1.0 / {self.operand(args[0], _SIGN)}", _PRODUCT
        if count := _factors(node):
            product = " * ".join([self.operand(args[0], _SIGN)] * count)
            if args[1].value < 0:
                product = f"1.0 / ({product})" if count > 1 else f"1.0 / {product}"
            return product, _PRODUCT
        if root := _root(node):
            return f"{root}({self.operand(args[0])})", _ATOM
        arguments = ", ".join(map(self.operand, args))
        if op == "**":
            return f"_pow({arguments}, {'FAST' if node in self.fast else 'FAST=False'})", _ATOM
        exact = f"{_EXACT.get(op, f'_{op}')}({arguments})"
        if node in self.fast:
            return f"{_FAST.get(op, f'_fast_{op}')}({arguments}) if FAST else {exact}", _CHOICE
        return exact, _ATOM

    def noun(self, node: Node) -> str:
        if node in self.terms:
            term = self.terms[node]
            return f"grad_{term.name or self.names.get(term) or self.noun(term)}"
        if "grad" in node.tensors:
            return "zeros" if node.op == "zeros_like" else "grad_share"
        noun = _NOUNS.get(node.op, node.op)
        if node.op in ("*", "+", "-") and not all(arg.tensors for arg in node.args):
            noun = "scaled" if node.op == "*" else "shifted"
        named = [arg.name for arg in node.args if arg.tensors or not node.tensors]
        subject = named[0] if len(named) == 1 and node.op not in COMPARISONS else ""
        return f"{noun}_{subject}" if subject else noun

    def fresh(self, noun: str) -> str:
        candidates = itertools.chain([noun], (f"{noun}_{n}" for n in itertools.count(2)))
        name = next(name for name in candidates if name not in self.taken)
        self.taken.add(name)
        return name
