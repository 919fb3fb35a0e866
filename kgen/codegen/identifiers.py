"""The names in rendered source, found by pattern: to parse it would double `check`'s time."""

import re
from collections.abc import Collection

_TEXT = r'''"""[\s\S]*?"""|"(?:[^"\\\n]|\\.)*"|#.*'''
_NAME = r"(?<![\w.])[A-Za-z_]\w*"


def used(source: str) -> set[str]:
    """All but attributes, and the words of comments and strings."""
    return set(re.findall(rf"{_TEXT}|({_NAME})", source))


def imported(source: str) -> set[str]:
    """Those that an import could supply: a class, or the first of `a.b` or `a[b]`."""
    return set(re.findall(rf"{_TEXT}|(?<![\w.])([A-Z]\w+|[a-z_]+(?=\.[a-zA-Z_]|\[))", source))


def assigned(source: str) -> set[str]:
    """The variables that its statements assign to."""
    return used(" ".join(re.findall(r"^ +([\w, ]+) = ", source, re.MULTILINE)))


def defined(source: str) -> set[str]:
    """The private names that stand at the top level."""
    return set(re.findall(r"^(?:def |class )?(_[A-Za-z]\w*)(?=[(:]| =)", source, re.MULTILINE))


def qualified(source: str, names: Collection[str], owner: str) -> str:
    """The source with each use of one of `names` turned into `owner.name`."""

    def qualify(match: re.Match[str]) -> str:
        return f"{owner}.{match[0]}" if match[0] in names else match[0]

    return re.sub(rf"{_TEXT}|(?<![\w.])_\w+", qualify, source)
