"""Find the calls whose error the rest of an expression cannot amplify."""

from collections.abc import Sequence
from enum import IntEnum

from kgen.epilogue.graph import Node, walk


class Slack(IntEnum):
    """The error that a term may have."""

    NONE = 0
    RELATIVE = 1  # Small beside the term's own value.
    ABSOLUTE = 2  # Small beside its usual values, though not beside those of a vanishing tail.


_NEEDED = {
    **dict.fromkeys(("tanh", "exp", "**"), Slack.RELATIVE),
    # These compute 1 + tanh.
    **dict.fromkeys(("gelu", "gelu_slope", "gelu_tanh", "silu"), Slack.ABSOLUTE),
}
_SELECTIONS = ("where", "minimum", "maximum", "clamp", "clamp_min", "clamp_max")


def approximable(roots: Sequence[Node]) -> set[Node]:
    slack = dict.fromkeys(roots, Slack.ABSOLUTE)
    for node in reversed(walk(roots)):
        for position, arg in enumerate(node.args):
            slack[arg] = min(slack.get(arg, Slack.ABSOLUTE), _passed(node, position, slack[node]))
    return {node for node in slack if node.op in _NEEDED and slack[node] >= _NEEDED[node.op]}


def _passed(node: Node, position: int, slack: Slack) -> Slack:
    """The slack of one argument, given the node's."""
    if node.op in ("negate", "abs", "relu"):
        return slack
    if node.op in _SELECTIONS:  # They can pick out a tail. A comparison passes nothing on.
        return min(slack, Slack.RELATIVE)
    if node.op not in ("+", "-", "*", "/"):
        return Slack.NONE
    arg, other = node.args[position], node.args[1 - position]
    related = arg.tensors & other.tensors
    if node.op == "*":  # A related factor can grow as a tail vanishes: silu(x) * exp(-x).
        return min(slack, Slack.RELATIVE) if related else slack
    if node.op == "/":
        return min(slack, Slack.RELATIVE) if position == 0 else Slack.NONE
    # A constant or a related term can cancel the value: 1 - tanh(x), x - tanh(x).
    return slack if other.tensors and not related and slack is Slack.ABSOLUTE else Slack.NONE
