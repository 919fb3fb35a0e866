"""Read the declarations of an expression's inputs."""

import builtins
import keyword
from dataclasses import dataclass

from kgen.epilogue.language import MAX_INPUTS, SIGNATURES
from kgen.errors import UsageError

FORMS = {form: form for form in ("row", "column", "full", "scalar")}
FORMS |= {"mx1": "row", "1xn": "column", "mxn": "full"}
RESERVED = {
    **dict.fromkeys(dir(builtins), "is a Python builtin"),
    **dict.fromkeys(keyword.kwlist, "is a Python keyword"),
    **dict.fromkeys(SIGNATURES, "is a function of the language"),
    **dict.fromkeys(("torch", "triton", "tl", "Tensor"), "is imported by the module"),
    **dict.fromkeys(("grad", "result", "FAST"), "is used by the module's kernels"),
    **dict.fromkeys(("l", "I", "O"), "looks like a digit, which linters refuse"),
    "x": "is always there and needs no --input",
}


@dataclass(frozen=True)
class Input:
    name: str
    form: str  # "row", "column", "full" or "scalar".


def error_at(problem: str, text: str, start: int, end: int) -> UsageError:
    """An error that shows the text near start:end, with carets under that part."""
    first = max(0, start - 40)
    shown = "".join(c if " " <= c <= "~" else "?" for c in text[first : first + 76])
    carets = " " * (start - first) + "^" * max(1, end - start)
    return UsageError(f"{problem}\n  {shown}\n  {carets[:76]}")


def parse_inputs(declarations: tuple[str, ...]) -> tuple[Input, ...]:
    if len(declarations) > MAX_INPUTS:
        problem = f"An expression takes at most {MAX_INPUTS} inputs; combine some beforehand."
        raise error_at(problem, declarations[MAX_INPUTS], 0, len(declarations[MAX_INPUTS]))
    inputs: dict[str, Input] = {}
    for text in declarations:
        name, _, form = text.partition(":")
        if form.lower() not in FORMS:
            problem = (
                "Write an input as NAME:FORM, where FORM is row (M, 1), column (N,), "
                "full (M, N) or scalar."
            )
            raise error_at(problem, text, len(text) - len(form), len(text))
        if not (name.isascii() and name.isidentifier()) or name.startswith("_"):
            problem = "An input's name is an ASCII letter, then letters, digits or underscores."
        elif name in RESERVED:
            problem = f"`{name}` {RESERVED[name]}. Give the input another name."
        elif name in inputs:
            problem = f"The input `{name}` is declared twice. Remove or rename one."
        else:
            inputs[name] = Input(name, FORMS[form.lower()])
            continue
        raise error_at(problem, text, 0, len(name))
    return tuple(inputs.values())
