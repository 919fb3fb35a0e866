"""Describes kgen's flags and a module's signatures, in the form that interface.json holds."""

import functools
import inspect

import click
from as_a_user import load, shim_of

from kgen.cli import main

LAYER_METHODS = ("__init__", "forward", "from_linear", "reset_parameters")


def flags_of_commands():
    """For each command, what each of its flags takes."""
    context = click.Context(main)
    commands = {f"kgen {x}": main.get_command(context, x) for x in main.list_commands(context)}
    return {
        name: {
            flag: "nothing" if option.is_flag else "values" if option.multiple else "a value"
            for option in command.params
            if isinstance(option, click.Option)
            for flag in option.opts + option.secondary_opts
        }
        for name, command in ({"kgen": main} | commands).items()
    }


def callables_of(module_path):
    """A module's public functions, its layers' methods, and its shim's function."""
    module, shim = load(module_path), shim_of(module_path)
    found = {"precompile": _with_its_flags(load(shim).precompile)} if shim.exists() else {}
    for name in module.__all__:
        public = getattr(module, name)
        if inspect.isclass(public):
            methods = [method for method in LAYER_METHODS if hasattr(public, method)]
            found |= {f"{name}.{method}": getattr(public, method) for method in methods}
        elif callable(public):
            found[name] = public
    return found


def _with_its_flags(precompile):
    """A stand-in whose signature also names the keywords that it hands to its op's family."""
    family = precompile.__self__.family
    functions = [precompile, family.with_flags]
    if hasattr(family, "layer"):  # An adapter hands on those that are not its own.
        functions.append(family.layer.with_flags)
    shapes, *flags = (x for each in functions for x in inspect.signature(each).parameters.values())
    keywords = [x.replace(kind=x.KEYWORD_ONLY) for x in flags if x.kind is not x.VAR_KEYWORD]
    stand_in = functools.partial(precompile)
    stand_in.__signature__ = inspect.Signature([shapes, *keywords])
    return stand_in


def written_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def signatures_of(module_path):
    return {name: written_signature(x) for name, x in callables_of(module_path).items()}


def parameters_in(signature):
    return list(inspect.signature(eval(f"lambda {signature[1:-1]}: None")).parameters.values())
