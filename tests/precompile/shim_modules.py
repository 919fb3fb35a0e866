"""The modules that these tests use. Each is written once for a process, when it is first needed."""

import importlib
import tempfile
from functools import cache
from pathlib import Path

from kgen.codegen import shim
from kgen.runtime.precompile.facts import _ModuleFacts
from kgen.runtime.precompile.families.adapter import _AdapterFamily
from kgen.spec.flags import parse_command
from kgen.vendor.kinds import recipes_of

COMMANDS = [
    "mm",
    "addmm --bias row",
    "addmm --bias column",
    "addmm --bias full --dtype fp16 --no-backward",
    "addmm --dtype fp32",
    "bmm --dtype fp16",
    "baddbmm --dtype any",
    "linear",
    "linear --activation gelu_tanh",
    "linear --activation gelu --name mlp",
    "linear --name capped --epilogue 'cap * tanh(x / cap) + skip' "
    "--input cap:scalar --input skip:full",
    "linear --weights fp8",
    "linear --weights int8",
    "linear --weights int4",
    "linear --lora",
    "linear --weights int4 --lora",
    "swiglu",
    "linear_cross_entropy",
    "linear_cross_entropy --dtype any --name capped_loss --epilogue 'cap * tanh(x / cap)' "
    "--input cap:scalar",
    "linear_log_probs",
    "grouped_mm",
    "experts",
    "experts --lora",
    "mlp",
    "mlp --lora",
    "qkv",
    "linear --weights nf4",
    "mlp --weights nf4 --lora",
    "qkv --weights fp8",
    "scaled_mm --math int8",
    "scaled_mm --math fp8",
    "scaled_mm --math fp8 --name scaled_gate --epilogue 'silu(x) * gate' --input gate:full",
    "linear --math int8",
    "linear --math fp8 --weights fp8 --lora",
    "mlp --math fp8",
    "mlp --math int8 --weights int8 --lora",
    "qkv --math int8 --lora",
    "qkv --math fp8 --weights fp8",
    "mul_relu",
    "pointwise --dtype any --name gate --epilogue 'sigmoid(x * scale) * y' "
    "--input scale:column --input y:full",
]
COMMAND_OF = {parse_command(command).name: command for command in COMMANDS}


def spec_of(name, shared=False):
    return parse_command(f"{COMMAND_OF[name]} --shared" if shared else COMMAND_OF[name])


@cache
def emitted(name, shared=False):
    """The module's path without `.py`. Black would take most of the time, and changes no call."""
    folder = Path(_folder(shared).name)
    for recipe in recipes_of(spec_of(name, shared)):
        (folder / recipe.file_name).write_text(recipe.source, "utf-8")
    return folder / name


@cache
def _folder(shared):
    return tempfile.TemporaryDirectory()


def family_of(name):
    """As the module's shim makes it, but from kgen's own runtime, which needs no Triton."""
    spec = spec_of(name)
    facts, (file, class_name) = _ModuleFacts(**shim.module_facts(spec)), shim.family(spec)
    source = importlib.import_module(f"kgen.runtime.precompile.families.{file}")
    family = getattr(source, class_name)(facts, **shim.family_facts(spec))
    return _AdapterFamily(facts, family) if spec.lora and not spec.op.own_kind else family
