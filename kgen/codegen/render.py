"""From a Spec to the source of its files: describe, render, link, and at last run Black."""

import ast
import functools
import hashlib
import re
from typing import Any

import jinja2

from kgen.codegen import link, shim, tuned_table
from kgen.codegen.families import FAMILIES, family_of
from kgen.codegen.filters import FILTERS
from kgen.codegen.fused import fused_of
from kgen.codegen.public import Public
from kgen.spec import interface
from kgen.spec.adoption import Adoption
from kgen.spec.variant import DTYPES, Spec
from kgen.spec.weights import WEIGHTS

_HASH_PLACE = "<<hash>>"
_MEANING = "LogProbs", "_in_torch", "_linear_in_8_bits", "_ProductIn8Bits", "_rows_in_8_bits"
# Black and ruff break a long `a, b = x, y` alike only if its right side has brackets.
_LONG_UNPACKING = re.compile(r"^(?=.{89})( +[\w.]+(?:, [\w.]+)+ = )([^#\n]*[\w)\]])$", re.MULTILINE)
_LEFT_BY_AN_EMPTY_MACRO = re.compile(r"^ +\n", re.MULTILINE)


def render_module(spec: Spec) -> str:
    if spec.shared:
        return _hashed(link.bind(_unlinked_module(spec, _hash(_runtime())), owner="_rt"))
    return _hashed(link.link(_unlinked_module(spec)))


def render_runtime() -> str:
    return _hashed(_runtime())


def render_meaning(spec: Spec) -> str:
    """The module's `_in_torch`, with what it defines for that. They read `torch` and `typing`."""
    statements = ast.parse(_unlinked_module(spec)).body
    wanted = [x for x in statements if getattr(x, "name", "") in _MEANING]
    return "\n".join(map(ast.unparse, wanted))


def render_shim(spec: Spec) -> str:
    family = shim.family(spec)
    text = _render(
        "shim",
        spec=spec,
        module_facts=shim.module_facts(spec),
        family=family,
        family_facts=shim.family_facts(spec),
        families=[family, shim.ADAPTER] if spec.lora and not spec.op.own_kind else [family],
        example_flags=shim.example_flags(spec),
        engine_version=_hash(_shim_engine()) if spec.shared else "",
    )
    return link.link(text)


def render_precompile() -> str:
    return _hashed(_shim_engine())


def render_swap(adoption: Adoption) -> str:
    return _render(
        "swap",
        adoption=adoption,
        dtypes=[f"torch.{DTYPES[dtype]}" for dtype in adoption.dtypes],
        groups=WEIGHTS[adoption.weights].groups if adoption.weights else (),
        engine_version=_hash(_swap_engine()),
    )


def render_swap_engine() -> str:
    return _hashed(_swap_engine())


def formatted(text: str) -> str:
    import black  # Slow to import, and only a file that is written or shown needs it.

    # The runtime is laid out already, and is most of the text.
    own, copied = link.without_copies(text)
    own = black.format_str(_LONG_UNPACKING.sub(r"\1(\2)", own), mode=black.Mode())
    return link.with_copies(own, copied)


def _unlinked_module(spec: Spec, runtime_version: str = "") -> str:
    family = family_of(spec)
    return _render(
        f"families/{family}",
        spec=spec,
        op=spec.op,
        name=spec.function,
        epilogue=spec.epilogue,
        fused=fused_of(spec),
        public=Public(spec),
        has_half=spec.dtype != "fp32",
        has_float32="fp32" in spec.dtypes and not spec.op.takes_8_bits,
        tuned_rows=[tuned_table.row(entry) for entry in spec.tuning],
        has_torch_rows=any(entry.schedule.backend == "aten" for entry in spec.tuning),
        runtime_version=runtime_version,
        **FAMILIES[family](spec)._asdict(),
    )


@functools.cache
def _runtime() -> str:
    return link.link(_render("runtime", files=link.files_for_modules()), whole=True)


@functools.cache
def _shim_engine() -> str:
    return link.link(_render("shim_engine", families=shim.ALL_FAMILIES))


@functools.cache
def _swap_engine() -> str:
    return link.link(_render("swap_engine"))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[: len(_HASH_PLACE)]


def _hashed(text: str) -> str:
    return text.replace(_HASH_PLACE, _hash(text))


def _render(template: str, /, **variables: Any) -> str:
    text = _environment().get_template(f"{template}.py.jinja").render(variables)
    return _LEFT_BY_AN_EMPTY_MACRO.sub("", text)


def _placed(value: Any) -> Any:
    """A macro's lines start where its call stands, and end with the call's own line."""
    return value.strip() if isinstance(value, str) and value.endswith("\n") else value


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
        finalize=_placed,
    )
    environment.globals.update(code_hash=_HASH_PLACE, interface=interface)
    environment.filters.update(FILTERS)
    return environment
