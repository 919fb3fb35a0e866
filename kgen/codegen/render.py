"""From a Spec to the source of its module and its shim."""

import functools
import hashlib
import io
import tokenize
from dataclasses import replace
from typing import Any

import jinja2

from kgen.codegen import tuned_table
from kgen.codegen.backward import Backward
from kgen.codegen.filters import FILTERS
from kgen.codegen.variables import Side, Variables
from kgen.spec import interface
from kgen.spec.flags import canonical_command
from kgen.spec.variant import BIAS_SHAPES, DTYPES, Spec

_HASH_PLACE = "<<hash>>"


def render_module(spec: Spec) -> str:
    text = _render("module.py.jinja", spec, _name_inputs(spec))
    code_hash = hashlib.sha256(text.encode()).hexdigest()[: len(_HASH_PLACE)]
    return text.replace(_HASH_PLACE, code_hash)


def render_shim(spec: Spec) -> str:
    return _render("precompile.py.jinja", spec, _name_inputs(spec))


def render_runtime() -> str:
    return _environment().get_template("shared_runtime.py.jinja").render()


def render_precompile() -> str:
    return _environment().get_template("shared_precompile.py.jinja").render()


def formatted(text: str) -> str:
    import black  # Slow to import, and only a file that is written or shown needs it.

    return black.format_str(text, mode=black.Mode())


def _name_inputs(spec: Spec) -> dict[str, Side]:
    """Each input keeps the user's name, unless the module has a use of its own for it."""
    if spec.epilogue is None or not spec.epilogue.inputs:
        return {}
    inputs = spec.epilogue.inputs
    stand_ins = {item.name: Side(f"_{i}", f"_{i}", item.form) for i, item in enumerate(inputs)}
    draft = _render("module.py.jinja", spec, stand_ins, draft=True)
    tokens = tokenize.generate_tokens(io.StringIO(draft).readline)
    taken = {token.string for token in tokens if token.type == tokenize.NAME}
    labels = {item.name for item in inputs}
    sides = {}
    for item in inputs:
        name = item.name
        while _spellings(name) & (taken | labels - {item.name}):
            name += "_in"
        taken |= _spellings(name)
        sides[item.name] = Side(item.name, name, item.form)
    return sides


def _spellings(name: str) -> set[str]:
    """Every variable that the templates derive from an input's name."""
    return {name, f"d_{name}", f"needs_{name}", f"{name}_block"}


def _render(template: str, spec: Spec, sides: dict[str, Side], draft: bool = False) -> str:
    variables = Variables(spec, sides)
    context: dict[str, Any] = {
        "spec": spec,
        "op": spec.op,
        "epilogue": spec.epilogue,
        "v": variables,
        "back": Backward(variables),
        "draft": draft,
        "code_hash": _HASH_PLACE,
        "z": "z, " if spec.op.batched else "",
        "half": spec.dtype != "fp32",
        "fp32": "fp32" in spec.dtypes,
        "splits": spec.op.product and not spec.batch_invariant,
        "tuned_rows": [tuned_table.written_row(spec, entry) for entry in spec.tuning],
        "routes": any(entry.schedule.backend == "aten" for entry in spec.tuning),
        "command_for": lambda **changes: canonical_command(replace(spec, **changes)),
    }
    return _environment().get_template(template).render(context)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kgen_templates", ""),
        undefined=jinja2.StrictUndefined,
        optimized=False,  # A template is rendered once or twice, so that would not pay.
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(BIAS_SHAPES=BIAS_SHAPES, DTYPES=DTYPES, interface=interface)
    environment.filters.update(FILTERS)
    return environment
