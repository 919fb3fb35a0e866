"""Turn an expression's text into a graph. The text is never evaluated."""

import ast
import difflib
import math
import operator
import re
import warnings
from collections.abc import Callable
from typing import Any

from kgen.epilogue.graph import Node, apply, fits_fp32, names_in, number, scalar, tensor
from kgen.epilogue.inputs import RESERVED, Input, error_at
from kgen.epilogue.language import MAX_CHARACTERS, MAX_DEPTH, MAX_OPERATIONS, SIGNATURES, UNARY
from kgen.epilogue.pasted import respell
from kgen.errors import UsageError

OPERATORS: dict[type, Callable[..., Any]] = {  # Each works on floats and on nodes.
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: lambda value: value,
}
_COMPARISONS = {
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
_VALUES: dict[str, Callable[..., float]] = {
    **UNARY,
    "minimum": min,
    "maximum": max,
    "clamp": lambda value, low, high: min(max(value, low), high),
    "clamp_min": max,
    "clamp_max": min,
}
_ADVICE = {
    ast.Attribute: "Give a value such as self.cap a bare name, and declare it with --input.",
    ast.Subscript: "An input's form says how it broadcasts: use --input NAME:row or NAME:column.",
    ast.Compare: "Compare only in a condition, as in where(x > 0, x, 0).",
    ast.IfExp: "Write where(condition, a, b).",
    ast.BinOp: "The operators are + - * / and ** for a power.",
}


def parse(text: str, inputs: tuple[Input, ...]) -> tuple[str, Node]:
    """The text in the language's own spelling, and its graph."""
    text = re.sub(r"[\t\r\n]", " ", text).strip(" ")
    reader = _Reader(text, inputs)
    tree = respell(_syntax_tree(text), reader.names, reader.error)
    root = reader.read(tree, 0)
    used = names_in([root])
    if "x" not in used:
        raise error_at("The expression must use x, the value that it acts on.", text, 0, len(text))
    for name, form in ((i.name, i.form) for i in inputs if i.name not in used):
        problem = f"The expression does not use `{name}`. Use it, or remove its --input."
        raise error_at(problem, f"{name}:{form}", 0, len(name))
    normalised = ast.unparse(tree)
    _check_length(normalised)  # It goes in the header, from where it is read again.
    return normalised, root


def _check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        problem = f"Shorten the expression to {MAX_CHARACTERS} characters, spaces included."
        raise error_at(problem, text, MAX_CHARACTERS, len(text))


def _syntax_tree(text: str) -> ast.expr:
    _check_length(text)
    if stray := re.search(r"[^ -~]|[#\\]", text):
        problem = f"Remove {stray[0]!a}: an expression is plain ASCII arithmetic."
        raise error_at(problem, text, *stray.span())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python's own, about text that is refused anyway.
            return ast.parse(text, mode="eval").body
    except (SyntaxError, MemoryError, RecursionError) as error:
        start = (getattr(error, "offset", None) or len(text) + 1) - 1
        reason = getattr(error, "msg", "too deeply nested")
        problem = f"Cannot read the expression ({reason}). Write it as Python: 2 * tanh(x / 2)."
        raise error_at(problem, text, start, start + 1) from None


class _Reader:
    def __init__(self, text: str, inputs: tuple[Input, ...]) -> None:
        self.text = text
        self.operations = 0
        self.names = {"x": tensor("x")}
        self.names |= {i.name: (scalar if i.form == "scalar" else tensor)(i.name) for i in inputs}

    def error(self, problem: str, tree: ast.expr | ast.keyword) -> UsageError:
        return error_at(problem, self.text, tree.col_offset, tree.end_col_offset or 0)

    def read(self, tree: ast.expr, depth: int) -> Node:
        match tree:
            case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
                return self.constant(tree, float, value)
            case ast.Name():
                return self.name(tree)
            case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
                return self.arithmetic(tree, type(op), self.operands(tree, [operand], depth))
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return self.arithmetic(tree, type(op), self.operands(tree, [left, right], depth))
            case ast.Call(func=ast.Name(id=function)):
                return self.call(tree, function, depth)
        advice = _ADVICE.get(type(tree), "`kgen list` shows what is.")
        raise self.error(f"This is not part of the language. {advice}", tree)

    def operands(self, tree: ast.expr, operands: list[ast.expr], depth: int) -> list[Node]:
        self.operations += 1
        if self.operations > MAX_OPERATIONS:
            raise self.error(f"Shorten the expression to {MAX_OPERATIONS} operations.", tree)
        if depth >= MAX_DEPTH:
            raise self.error(f"Nest the expression at most {MAX_DEPTH} levels deep.", tree)
        return [self.read(operand, depth + 1) for operand in operands]

    def constant(self, tree: ast.expr, function: Callable[..., Any], *args: float) -> Node:
        try:
            value = float(function(*args))
        except (ArithmeticError, ValueError, TypeError):  # The last is a complex power.
            value = math.nan
        if not fits_fp32(value):
            problem = "A constant must be finite in fp32: 0, or from 1.2e-38 to 3.4e38 in size."
            raise self.error(problem, tree)
        return number(value)

    def name(self, tree: ast.Name) -> Node:
        if tree.id in self.names:
            return self.names[tree.id]
        if tree.id in SIGNATURES:
            raise self.error(f"`{tree.id}` is a function: write {SIGNATURES[tree.id]}.", tree)
        name = "NAME" if tree.id in RESERVED or tree.id.startswith("_") else tree.id
        fix = f"--input {name}:FORM, where FORM is row, column, full or scalar"
        raise self.error(f"`{tree.id}` is not declared. Add {fix}.", tree)

    def arithmetic(self, tree: ast.expr, op: type, args: list[Node]) -> Node:
        if op is ast.Div and args[1] is number(0):
            raise self.error("This divides by zero. Use a divisor that is not 0.", tree)
        if all(arg.is_number for arg in args):
            return self.constant(tree, OPERATORS[op], *(arg.value for arg in args))
        node: Node = OPERATORS[op](*args)
        return node

    def call(self, tree: ast.Call, function: str, depth: int) -> Node:
        if function not in SIGNATURES:
            close = difflib.get_close_matches(function, SIGNATURES, 1)
            fix = f"Did you mean {close[0]}?" if close else f"Use {', '.join(SIGNATURES)}."
            raise self.error(f"There is no function `{function}`. {fix}", tree.func)
        operands = tree.args
        if function == "clamp":
            function, operands = self.clamp(tree)
        elif tree.keywords or len(operands) != SIGNATURES[function].count(",") + 1:
            raise self.error(f"Wrong arguments: write {SIGNATURES[function]}.", tree)
        if function == "where":
            condition = self.condition(operands[0], depth + 1)
            return apply("where", condition, *self.operands(tree, operands[1:], depth))
        args = self.operands(tree, operands, depth)
        if all(arg.is_number for arg in args):
            return self.constant(tree, _VALUES[function], *(arg.value for arg in args))
        return apply(function, *args)

    def clamp(self, tree: ast.Call) -> tuple[str, list[ast.expr]]:
        """Which of clamp, clamp_min and clamp_max this call is, and its operands."""
        usage = "Wrong arguments: write clamp(a, min, max), clamp(a, min=b) or clamp(a, max=b)."
        given = dict(zip(("min", "max"), tree.args[1:], strict=False))
        for keyword in tree.keywords:
            if keyword.arg not in ("min", "max") or keyword.arg in given:
                raise self.error(usage, keyword)
            given[keyword.arg] = keyword.value
        bounds = {
            side: given[side]
            for side in ("min", "max")
            if side in given and getattr(given[side], "value", ...) is not None
        }
        if not bounds or not 1 <= len(tree.args) <= 3:
            raise self.error(usage, tree)
        function = "clamp" if len(bounds) == 2 else f"clamp_{next(iter(bounds))}"
        return function, [tree.args[0], *bounds.values()]

    def condition(self, tree: ast.expr, depth: int) -> Node:
        match tree:
            case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
                args = self.operands(tree, [left, right], depth)
                if all(arg.is_number for arg in args):
                    raise self.error("This compares two constants. Remove the where.", tree)
                return apply(_COMPARISONS[type(op)], *args)
        problem = "A condition is one comparison, as in where(x > 0, a, b). Nest where for more."
        raise self.error(problem, tree)
