"""A `--name` or an `--input` that worked in a release still does, whatever a module now holds.

That is so by construction: a module's own names start with an underscore, which a user's cannot.
"""

import ast

import pytest
from chosen_names import fault_of_inputs, fault_of_name

from kgen.codegen.families import FAMILIES, family_of
from kgen.codegen.render import render_module
from kgen.spec import interface
from kgen.spec.flags import parse_command
from kgen.spec.names import TAKEN_MODULES, bound_names

EPILOGUE = '--name fused --epilogue "tanh(x * y)" --input y:scalar --dtype any --cpu torch'
COMMANDS = [
    *(f"{op} {EPILOGUE}" for op in ("baddbmm", "linear", "pointwise", "linear_cross_entropy")),
    f"linear_log_probs {EPILOGUE}",
    f"linear --weights fp8 {EPILOGUE}",
    f"linear --weights int4 --lora {EPILOGUE}",
    *(f"{op} --dtype any --cpu torch" for op in ("addmm", "swiglu", "mul_relu")),
    *(f"{op} --dtype any --cpu torch" for op in ("grouped_mm", "experts")),
    *(f"{op} --lora --dtype any --cpu torch" for op in ("mlp", "qkv", "experts")),
    f"scaled_mm --math int8 {EPILOGUE} --dtype fp32",
    f"linear --weights int8 --math int8 --lora {EPILOGUE}",
    "mlp --math fp8 --dtype any --cpu torch",
    "linear --shared",
]
# The released modules imported these, so no release has taken one as a --name.
IMPORTED = {"Any", "Callable", "Iterator", "ModuleType", "NamedTuple", "Sequence", "Tensor"}
IMPORTED |= {"TensorDescriptor", "tl"}
# Variables of the kernels and of the plans.
OWN_WORDS = ["a", "m", "acc", "block", "shape", "plan", "pre", "fused"]


def test_the_commands_have_each_family():
    assert {family_of(parse_command(command)) for command in COMMANDS} == set(FAMILIES)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_module_takes_no_name_that_a_user_could_have_chosen(command):
    spec = parse_command(command)
    tree = ast.parse(render_module(spec))
    public = {name for name in bound_names(tree) if not name.startswith("_")}
    assert public <= {*interface.exports(spec), *IMPORTED, *TAKEN_MODULES}

    (function,) = (node for node in tree.body if getattr(node, "name", "") == spec.function)
    variables = {name for name in bound_names(function) if not name.startswith("_")}
    assert variables == {parameter.name for parameter in interface.parameters(spec)}


@pytest.mark.parametrize("op", ["linear", "addmm", "pointwise"])
def test_inputs_may_have_the_names_of_a_modules_own_variables(op, tmp_path):
    assert fault_of_inputs(op, OWN_WORDS, tmp_path) is None


@pytest.mark.parametrize(("op", "name"), [("linear", "plan"), ("swiglu", "gate"), ("addmm", "run")])
def test_so_may_its_function(op, name, tmp_path):
    assert fault_of_name(op, name, tmp_path) is None
