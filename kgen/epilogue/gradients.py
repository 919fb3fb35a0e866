"""Reverse-mode differentiation, by torch's own formulas so that kinks and NaNs agree."""

import math
from dataclasses import dataclass

from kgen.epilogue.graph import Node, apply, number, tensor, walk

GRAD, RESULT = tensor("grad"), tensor("result")
ZERO, ONE = number(0), number(1)


@dataclass(frozen=True)
class Gradients:
    outputs: dict[str, Node]  # For each tensor's name.
    terms: dict[Node, Node]  # For each gradient on the way, the term that it is the gradient of.


def differentiate(root: Node, names: tuple[str, ...], *, from_result: bool) -> Gradients:
    """The gradients for the named tensors. `from_result` reads the root's value from `result`."""
    order = walk([root])
    values: dict[Node, Node] = {}
    for node in order:
        args = [values[arg] for arg in node.args]
        if node.op == "silu":  # Spelled out, to share the sigmoid with its derivative.
            values[node] = args[0] * apply("sigmoid", args[0])
        else:
            values[node] = apply(node.op, *args) if args else node
    if from_result:
        values[root] = RESULT

    grads = {root: GRAD}
    terms: dict[Node, Node] = {}
    for node in reversed(order):
        if node not in grads:
            continue
        terms.setdefault(grads[node], values[node])
        args = [values[arg] for arg in node.args]
        shares = _shares(node.op, grads[node], values[node], args) if args else []
        for arg, share in zip(node.args, shares, strict=True):
            if arg.tensors and share:
                grads[arg] = grads[arg] + share if arg in grads else share
    unreached = apply("zeros_like", GRAD)
    return Gradients({name: grads.get(tensor(name), unreached) for name in names}, terms)


def _shares(op: str, grad: Node, out: Node, args: list[Node]) -> list[Node | None]:
    """What each argument gets of the gradient of `out = op(*args)`."""
    match op, *args:
        case "+", _, _:
            return [grad, grad]
        case "-", _, _:
            return [grad, -grad]
        case "*", Node() as a, Node() as b:
            return [grad * number(2) * a, None] if a is b else [_scale(grad, b), _scale(grad, a)]
        case "/", _, Node() as b:
            return [grad / b, -grad * (out / b)]
        case "**", Node() as a, Node() as b:
            return [_base_share(grad, a, b), _exponent_share(grad, out, a, b)]
        case "where", Node() as condition, _, _:
            return [None, _only(condition, grad), _unless(condition, grad)]
        case "minimum" | "maximum", Node() as a, Node() as b:
            loses = ">" if op == "minimum" else "<"
            split = apply("where", apply("==", a, b), number(0.5) * grad, grad)
            return [_unless(apply(loses, a, b), split), _unless(apply(loses, b, a), split)]
        case "clamp_min" | "clamp_max", Node() as a, Node() as bound:
            inside, outside = (">=", "<") if op == "clamp_min" else ("<=", ">")
            return [_only(apply(test, a, bound), grad) for test in (inside, outside)]
        case "clamp", Node() as a, Node() as low, Node() as high:
            return [
                _only(apply("&", apply(">=", a, low), apply("<=", a, high)), grad),
                _only(apply("&", apply("<", a, low), apply("<", low, high)), grad),
                _only(apply("|", apply(">", a, high), apply("<", high, low)), grad),
            ]
    return [_unary_share(op, grad, out, *args)]


def _unary_share(op: str, grad: Node, out: Node, a: Node) -> Node:
    sigmoid = apply("sigmoid", a)
    return {
        "negate": -grad,
        "relu": _unless(apply("<=", out if out is RESULT else a, ZERO), grad),
        "gelu": grad * apply("gelu_slope", a),
        "gelu_tanh": grad * apply("gelu_tanh_slope", a),
        "silu": grad * sigmoid * (ONE + a * (ONE - sigmoid)),
        "sigmoid": grad * out * (ONE - out),
        "tanh": grad * (ONE - out * out),
        "exp": grad * out,
        "log": apply("/", grad, a),
        "sqrt": number(0.5) * grad / out,
        "rsqrt": number(-0.5) * grad * out ** number(3),
        "abs": grad * apply("sign", a),
    }[op]


def _base_share(grad: Node, base: Node, exponent: Node) -> Node | None:
    if exponent is ZERO:
        return None
    if exponent.is_number:
        return grad * exponent * base ** number(exponent.value - 1)
    return _unless(apply("==", exponent, ZERO), grad * exponent * base ** (exponent - ONE))


def _exponent_share(grad: Node, out: Node, base: Node, exponent: Node) -> Node:
    if base.is_number and base.value > 0:
        return grad * out * number(math.log(base.value))
    slope = out * apply("log", base)
    at_zero = _unless(apply(">=", exponent, ZERO), slope)
    if base.is_number:
        return grad * (at_zero if base is ZERO else slope)
    return grad * apply("where", apply("==", base, ZERO), at_zero, slope)


def _scale(grad: Node, factor: Node) -> Node:
    """grad * factor, where the `cap` and `1 / cap` of `cap * f(x / cap)` cancel."""
    if factor.op == "inverse":
        product, later = grad, list[Node]()
        while product.op == "*":
            product, last = product.args
            if last is factor.args[0]:
                return math.prod(reversed(later), start=product)
            later.append(last)
    return grad * factor


def _only(condition: Node, value: Node) -> Node:
    return apply("where", condition, value, ZERO)


def _unless(condition: Node, value: Node) -> Node:
    return apply("where", condition, ZERO, value)
