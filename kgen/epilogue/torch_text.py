"""Print an expression as plain torch ops.

This reads the text and not the graph, whose rewrites would change torch's rounding.
"""

import ast
from collections.abc import Mapping
from dataclasses import dataclass

from kgen.epilogue.parse import OPERATORS

_FUNCTIONS = {  # Any other is torch's of the same name.
    "gelu": "torch.nn.functional.gelu",
    "gelu_tanh": "torch.nn.functional.gelu",
    "silu": "torch.nn.functional.silu",
}
_FP16_LARGEST = 65504  # torch.where and torch.clamp refuse a number that overflows the dtype.
_EXACT_INTEGERS = 2**53  # Past this, Python's ints part from floats, and soon overflow torch's.


@dataclass(frozen=True)
class _Term:
    tree: ast.expr
    is_tensor: bool = False
    constant: float | None = None  # The value of a Python number that reads no input.

    @property
    def fits_any_dtype(self) -> bool:
        return self.constant is not None and abs(self.constant) <= _FP16_LARGEST


def print_in_torch(text: str, forms: Mapping[str, str], names: Mapping[str, str]) -> str:
    """`text` is an expression that `parse` has accepted, and `forms` has each input's form."""
    return ast.unparse(_Translator(forms, names).term(ast.parse(text, mode="eval").body).tree)


def _call(function: str, *args: ast.expr, **keywords: str) -> ast.Call:
    named = [ast.keyword(name, ast.Name(value)) for name, value in keywords.items()]
    return ast.Call(ast.Name(function), list(args), named)


def _constant(tree: ast.expr, value: float) -> _Term:
    if abs(value) >= _EXACT_INTEGERS:
        size = ast.Constant(abs(value))
        tree = ast.UnaryOp(ast.USub(), size) if value < 0 else size
    return _Term(tree, constant=value)


def _python_can_raise(left: _Term, op: ast.operator, right: _Term) -> bool:
    """Whether floats may raise, or turn complex, where IEEE 754 gives inf or NaN."""
    if isinstance(op, ast.Pow):  # The square or the cube of an fp32 value fits a float.
        return not (isinstance(left.tree, ast.Name) and right.constant in (2, 3))
    return isinstance(op, ast.Div) and right.constant is None


class _Translator:
    def __init__(self, forms: Mapping[str, str], names: Mapping[str, str]) -> None:
        self.forms, self.names = {"x": "full", **forms}, names
        self.x = names.get("x", "x")

    def term(self, tree: ast.expr) -> _Term:
        match tree:
            case ast.Constant(None):  # A bound that clamp lacks.
                return _Term(tree, constant=0)
            case ast.Constant(int() | float() as value):
                return _constant(tree, float(value))
            case ast.Name(name):
                return _Term(ast.Name(self.names.get(name, name)), self.forms[name] != "scalar")
            case ast.UnaryOp(sign, operand):
                inner = self.term(operand)
                tree = ast.UnaryOp(sign, inner.tree)
                if inner.constant is None:
                    return _Term(tree, inner.is_tensor)
                return _constant(tree, OPERATORS[type(sign)](inner.constant))
            case ast.BinOp(left, op, right):
                return self.arithmetic(self.term(left), op, self.term(right))
            case ast.Call(ast.Name("where"), [ast.Compare() as condition, a, b]):
                branches = self.arguments([self.term(a), self.term(b)], takes_numbers=True)
                return _Term(_call("torch.where", self.condition(condition), *branches), True)
            case ast.Call(ast.Name(function)):
                return _Term(self.call(function, tree), True)
        raise ValueError(f"{ast.unparse(tree)} is not part of the language")

    def arithmetic(self, left: _Term, op: ast.operator, right: _Term) -> _Term:
        tree = ast.BinOp(left.tree, op, right.tree)
        if left.constant is not None and right.constant is not None:
            return _constant(tree, OPERATORS[type(op)](left.constant, right.constant))
        if left.is_tensor or right.is_tensor:
            return _Term(tree, True)
        if _python_can_raise(left, op, right):
            return _Term(ast.BinOp(self.tensor(left), op, right.tree), True)
        return _Term(tree)

    def condition(self, tree: ast.Compare) -> ast.expr:
        left, right = self.term(tree.left), self.term(tree.comparators[0])
        test = ast.Compare(left.tree, tree.ops, [right.tree])
        if left.is_tensor or right.is_tensor:
            return test
        return _call(f"{self.x}.new_full", ast.Tuple([]), test, dtype="torch.bool")

    def call(self, function: str, tree: ast.Call) -> ast.Call:
        terms = [self.term(arg) for arg in (*tree.args, *(k.value for k in tree.keywords))]
        # clamp's bounds are all numbers or all tensors.
        plain_bounds = function == "clamp" and all(term.fits_any_dtype for term in terms[1:])
        args, count = self.arguments(terms, takes_numbers=plain_bounds), len(tree.args)
        if function == "clamp" and len(args) == 3:
            args[0] = self.as_wide_as_bounds(args[0], tree)
        call = _call(_FUNCTIONS.get(function, f"torch.{function}"), *args[:count])
        for keyword, arg in zip(tree.keywords, args[count:], strict=True):
            call.keywords.append(ast.keyword(keyword.arg, arg))
        if function == "gelu_tanh":
            call.keywords.append(ast.keyword("approximate", ast.Name('"tanh"')))
        return call

    def as_wide_as_bounds(self, value: ast.expr, clamp: ast.Call) -> ast.expr:
        """torch's gradient of clamp raises an error where the bounds broadcast the value."""
        own = self.tensor_forms(clamp.args[0])
        if "full" in own or own == self.tensor_forms(clamp):
            return value
        if own:
            return ast.Call(ast.Attribute(value, "expand_as"), [ast.Name(self.x)], [])
        return ast.BinOp(value, ast.Mult(), _call("torch.ones_like", ast.Name(self.x)))

    def tensor_forms(self, tree: ast.expr) -> set[str]:
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        return {form for name, form in self.forms.items() if name in names} - {"scalar"}

    def arguments(self, terms: list[_Term], *, takes_numbers: bool) -> list[ast.expr]:
        """A number may stay one only beside a tensor, which gives the result its dtype."""
        plain = takes_numbers and any(term.is_tensor for term in terms)
        return [t.tree if plain and t.fits_any_dtype else self.tensor(t) for t in terms]

    def tensor(self, term: _Term) -> ast.expr:
        """A number as a tensor of no dimensions, which widens no tensor that has some."""
        if term.is_tensor or ast.unparse(term.tree) == "None":
            return term.tree
        dtype = f"torch.promote_types({self.x}.dtype, torch.float32)"
        if term.constant is not None:
            return _call(f"{self.x}.new_full", ast.Tuple([]), term.tree, dtype=dtype)
        # new_full would refuse a value past the dtype's range, where this gives inf.
        one = _call(f"{self.x}.new_ones", ast.Tuple([]), dtype=dtype)
        return ast.BinOp(one, ast.Mult(), term.tree)
