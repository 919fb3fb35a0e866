"""Which names a user may give to a module, its function and its inputs."""

import ast
import builtins
import keyword
import re
import sys
from collections.abc import Iterator

from kgen.errors import UsageError
from kgen.spec.interface import parameters
from kgen.spec.variant import Spec

MAX_NAME_LENGTH = 64
SHIM_SUFFIX = "_precompile"
TAKEN_MODULES = sys.stdlib_module_names | {"kgen", "numpy", "torch", "triton"}


def check_module_name(name: str) -> None:
    if len(name) > MAX_NAME_LENGTH:
        raise UsageError(f"--name has {len(name)} characters; use at most {MAX_NAME_LENGTH}.")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise UsageError(
            f"--name {name!r} must be a Python identifier: an ASCII letter, then letters, digits "
            "or underscores, such as fast_mm. It takes no `.py`, and the folder goes in -o."
        )
    if name in TAKEN_MODULES:
        raise _taken(name, f"{name}.py would hide the module `{name}`")
    if name.endswith(SHIM_SUFFIX):
        raise _taken(name, f"names that end in {SHIM_SUFFIX} are kept for shims")


def check_public_names(spec: Spec) -> None:
    for name in _chosen_names(spec):
        if keyword.iskeyword(name):
            raise _clash(spec, name, "is a Python keyword")
        if hasattr(builtins, name):
            raise _clash(spec, name, "would hide Python's builtin")
    arguments = [parameter.name for parameter in parameters(spec)]
    names = [spec.function, *arguments]
    if spec.layer:
        names.append("self")
    for name in (item.partition(":")[0] for item in spec.inputs):
        if names.count(name) > 1:
            owner = "the function" if name == spec.function else f"an argument of {spec.op.name}"
            raise UsageError(f"--input {name}: that is the name of {owner}. Rename the input.")
    if names.count(spec.function) > 1:  # The argument would hide the function where it is called.
        raise _clash(spec, spec.function, "is already used in the module")


def check_rendered_names(spec: Spec, module: str) -> None:
    """Reads the rendered code, so that no list of its imports has to follow the templates."""
    for name in _chosen_names(spec):
        if list(bound_names(ast.parse(module))).count(name) > 1:
            raise _clash(spec, name, "is already used in the module")


def _chosen_names(spec: Spec) -> list[str]:
    return list(filter(None, (spec.function, spec.layer))) if spec.custom_name else []


def bound_names(scope: ast.AST) -> Iterator[str]:
    """Each name that a scope binds, once for each binding."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif not isinstance(node, ast.Lambda | ast.comprehension):
            yield from bound_names(node)


def _clash(spec: Spec, name: str, reason: str) -> UsageError:
    subject = f"`{name}`" if name == spec.function else f"its layer `{name}`"
    return _taken(spec.function, f"{subject} {reason}")


def _taken(name: str, reason: str) -> UsageError:
    example = f"fused_{name.removesuffix(SHIM_SUFFIX)}"
    return UsageError(f"--name {name}: {reason}. Choose another name, such as {example}.")
