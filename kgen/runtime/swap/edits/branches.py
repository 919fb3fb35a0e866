"""What a branch of a block does with its input, and what gives its result

An attention takes masks, caches and tables, so no probe could run it. But its source
shows, for every path at once, whether only its first layers read its input, and
whether it ends in a layer.
"""

import ast
import functools
import inspect
import linecache
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

_INNER_SCOPES = (
    ast.Lambda, ast.FunctionDef, ast.ClassDef, ast.GeneratorExp, ast.ListComp,
    ast.SetComp, ast.DictComp,
)  # fmt: skip
# In one of these, a layer may be left out, or run with autocast or gradients off.
_GUARDS = ast.With, ast.If, ast.IfExp, ast.BoolOp, ast.Try, ast.Match


class _BranchForm(NamedTuple):
    """All its names are of the branch's children."""

    first: tuple[str, ...]  # They alone read the input.
    last: tuple[str, ...]  # The result passes through these, the last one first.
    is_wrapper: bool  # Whether it is one call of one child.


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _codes_in(inner)


def _definition(code: CodeType) -> ast.FunctionDef | None:
    """None unless the file still holds the code that runs."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        whole = compile(tree, code.co_filename, "exec", dont_inherit=True)
    except SyntaxError:
        return None
    if code not in _codes_in(whole):
        return None
    functions = (x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef))
    return next((x for x in functions if x.lineno == code.co_firstlineno), None)


def _reads_only_shape(node: Any) -> bool:
    match node:
        case ast.Attribute(_, "shape" | "size" | "ndim" | "dim" | "device"):
            return True
        case ast.Call(ast.Attribute(_, "view_as" | "reshape_as")):
            return True
    return False


class _BranchSource:
    def __init__(self, function: ast.FunctionDef) -> None:
        self.function = function
        self.own, self.input = (each.arg for each in function.args.args[:2])
        nodes = [*ast.walk(function)]
        self.parents: dict[Any, Any] = {
            child: node for node in nodes for child in ast.iter_child_nodes(node)
        }
        self.names = [node for node in nodes if isinstance(node, ast.Name)]

    def uses(self, name: str) -> list[ast.Name]:
        return [each for each in self.names if each.id == name]

    def runs_on_a_view(self) -> bool:
        """Whether all that it does with `self` is to read its attributes."""
        for use in self.uses(self.own):
            match self.parents[use]:
                case ast.Attribute(ctx=ast.Load()) | ast.Call(ast.Name("hasattr")):
                    continue
            return False
        return not any(map(self.uses, ("super", "locals", "vars")))

    def child_called(self, node: Any) -> str | None:
        """NAME, if this is `self.NAME(value)`, and nothing else calls that child."""
        match node:
            case ast.Call(ast.Attribute(ast.Name(self.own), name), [_], []):
                reads = [self.parents[each] for each in self.uses(self.own)]
                names = [getattr(each, "attr", None) for each in reads]
                return name if names.count(name) == 1 else None
        return None

    def is_in_inner_scope(self, node: Any) -> bool:
        """What a comprehension first iterates over is computed outside it."""
        while (parent := self.parents[node]) is not self.function:
            if isinstance(parent, ast.comprehension) and node is parent.iter:
                whole = self.parents[parent]
                parent = whole if parent is whole.generators[0] else parent
            elif isinstance(parent, _INNER_SCOPES):
                return True
            node = parent
        return False

    def reads_of_input(self) -> list[ast.Name] | None:
        """Those before its name is bound again. None if that depends on the path."""
        reads: list[ast.Name] = []
        for statement in self.function.body:
            uses = [x for x in self.uses(self.input) if x in ast.walk(statement)]
            if any(map(self.is_in_inner_scope, uses)):
                return None
            loads = [x for x in uses if isinstance(x.ctx, ast.Load)]
            reads += loads
            if len(loads) < len(uses):
                is_plain = all(x in loads or self.parents[x] is statement for x in uses)
                return reads if is_plain and isinstance(statement, ast.Assign) else None
        return reads

    def is_guarded(self, node: Any) -> bool:
        parent = self.parents.get(node)
        return isinstance(node, _GUARDS) or (bool(parent) and self.is_guarded(parent))

    def first_calls(self) -> list[ast.Call]:
        calls = []
        for read in self.reads_of_input() or ():
            parent = self.parents[read]
            if self.child_called(parent) and not self.is_guarded(parent):
                calls.append(parent)
            elif not _reads_only_shape(parent):
                return []
        return sorted(calls, key=lambda call: (call.lineno, call.col_offset))

    def last_children(self) -> Iterator[str]:
        *statements, end = self.function.body
        returns = [x for x in self.parents if isinstance(x, ast.Return)]
        value: Any = returns[0].value if returns == [end] else None
        while True:
            if name := self.child_called(value):
                yield name
                value = value.args[0]
                continue
            match value, statements[-1:]:
                case ast.Name(read), [ast.Assign([ast.Name(bound)], assigned)]:
                    value = assigned if read == bound else None
                    statements.pop()
                case _:
                    return

    def form(self) -> _BranchForm:
        calls, last = self.first_calls(), tuple(self.last_children())
        first = tuple(filter(None, map(self.child_called, calls)))
        *before, end = self.function.body
        is_alone = all(isinstance(getattr(x, "value", x), ast.Constant) for x in before)
        is_wrapper = is_alone and calls == [getattr(end, "value", None)]
        return _BranchForm(first, last, is_wrapper and first == last)


@functools.lru_cache(maxsize=256)
def _branch_form(forward: Callable) -> _BranchForm | None:
    function = _definition(forward.__code__) if inspect.isfunction(forward) else None
    if function is None or function.args.posonlyargs or len(function.args.args) < 2:
        return None
    source = _BranchSource(function)
    return source.form() if source.runs_on_a_view() else None
