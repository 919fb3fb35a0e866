"""The edits that may let a call be fused.

Each rewrites a line into a call of `fused` that computes the same, whatever the names in it stand
for. So an edit is safe even where it is useless, and the second run tells which those are.
"""

import ast
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from kgen.adopt.script.source import Change, Edit, Source

LONGEST_HALF_BLOCK = 6  # In statements.
ROPE = re.compile("rope|rotar|rotat", re.IGNORECASE)
PRODUCT_FUNCTIONS = "linear", "matmul", "mm", "addmm"


def _is_reference(node: Any) -> bool:
    """Whether it only names something, so that it may be evaluated earlier."""
    match node:
        case ast.Name() | ast.Constant():
            return True
        case ast.Attribute(value):
            return _is_reference(value)
        case ast.Subscript(value, index):
            return _is_reference(value) and _is_reference(index)
    return False


def _first_argument(node: Any, is_alone: bool = False) -> Any:
    if not (isinstance(node, ast.Call) and node.args and _is_reference(node.func)):
        return None
    if is_alone and (node.args[1:] or node.keywords):
        return None
    return None if isinstance(node.args[0], ast.Starred) else node.args[0]


def _assigned(statement: Any) -> str | None:
    match statement:
        case ast.Assign([ast.Name(name)]):
            return name
    return None


def _names(*nodes: Any) -> list[ast.Name]:
    return [x for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name)]


def _reads(name: str, *nodes: Any) -> bool:
    return any(x.id == name for x in _names(*nodes))


def _siblings(source: Source, statement: Any) -> tuple[list, list]:
    """The statements of its own body that come before it, and after it."""
    for body in vars(source.parents[statement]).values():
        if isinstance(body, list) and statement in body:
            return body[: body.index(statement)], body[body.index(statement) + 1 :]
    return [], []


def _enclosing(source: Source, node: Any) -> Iterator[Any]:
    while node := source.parents.get(node):
        yield node


def _is_unused_after(source: Source, name: str, statements: Sequence[Any]) -> bool:
    """Whether nothing reads the value that these statements leave in a name."""
    scopes = [x for x in _enclosing(source, statements[-1]) if isinstance(x, ast.FunctionDef)]
    if not scopes or any(isinstance(x, ast.Global | ast.Nonlocal) for x in ast.walk(scopes[0])):
        return False
    if isinstance(statements[-1], ast.Return):
        return True
    for later in _siblings(source, statements[-1])[1]:
        if _reads(name, later):
            return _assigned(later) == name and not _reads(name, later.value)
    others = {*_names(scopes[0])} - {*_names(*statements)}
    if source.parents[statements[-1]] is scopes[0]:
        return True
    return not any(x.id == name for x in others)


class _Inlining:
    """Reads some assignments and the statement after them as one expression."""

    def __init__(self, statements: Sequence[Any]) -> None:
        self.statements = statements
        self.used: set[int] = set()

    def value(self, node: Any, index: int) -> tuple[Any, int]:
        """What a node of the statement at `index` stands for, and the statement that has that."""
        if isinstance(node, ast.Name):
            for earlier in reversed(range(index)):
                if _assigned(self.statements[earlier]) == node.id:
                    self.used.add(earlier)
                    return self.value(self.statements[earlier].value, earlier)
        return node, index

    def calls(self, skip: Any, branch: Any) -> tuple[Any, list] | None:
        """For skip + f(g(skip)), that name and the calls, from the innermost."""
        last = len(self.statements) - 1
        (skip, _), (node, index) = self.value(skip, last), self.value(branch, last)
        calls: list[Any] = []
        while argument := _first_argument(node):
            calls.insert(0, node)
            node, index = self.value(argument, index)
        is_same = isinstance(skip, ast.Name) and isinstance(node, ast.Name) and skip.id == node.id
        return (skip, calls) if is_same and len(self.used) == last else None


def _is_bare_rms_norm(call: ast.Call) -> bool:
    x = re.escape(ast.unparse(call.args[0]))
    width = rf"[(\[]{x}\.(size\(-1\)|shape\[-1\]),?[)\]]|{x}\.shape\[-1:\]"
    function = r"(F|torch|(torch\.)?nn\.functional)\.rms_norm"
    return bool(re.fullmatch(rf"{function}\({x}, ({width})\)", ast.unparse(call)))


def _residual(source: Source, total: ast.BinOp, statements: list) -> Edit | None:
    found = _Inlining(statements).calls(total.left, total.right)
    found = found or _Inlining(statements).calls(total.right, total.left)
    if found is None or len(found[1]) not in (2, 3):
        return None
    skip, (norm, branch, *after) = found
    callees = [source.text(call.func) for call in found[1]]
    if _is_bare_rms_norm(norm):
        callees[0] = f"{source.fused}.rms_norm"
    elif not _first_argument(norm, is_alone=True):
        return None
    if not all(_first_argument(call, is_alone=True) for call in after):
        return None
    *dropped, last = statements
    others = [call.func for call in found[1]] + branch.args[1:] + branch.keywords
    for name in filter(None, map(_assigned, dropped)):
        is_gone = name == _assigned(last) or _is_unused_after(source, name, statements)
        if _reads(name, *others) or not is_gone or total is not last.value:
            return None
    removals = [source.without(statement) for statement in dropped]
    if not all(removals):
        return None
    opening = source.between(source.end(branch.func), source.start(branch.args[0]))
    closing = source.between(source.end(branch.args[0]), source.end(branch))
    text = f"{source.fused}.residual({', '.join(callees)}){opening}{skip.id}{closing}"
    change = source.replacing(total, text)
    return source.edit("residual", [total, *dropped], change, *filter(None, removals))


def residuals(source: Source, lines: Collection[int]) -> Iterator[Edit]:
    """x + branch(norm(x)), in one statement or in several."""
    for node in source.nodes:
        if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)):
            continue
        if not any(line in lines for line in range(node.lineno, (node.end_lineno or 0) + 1)):
            continue
        statements = [next(x for x in _enclosing(source, node) if isinstance(x, ast.stmt))]
        before = _siblings(source, statements[0])[0]
        while not (edit := _residual(source, node, statements)):
            if not (before and _assigned(before[-1])) or len(statements) == LONGEST_HALF_BLOCK:
                break
            if not isinstance(statements[-1], ast.Assign | ast.Return):
                break
            statements.insert(0, before.pop())
        if edit:
            yield edit


def _products_at(source: Source, line: int, called: str) -> Iterator[Any]:
    """The nodes on a line that may be a product. `called` is its module's name, if it has one."""
    for node in source.nodes:
        if not isinstance(node, ast.Call | ast.BinOp):
            continue
        if not node.lineno <= line <= (node.end_lineno or 0):
            continue
        if isinstance(node, ast.BinOp):
            if isinstance(node.op, ast.MatMult) and not called and source.has_name("torch"):
                yield node
        elif _is_reference(node.func) and not _reads(source.fused, node.func):
            name, wanted = getattr(node.func, "attr", None), called.rpartition(".")[2]
            # A layer from a list has no name of its own.
            if (
                name == wanted
                or (wanted.isdigit() and name is None)
                or not called
                and (name or getattr(node.func, "id", "")) in PRODUCT_FUNCTIONS
            ):
                yield node


def _as_a_call(source: Source, node: Any, method: str, more: str = "") -> Change:
    """Makes a product a call of what a method of `fused` gives for it."""
    if isinstance(node, ast.Call):
        callee = f"{source.fused}.{method}({source.text(node.func)}{more})"
        return source.replacing(node.func, callee)
    operands = f"{ast.unparse(node.left)}, {ast.unparse(node.right)}"
    return source.replacing(node, f"{source.fused}.{method}(torch.matmul{more})({operands})")


def head(source: Source, line: int, called: str) -> Edit | None:
    match [*_products_at(source, line, called)]:
        case [node]:
            return source.edit("head", [node], _as_a_call(source, node, "head"))
    return None


def _activation_of(source: Source, node: Any, is_input: Any) -> str | None:
    """The function, as source, if `node` is one of a value for which `is_input` holds."""
    if (argument := _first_argument(node, is_alone=True)) and is_input(argument):
        return source.text(node.func)
    match node:
        case ast.Call(ast.Attribute(value, "relu"), [], []) if is_input(value):
            return "torch.relu" if source.has_name("torch") else None
    return None


def _later_activation(source: Source, product: Any) -> tuple[str, Any, Change | None] | None:
    """For `y = product` and then `y = f(y)`, perhaps under a condition that does not read y.

    It gives the activation's source, the later statement, and the change that takes it out.
    """
    first = source.parents[product]
    name, following = _assigned(first), _siblings(source, first)[1][:1]
    if not (name and following):
        return None

    def is_result(node: Any) -> bool:
        return isinstance(node, ast.Name) and node.id == name

    later = step = following[0]
    test: Any = None
    value: Any
    match later:
        case ast.If(test, [ast.Assign([target], value) as step], []) if is_result(target):
            pass
        case ast.Return(value) | ast.Assign([ast.Name()], value):
            if isinstance(value, ast.IfExp) and is_result(value.orelse):
                test, value = value.test, value.body
        case _:
            return None
    activation = _activation_of(source, value, is_result)
    if activation is None or _reads(name, ast.parse(activation)):
        return None
    if test is not None:
        calls = [x for x in ast.walk(test) if isinstance(x, ast.Call)]
        if _reads(name, test) or any(source.text(x.func) != "len" for x in calls):
            return None
        activation = f"{activation} if {ast.unparse(test)} else None"
    if _assigned(step) == name:
        return activation, later, source.without(later)
    is_gone = _is_unused_after(source, name, [first, later])
    return activation, later, source.replacing(later.value, name) if is_gone else None


def activations(source: Source, line: int, called: str) -> Iterator[Edit]:
    for node in _products_at(source, line, called):
        outer = source.parents[node]
        outer = source.parents[outer] if isinstance(outer, ast.Attribute) else outer
        if activation := _activation_of(source, outer, lambda x, node=node: x is node):
            before = Change(source.start(outer), source.start(node), "")
            after = Change(source.end(node), source.end(outer), "")
            if "#" not in source.between(*before[:2]) + source.between(*after[:2]):
                change = _as_a_call(source, node, "activated", f", {activation}")
                yield source.edit("activated", [outer], change, before, after)
        elif found := _later_activation(source, node):
            activation, later, removal = found
            if removal:
                change = _as_a_call(source, node, "activated", f", {activation}")
                yield source.edit("activated", [node, later], change, removal)


def rotations(source: Source, lines: Collection[int]) -> Iterator[Edit]:
    """The functions that ran and are named like RoPE."""
    for node in source.nodes:
        if not isinstance(node, ast.FunctionDef):
            continue
        owner = getattr(source.parents[node], "name", "")
        is_forward = node.name == "forward" and ROPE.search(owner) and "att" not in owner.lower()
        is_plain = all(source.text(x) == "staticmethod" for x in node.decorator_list)
        has_run = any(line in lines for line in range(node.lineno, (node.end_lineno or 0) + 1))
        if (ROPE.search(node.name) or is_forward) and is_plain and has_run:
            start = source.start(node)
            indent = source.between(source.starts[node.lineno - 1], start)
            text = f"@{source.fused}.rope{source.newline}{indent}"
            yield source.edit("rope", [node], Change(start, start, text))
