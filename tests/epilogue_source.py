"""An expression's Triton functions, as a module holds them, with nothing else."""

from types import SimpleNamespace

from kgen.codegen import link, render

TEMPLATE = """
{% from "epilogue.py.jinja" import epilogue_functions with context %}
import triton
import triton.language as tl

# <runtime>


{{ epilogue_functions() }}
"""


def source_of(epilogue, backward=True):
    template = render._environment().from_string(TEMPLATE)
    return link.link(template.render(epilogue=epilogue, spec=SimpleNamespace(backward=backward)))
