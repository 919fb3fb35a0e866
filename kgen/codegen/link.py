"""Makes a rendered file stand alone, by copying in what it reaches of kgen/runtime/.

A template imports from kgen.runtime as any Python file would. The linker follows those
names from definition to definition, and copies each as source text, with its comments.
It never imports the runtime, so writing a file needs no torch.

An import may stand anywhere at the top level, and one that nothing uses is dropped.
`import *` offers each name that a file of the runtime defines.
"""

import ast
import functools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

RUNTIME = "kgen.runtime"
PLACE = "# <runtime>\n"  # Where a template wants the copies.
# The packages that modules use, in the order of their copies. Each imports only those before it.
LAYERS = "kernels", "planner", "launch", "torch_ops", "weights", "drivers"
_ROOT = Path(__file__).parents[2]
_HEADING = "# ---- "
_END = "# ==== The runtime ends here.\n"
_STAND_IN = "def _copies():\n    pass\n"


class Import(NamedTuple):
    module: str
    name: str = ""  # Empty for `import module`.
    alias: str = ""

    @property
    def bound(self) -> str:
        return self.alias or self.name or self.module.partition(".")[0]

    @property
    def is_runtime(self) -> bool:
        return self.module.startswith(RUNTIME)


@dataclass(eq=False)
class Definition:
    """A top-level statement, with any that follow it and bind no name of their own."""

    names: list[str]
    text: str  # With the comments and the empty lines above it.
    uses: set[str]
    stands_apart: bool  # A function or a class, which has two empty lines on each side.


@dataclass(eq=False)
class Source:
    module: str
    docstring: str
    imports: dict[str, Import] = field(default_factory=dict)  # By the name that each binds.
    definitions: list[Definition] = field(default_factory=list)

    @property
    def layer(self) -> int:
        package = self.module.split(".")[2]
        return LAYERS.index(package) if package in LAYERS else len(LAYERS)

    @functools.cached_property
    def by_name(self) -> dict[str, Definition]:
        return {name: each for each in self.definitions for name in each.names}


def link(text: str, whole: bool = False) -> str:
    """The text with the runtime's code at PLACE. If `whole`, its unused imports count too."""
    parsed = _Parsed(text)
    roots = parsed.imports if whole else parsed.used_imports
    reached, outside = _reach(roots)
    parts = filter(None, (_part(source, reached) for source in _in_order(roots)))
    return parsed.with_imports(outside).replace(PLACE, "\n\n".join([*parts, _END]))


def bind(text: str, owner: str) -> str:
    """For a shared module: at PLACE, it takes each name from the module called `owner`."""
    parsed = _Parsed(text)
    used = set(parsed.used_imports)
    names = sorted(each.name for each in used if each.is_runtime)
    bindings = "".join(f"{name}: Any = {owner}.{name}\n" for name in names)
    outside = {each for each in used if not each.is_runtime} | {Import("typing", "Any")}
    return parsed.with_imports(outside).replace(PLACE, bindings)


def without_copies(text: str) -> tuple[str, str]:
    """A linked text with a stand-in for the runtime's code, and that code."""
    if _END not in text:
        return text, ""
    copies = text[text.index(_HEADING) : text.index(_END)]
    return text.replace(copies, f"{_STAND_IN}\n\n"), copies


def with_copies(text: str, copies: str) -> str:
    return text.replace(f"{_STAND_IN}\n\n", copies)


def files_for_modules() -> list[str]:
    """The import name of each file of the runtime that some module may need."""
    paths = [
        path for layer in LAYERS for path in sorted(_path(f"{RUNTIME}.{layer}").glob("[!_]*.py"))
    ]
    return [f"{RUNTIME}.{path.parent.name}.{path.stem}" for path in paths]


class _Parsed:
    """A rendered template."""

    def __init__(self, text: str) -> None:
        self.tree, self.lines = ast.parse(text), text.splitlines(keepends=True)
        self.statements = [node for node in self.tree.body if _is_import(node)]
        self.imports = [each for node in self.statements for each in _imports(node)]

    @property
    def used_imports(self) -> list[Import]:
        used = _uses(self.tree)
        return [each for each in self.imports if each.bound in used]

    def with_imports(self, imports: set[Import]) -> str:
        """Its text with these in place of the first import, and with no other."""
        lines = self.lines.copy()
        for node in reversed(self.statements):
            del lines[node.lineno - 1 : node.end_lineno]
        lines.insert(self.statements[0].lineno - 1, _import_block(imports))
        return "".join(lines)


def _path(module: str) -> Path:
    return _ROOT.joinpath(*module.split("."))


@functools.cache
def source_of(module: str) -> Source:
    text = _path(module).with_suffix(".py").read_text("utf-8")
    tree, lines = ast.parse(text), text.splitlines(keepends=True)
    source = Source(module, ast.get_docstring(tree) or "")
    start = tree.body[0].end_lineno
    for node in tree.body[1:]:
        own, start = "".join(lines[start : node.end_lineno]), node.end_lineno
        if _is_import(node):
            source.imports |= {each.bound: each for each in _imports(node)}
        elif names := _bound_names(node):
            stands_apart = isinstance(node, ast.FunctionDef | ast.ClassDef)
            source.definitions.append(Definition(names, own, _uses(node), stands_apart))
        else:
            source.definitions[-1].text += own
            source.definitions[-1].uses |= _uses(node)
    return source


def _reach(roots: Iterable[Import]) -> tuple[set[Definition], set[Import]]:
    """The runtime's definitions that these imports lead to, and all other imports."""
    reached: set[Definition] = set()
    outside: set[Import] = set()
    pending = list(roots)
    while pending:
        wanted = pending.pop()
        if not wanted.is_runtime:
            outside.add(wanted)
            continue
        source = source_of(wanted.module)
        definition = source.by_name[wanted.name]
        if definition in reached:
            continue
        reached.add(definition)
        for name in definition.uses:
            if name in source.by_name:
                pending.append(Import(wanted.module, name))
            elif name in source.imports:
                pending.append(source.imports[name])
    return reached, outside


def _in_order(imports: Iterable[Import]) -> list[Source]:
    """The runtime's files, layer by layer, and each after those that it imports."""
    ordered: list[Source] = []

    def visit(imports: Iterable[Import]) -> None:
        for each in imports:
            if each.is_runtime and (source := source_of(each.module)) not in ordered:
                visit(source.imports.values())
                ordered.append(source)

    visit(imports)
    return sorted(ordered, key=lambda source: source.layer)


def _part(source: Source, reached: set[Definition]) -> str:
    """What is reached of one file, under its docstring as a heading."""
    definitions = [each for each in source.definitions if each in reached]
    if not definitions:
        return ""
    title, *rest = source.docstring.splitlines()
    heading = [_HEADING + title, *(f"# {line}".rstrip() for line in rest)]
    text, needs_gap = "".join(f"{line}\n" for line in heading), True
    for each in definitions:
        text += "\n\n" + each.text.lstrip("\n") if needs_gap or each.stands_apart else each.text
        needs_gap = each.stands_apart
    return text


def _is_import(node: ast.stmt) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _imports(node: ast.stmt) -> Iterator[Import]:
    if isinstance(node, ast.Import):
        yield from (Import(each.name, alias=each.asname or "") for each in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module:
        for each in node.names:
            names = source_of(node.module).by_name if each.name == "*" else [each.name]
            yield from (Import(node.module, name, each.asname or "") for name in names)


def _bound_names(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Assign):
        targets = node.targets
    else:
        targets = [node.target] if isinstance(node, ast.AnnAssign) else []
    return [each.id for each in targets if isinstance(each, ast.Name)]


def _uses(tree: ast.AST) -> set[str]:
    """The names that it reads, in quoted annotations too."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            names.add(node.id)
        annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
        if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
            names |= _uses(ast.parse(annotation.value))
    return names


def _import_block(imports: set[Import]) -> str:
    """In isort's order: the standard library and then the rest, each with `from` last."""
    standard = {each for each in imports if each.module.split(".")[0] in sys.stdlib_module_names}
    sections = [_import_lines(section) for section in (standard, imports - standard) if section]
    return "\n".join(sections)


def _import_lines(imports: set[Import]) -> str:
    lines = []
    for each in sorted(each for each in imports if not each.name):
        lines.append(_aliased(f"import {each.module}", each.alias))
    for module in sorted({each.module for each in imports if each.name}):
        members = [each for each in imports if each.module == module and each.name]
        if plain := sorted((each.name for each in members if not each.alias), key=_member_order):
            lines.append(f"from {module} import {', '.join(plain)}")
        for each in sorted(each for each in members if each.alias):
            lines.append(_aliased(f"from {module} import {each.name}", each.alias))
    return "".join(f"{line}\n" for line in lines)


def _aliased(statement: str, alias: str) -> str:
    return f"{statement} as {alias}" if alias else statement


def _member_order(name: str) -> tuple[bool, bool, str]:
    """Constants, then classes, then the rest."""
    is_constant = len(name) > 1 and name.isupper()
    return not is_constant, not name[0].isupper(), name.lower()
