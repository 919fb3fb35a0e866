"""Jinja filters that lay out lists and text where Black will not."""

import json
import textwrap
from collections.abc import Callable, Iterable, Mapping

from kgen.codegen import identifiers
from kgen.spec import interface

_LINE_LENGTH = 88


def _tuple_of(names: list[str]) -> str:
    return f"({', '.join(names)}{',' * (len(names) == 1)})"


def _fill(arguments: list[str], indent: int) -> str:
    """Packs arguments into lines, for lists that `# fmt: skip` keeps from Black."""
    lines = [""]
    for argument in filter(None, arguments):
        if lines[-1] and indent + len(lines[-1]) + len(argument) + 2 > _LINE_LENGTH:
            lines.append("")
        lines[-1] = f"{lines[-1]} {argument},".lstrip()
        lines[-1:] = map(str.lstrip, lines[-1].splitlines())  # A literal may have several.
    return f"\n{' ' * indent}".join(lines)


def _prose(text: str, indent: int = 0) -> str:
    lines = textwrap.wrap(" ".join(text.split()), _LINE_LENGTH - indent - 3, break_on_hyphens=False)
    return f"\n{' ' * indent}".join(lines)


def _literal(text: str, indent: int) -> str:
    """Adjacent string literals, one for each line."""
    width = _LINE_LENGTH - indent - 3
    lines = textwrap.wrap(text, width, drop_whitespace=False, break_on_hyphens=False)
    return f"\n{' ' * indent}".join(json.dumps(line) for line in lines)


def _schema(parameters: Mapping[str, str], results: int) -> str:
    declared = ", ".join(f"{kind} {name}" for name, kind in parameters.items())
    returned = ", ".join(["Tensor"] * results)
    return f"({declared}) -> {returned if results == 1 else f'({returned})'}"


def _constexprs(names: Iterable[str]) -> list[str]:
    return [f"{name}: tl.constexpr" for name in names]


def _by_name(names: Iterable[str], values: Mapping[str, str] = {}) -> str:
    return "{" + ", ".join(f'"{name}": {values.get(name, name)}' for name in names) + "}"


def _arguments(arguments: list[str], indent: int, end: str = ")") -> str:
    """What follows `name(`. Black would give each argument of a long call a line."""
    listed, margin = ", ".join(arguments), " " * indent
    if indent + 4 + len(listed) <= _LINE_LENGTH:
        return listed + end
    return f"\n{margin}    {_fill(arguments, indent + 4)}\n{margin}{end}  # fmt: skip"


def _signature(parameters: list[str], returns: str = "") -> str:
    """What follows `def name(`."""
    return _arguments(parameters, 0, f") -> {returns}:" if returns else "):")


def _keywords(values: Mapping[str, object]) -> list[str]:
    return [f"{name}={value!r}".replace("'", '"') for name, value in values.items()]


FILTERS: dict[str, Callable[..., object]] = {
    "annotated": "{}: {}".format,
    "arguments": _arguments,
    "assigned": lambda name, values={}: f"{name}={values.get(name, name)}",
    "by_name": _by_name,
    "signature": _signature,
    "wrapped": lambda name, pattern: pattern.format(name),
    "call": lambda value, function: function(value),
    "declared": interface.declare,
    "keywords": _keywords,
    "lookup": lambda name, names: names.get(name, name),
    "names_in": identifiers.imported,
    "variables_in": identifiers.assigned,
    "passed": interface.passed,
    "suffixed": "{}{}".format,
    "prefixed": "{1}{0}".format,
    "commas": ", ".join,
    "constexprs": _constexprs,
    "fill": _fill,
    "literal": _literal,
    "prose": _prose,
    "schema": _schema,
    "tuple_of": _tuple_of,
    "zip": zip,
}
