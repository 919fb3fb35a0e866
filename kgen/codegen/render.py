"""From a Spec to the source of its files, before Black lays it out."""

import functools
import hashlib
import re
from dataclasses import replace
from typing import Any

import jinja2

from kgen.codegen import identifiers, shim, tuned_table
from kgen.codegen.backward import Backward
from kgen.codegen.filters import FILTERS
from kgen.codegen.formats import format_of, loop_format_of
from kgen.codegen.holdings import Holdings, holdings
from kgen.codegen.link import link
from kgen.codegen.variables import Side, Variables
from kgen.spec import interface
from kgen.spec.adoption import Adoption
from kgen.spec.flags import canonical_command
from kgen.spec.variant import BIAS_SHAPES, DTYPES, Spec
from kgen.spec.weights import WEIGHTS

_HASH_PLACE = "<<hash>>"
_MODULE = "modules/module.py.jinja"
# Black and ruff break a long `a, b = x, y` alike only if its right side has brackets.
_LONG_UNPACKING = re.compile(r"^(?=.{89})( +[\w.]+(?:, [\w.]+)+ = )([^#\n]*[\w)\]])$", re.MULTILINE)


def render_module(spec: Spec) -> str:
    if not spec.shared:
        return _hashed(_render(_MODULE, spec))
    text = _render(_MODULE, spec, runtime_version=_hash(_runtime()))
    return _hashed(identifiers.qualified(text, identifiers.defined(_runtime()), "_rt"))


def render_runtime() -> str:
    return _hashed(_runtime())


def render_meaning(spec: Spec) -> str:
    """The module's `_in_torch` alone. Its only global is `torch`."""
    return _render("ops/in_torch.py.jinja", spec)


def render_shim(spec: Spec) -> str:
    family = shim.family(spec)
    template = _environment().get_template("shim.py.jinja")
    text = template.render(
        spec=spec,
        module_facts=shim.module_facts(spec),
        family=family,
        family_facts=shim.family_facts(spec),
        families=[family, shim.ADAPTER] if spec.lora else [family],
        example_flags=shim.example_flags(spec),
        engine_version=_hash(_engine()),
    )
    return link(text)


def render_precompile() -> str:
    return _hashed(_engine())


def render_swap(adoption: Adoption) -> str:
    template = _environment().get_template("swap/swap.py.jinja")
    groups = WEIGHTS[adoption.weights].groups if adoption.weights else ()
    return template.render(adoption=adoption, groups=groups, engine_version=_hash(_swap_engine()))


def render_swap_engine() -> str:
    return _hashed(_swap_engine())


def formatted(text: str) -> str:
    import black  # Slow to import, and only a file that is written or shown needs it.

    return black.format_str(_LONG_UNPACKING.sub(r"\1(\2)", text), mode=black.Mode())


@functools.cache
def _runtime() -> str:
    return _environment().get_template("modules/runtime.py.jinja").render(holds=Holdings())


@functools.cache
def _engine() -> str:
    template = _environment().get_template("shim_engine.py.jinja")
    return link(template.render(families=shim.ALL_FAMILIES))


@functools.cache
def _swap_engine() -> str:
    return link(_environment().get_template("swap/engine.py.jinja").render())


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[: len(_HASH_PLACE)]


def _hashed(text: str) -> str:
    return text.replace(_HASH_PLACE, _hash(text))


@functools.lru_cache(256)
def _name_inputs(spec: Spec) -> dict[str, Side]:
    """Each input keeps the user's name, unless the module has a use of its own for it."""
    if spec.epilogue is None or not spec.epilogue.inputs:
        return {}
    inputs = spec.epilogue.inputs
    stand_ins = {item.name: Side(f"_{i}", f"_{i}", item.form) for i, item in enumerate(inputs)}
    # As one file, so that the runtime's names count too.
    draft = _render(_MODULE, replace(spec, shared=False), stand_ins, draft=True)
    taken, labels, sides = identifiers.used(draft), {item.name for item in inputs}, {}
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


def _render(template: str, spec: Spec, sides: dict[str, Side] | None = None, **extra: Any) -> str:
    back = Backward(Variables(spec, sides or _name_inputs(spec)))
    context: dict[str, Any] = {
        "spec": spec,
        "op": spec.op,
        "epilogue": spec.epilogue,
        "weights": spec.weights,
        "v": back.v,
        "back": back,
        "holds": holdings(back),
        "format": format_of(spec),
        "loop_format": loop_format_of(spec),
        "half": spec.dtype != "fp32",
        "draft": False,
        "command_for": lambda **changes: canonical_command(replace(spec, **changes)),
    }
    return _environment().get_template(template).render(context | extra)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kgen_templates", ""),
        undefined=jinja2.StrictUndefined,
        optimized=False,  # A template is rendered once or twice, so that would not pay.
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(BIAS_SHAPES=BIAS_SHAPES, DTYPES=DTYPES, code_hash=_HASH_PLACE)
    environment.globals.update(interface=interface, tuned_row=tuned_table.row)
    environment.filters.update(FILTERS)
    environment.policies["json.dumps_kwargs"] = {}  # Jinja would sort a dict's keys.
    return environment
