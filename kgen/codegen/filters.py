"""Jinja filters that lay out lists and text where Black will not."""

import json
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping

_LINE_LENGTH = 88
_LONG_CALL = re.compile(r"^(?=.{89})( +)((?:\w+ = )?\w+\()([^()\n]*)\)$", re.MULTILINE)


def _tuple_of(names: list[str]) -> str:
    return f"({names[0]},)" if len(names) == 1 else f"({', '.join(names)})"


def _bare_tuple(names: list[str]) -> str:
    """Without the brackets, where it needs none."""
    return ", ".join(names) if len(names) > 1 else _tuple_of(names)


def _by_name(names: Iterable[str]) -> str:
    """A dict of these variables."""
    return "{" + ", ".join(f'"{name}": {name}' for name in names) + "}"


def _each(names: Iterable[str], pattern: str) -> list[str]:
    return [pattern.format(name) for name in names]


def _keywords(values: Mapping[str, object]) -> list[str]:
    return [f"{name}={value!r}".replace("'", '"') for name, value in values.items()]


def _fill(arguments: list[str], indent: int) -> str:
    """Packs arguments into lines, for lists that `# fmt: skip` keeps from Black."""
    lines = [""]
    for argument in arguments:
        if lines[-1] and indent + len(lines[-1]) + len(argument) + 2 > _LINE_LENGTH:
            lines.append("")
        lines[-1] = f"{lines[-1]} {argument},".lstrip()
    return f"\n{' ' * indent}".join(lines)


def _arguments(arguments: list[str], indent: int, end: str = ")") -> str:
    """What follows `name(`. Black would give each argument of a long call a line."""
    listed, margin = ", ".join(arguments), " " * indent
    if indent + 4 + len(listed) <= _LINE_LENGTH:
        return listed + end
    return f"\n{margin}    {_fill(arguments, indent + 4)}\n{margin}{end}  # fmt: skip"


def _pack_calls(code: str) -> str:
    """Lays out each line that is one long call as `_arguments` would."""

    def packed(found: re.Match[str]) -> str:
        margin, start, listed = found.groups()
        return margin + start + _arguments(listed.split(", "), len(margin))

    return _LONG_CALL.sub(packed, code)


def _signature(parameters: list[str], returns: str = "") -> str:
    """What follows `def name(`."""
    return _arguments(parameters, 0, f") -> {returns}:" if returns else "):")


def _prose(text: str, indent: int = 0) -> str:
    """A paragraph of a docstring, with room for its quotes."""
    lines = textwrap.wrap(" ".join(text.split()), _LINE_LENGTH - indent - 3, break_on_hyphens=False)
    return f"\n{' ' * indent}".join(lines)


def _docstring(text: str) -> str:
    """That of a top-level function."""
    lines = _prose(text, 7).splitlines()
    return '"""' + "\n    ".join(line.strip() for line in lines) + '"""'


def _literal(text: str, indent: int) -> str:
    """Adjacent string literals, one for each line."""
    width = _LINE_LENGTH - indent - 3
    lines = textwrap.wrap(text, width, drop_whitespace=False, break_on_hyphens=False)
    return f"\n{' ' * indent}".join(json.dumps(line) for line in lines)


def _schema(schema: str) -> str:
    """The same for an op's schema, whose lines end only between its arguments."""
    return _literal(re.sub(r"(?<!,) ", "~", schema), 4).replace("~", " ")


FILTERS: dict[str, Callable[..., object]] = {
    "arguments": _arguments,
    "bare_tuple": _bare_tuple,
    "by_name": _by_name,
    "commas": ", ".join,
    "docstring": _docstring,
    "each": _each,
    "fill": _fill,
    "keywords": _keywords,
    "literal": _literal,
    "pack_calls": _pack_calls,
    "prose": _prose,
    "schema": _schema,
    "signature": _signature,
    "tuple_of": _tuple_of,
}
