"""An epilogue as torch ops. Its text is walked, never evaluated."""

import ast
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Term = Callable[[Mapping[str, Any]], Any]  # From the names' values to a tensor or a number.

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
# Every other function of the language is torch's of the same name.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def to_torch(text: str) -> Term:
    """Takes an expression that `kgen.epilogue` has accepted."""
    return _term(_parse(text))


def switches(text: str) -> Iterator[Term]:
    """The differences at whose change of sign the expression jumps, bends or turns to NaN."""
    for node in ast.walk(_parse(text)):
        match node:
            case ast.Call(ast.Name("relu" | "abs" | "log" | "sqrt" | "rsqrt"), [value]):
                yield _term(value)
            case ast.Call(ast.Name("minimum" | "maximum" | "clamp"), [value, *bounds], named):
                for bound in [*bounds, *(keyword.value for keyword in named)]:
                    if ast.unparse(bound) != "None":
                        yield _term(ast.BinOp(value, ast.Sub(), bound))
            case ast.Compare(left, _, [right]):
                yield _term(ast.BinOp(left, ast.Sub(), right))


def _parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _term(node: ast.expr) -> Term:
    match node:
        case ast.Constant(value):
            return lambda values: value
        case ast.Name(name):
            return lambda values: values[name]
        case ast.UnaryOp(sign, operand):
            return _apply(OPERATORS[type(sign)], [_term(operand)], {})
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _apply(OPERATORS[type(op)], [_term(left), _term(right)], {})
        case ast.Call(ast.Name(function), arguments, named):
            return _apply(
                FUNCTIONS.get(function) or getattr(torch, function),
                [_tensor_term(argument) for argument in arguments],
                {str(keyword.arg): _tensor_term(keyword.value) for keyword in named},
            )
    raise ValueError(f"{ast.unparse(node)} has no counterpart in torch")


def _apply(function: Callable[..., Any], terms: list[Term], named: dict[str, Term]) -> Term:
    return lambda values: function(
        *[term(values) for term in terms], **{name: term(values) for name, term in named.items()}
    )


def _tensor_term(node: ast.expr) -> Term:
    """torch's functions take no plain numbers: `maximum(x, 0)` needs a tensor for the 0."""
    term = _term(node)

    def as_tensor(values: Mapping[str, Any]) -> Tensor | None:
        value, x = term(values), values["x"]
        if value is None or isinstance(value, Tensor):
            return value
        wide = torch.promote_types(x.dtype, torch.float32)
        return x.new_full((), value, dtype=torch.bool if isinstance(value, bool) else wide)

    return as_tensor
