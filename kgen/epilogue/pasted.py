"""Respell an expression that was pasted as torch code in the language's own words."""

import ast
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from kgen.epilogue.language import MAX_DEPTH, SIGNATURES
from kgen.epilogue.torch_names import ADVICE, ALIASES, CONSTANTS, MODULES, SPELLINGS
from kgen.errors import UsageError

ErrorAt = Callable[[str, ast.expr | ast.keyword], UsageError]

_CALLS = {call.partition("(")[0]: call for call in SPELLINGS}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def respell(tree: ast.expr, values: Collection[str], error: ErrorAt) -> ast.expr:
    """Each new part keeps the place of the code that it stands for, so errors point at that."""
    respelled: ast.expr = _Respeller(values, error).visit(tree)
    return respelled


class _Respeller(ast.NodeTransformer):
    def __init__(self, values: Collection[str], error: ErrorAt) -> None:
        self.modules = MODULES - set(values)  # An input hides a module, as in Python.
        self.error = error
        self.depth = 0

    def visit(self, node: ast.AST) -> Any:
        if self.depth > 2 * MAX_DEPTH:  # Too deep for the language, and soon for Python's stack.
            return node
        self.depth += 1
        respelled = super().visit(node)
        self.depth -= 1
        return respelled

    def visit_Attribute(self, tree: ast.Attribute) -> ast.expr:
        if _dotted(tree.value) in self.modules and tree.attr in CONSTANTS:
            return ast.copy_location(ast.Constant(CONSTANTS[tree.attr]), tree)
        return tree

    def visit_Call(self, tree: ast.Call) -> ast.expr:
        name, args = self.function_and_arguments(tree)
        name = ALIASES.get(name, name)
        self.refuse_what_has_no_spelling(name, tree)
        keywords = [each for each in tree.keywords if not self.is_needless(each)]
        if name == "gelu":
            name, keywords = self.gelu(keywords)
        function = ast.copy_location(ast.Name(name), tree.func)
        call = ast.copy_location(ast.Call(function, args, keywords), tree)
        self.generic_visit(call)
        return self.spell_out(name, call) if name in _CALLS else call

    def function_and_arguments(self, tree: ast.Call) -> tuple[str, list[ast.expr]]:
        match tree.func:
            case ast.Name(name):
                return name, tree.args
            case ast.Attribute(owner, name) if _dotted(owner) in self.modules:
                return name, tree.args
            case ast.Attribute(owner, "where"):  # a.where(condition, b)
                return "where", [*tree.args[:1], owner, *tree.args[1:]]
            case ast.Attribute(owner, name) if _dotted(owner) != "self":
                return name, [owner, *tree.args]
        problem = "A layer cannot be called here. Write its function, as in F.gelu(x)."
        raise self.error(problem, tree.func)

    def refuse_what_has_no_spelling(self, name: str, tree: ast.Call) -> None:
        if name in ADVICE:
            raise self.error(f"There is no function `{name}`. {ADVICE[name]}", tree.func)
        if name.endswith("_") and name[:-1] in {*SIGNATURES, *_CALLS, *ALIASES}:
            raise self.error(f"Nothing is changed in place. Write `{name[:-1]}`.", tree.func)

    def is_needless(self, keyword: ast.keyword) -> bool:
        """Work in place would change what the rest of the expression reads, so it is refused."""
        match keyword:
            case ast.keyword("inplace", ast.Constant(False)):
                return True
            case ast.keyword("inplace"):
                raise self.error("Nothing is changed in place. Leave `inplace` out.", keyword)
        return False

    def gelu(self, keywords: list[ast.keyword]) -> tuple[str, list[ast.keyword]]:
        match keywords:
            # A shell takes the quotes away where they stand inside others of their kind.
            case [ast.keyword("approximate", ast.Constant(str(form)) | ast.Name(form))]:
                if form in _GELUS:
                    return _GELUS[form], []
                raise self.error("Write approximate='tanh' or approximate='none'.", keywords[0])
        return "gelu", keywords

    def spell_out(self, name: str, call: ast.Call) -> ast.expr:
        spelling = SPELLINGS[_CALLS[name]]
        keywords = {str(each.arg): each.value for each in call.keywords}
        try:
            bound = _signature(_CALLS[name], call).bind(*call.args, **keywords)
        except TypeError:
            problem = f"Wrong arguments: write {_CALLS[name]}, which is {spelling}."
            raise self.error(problem, call) from None
        bound.apply_defaults()
        spelled: ast.expr = _Filler(bound.arguments).visit(_parsed_at(spelling, call))
        return spelled


class _Filler(ast.NodeTransformer):
    def __init__(self, arguments: Mapping[str, ast.expr]) -> None:
        self.arguments = arguments

    def visit_Name(self, tree: ast.Name) -> ast.expr:
        return self.arguments.get(tree.id, tree)


def _signature(call: str, place: ast.expr) -> inspect.Signature:
    tree = _parsed_at(call, place)
    assert isinstance(tree, ast.Call)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    required = [inspect.Parameter(ast.unparse(arg), kind) for arg in tree.args]
    optional = [inspect.Parameter(str(k.arg), kind, default=k.value) for k in tree.keywords]
    return inspect.Signature([*required, *optional])


def _parsed_at(text: str, place: ast.expr) -> ast.expr:
    tree = ast.parse(text, mode="eval").body
    for node in ast.walk(tree):
        ast.copy_location(node, place)
    return tree


def _dotted(tree: ast.expr) -> str | None:
    """A name such as torch.nn.functional, or None for any other expression."""
    match tree:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, name) if prefix := _dotted(owner):
            return f"{prefix}.{name}"
    return None
