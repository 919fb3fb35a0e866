"""The linker, and the rules of kgen/runtime/ that keep it simple."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import black
import pytest

from kgen.codegen import link, render
from kgen.spec.flags import parse_command

RUNTIME = Path(link.__file__).parents[1] / "runtime"
FILES = [
    ".".join(("kgen", "runtime", *path.relative_to(RUNTIME).with_suffix("").parts))
    for path in sorted(RUNTIME.rglob("[!_]*.py"))
]
COMMANDS = [
    "mlp --lora --dtype any --cpu torch",
    "mlp --no-backward --activation relu_squared",
    "qkv --lora",
    "scaled_mm --math int8",
    "scaled_mm --math fp8 --activation gelu --dtype fp32 --cpu torch",
    "linear --math fp8 --weights fp8 --lora",
    "linear --math int8 --no-backward",
    "mlp --math int8 --weights int8",
    "qkv --math fp8 --lora",
    "mm --no-backward",
    "baddbmm --dtype any --activation gelu --cpu torch",
    "addmm --bias row --dtype fp32 --batch-invariant",
    "linear --dtype fp16 --activation silu --no-backward",
    "linear --weights fp8 --dtype any --activation gelu",
    "linear --weights int8 --dtype fp16",
    "linear --weights int4 --dtype fp32 --no-backward",
    "linear --weights int4 --lora --dtype any",
    "linear --lora --dtype fp32 --no-backward",
    "swiglu --dtype any --activation relu",
    "swiglu --no-backward",
    "mul_relu --no-backward",
    'pointwise --name f --epilogue "x ** y" --input y:row',
    'linear_cross_entropy --dtype any --name f --epilogue "tanh(x / t)" --input t:scalar',
    "linear_cross_entropy --no-backward",
    'linear_log_probs --dtype any --name f --epilogue "tanh(x / t)" --input t:scalar',
    "grouped_mm --dtype any --no-backward",
    "experts --dtype any --activation gelu",
    "experts --no-backward",
    "experts --lora",
    "mlp --weights nf4 --lora",
    "qkv --weights int8 --dtype any --no-backward --cpu torch",
    "linear --weights nf4 --activation gelu",
]


def linked(imports, body):
    return link.link(f'"""A file."""\n{imports}\n{link.PLACE}{body}\n')


def defined(text):
    return [name for node in ast.parse(text).body for name in link._bound_names(node)]


def test_it_copies_what_is_reached_with_its_comments_and_after_what_it_needs():
    text = linked("from kgen.runtime.planner.chunks import _chunk_rows", "rows = _chunk_rows")
    assert defined(text) == ["_padded", "_chunk_rows", "rows"]
    assert "# So that each row of terms starts on a cache line." in text
    assert "# ---- Padded rows, and how many tokens of a loss are taken at a time" in text
    exec(text, scope := {})
    assert scope["rows"](50_000, 2, False, 2**30) == 10_624


def test_it_gathers_the_imports_that_are_used_and_drops_the_rest():
    imports = "import sys\nimport os\nfrom kgen.runtime.planner.problems import *"
    text = linked(imports, "import json\nsize = _coarse(len(os.sep + json.dumps(0)))")
    assert text.startswith('"""A file."""\nimport json\nimport math\nimport os\n#')
    assert defined(text) == ["_coarse", "size"]


def test_a_quoted_annotation_is_a_use():
    text = linked("from kgen.runtime.planner.tiles import _Tile", 'def f() -> "_Tile": ...')
    assert defined(text) == ["_Tile", "f"]


def test_a_shared_module_binds_only_what_it_names_itself():
    source = f"from kgen.runtime.planner.chunks import *\n{link.PLACE}rows = _chunk_rows\n"
    assert link.bind(source, "_rt").splitlines() == [
        "from typing import Any",
        "_chunk_rows: Any = _rt._chunk_rows",
        "rows = _chunk_rows",
    ]


def test_each_top_level_name_of_the_runtime_is_private_and_unique():
    names = Counter(name for file in FILES for name in link.source_of(file).by_name)
    assert [name for name, count in names.items() if count > 1 or name[0] != "_"] == []


@pytest.mark.parametrize("file", FILES)
def test_the_runtimes_docstrings_fit_as_headings(file):
    title, *rest = link.source_of(file).docstring.splitlines()
    assert len(title) <= 81 and all(len(line) <= 86 for line in rest)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_module_defines_each_name_once_and_uses_it(command):
    spec = parse_command(command)
    text = render.render_module(spec)
    private = [name for name in defined(text) if re.match("_[^_]", name)]
    assert len(private) == len(set(private))
    used = link._uses(ast.parse(text))
    assert [name for name in private if name not in used] == []


def test_some_module_reaches_each_definition_of_the_shared_runtime():
    modules = [render.render_module(parse_command(command)) for command in COMMANDS]
    reached = {name for text in modules for name in defined(text)}
    # Only an expression or a header with tuning calls these.
    for file in ("kernels.elementwise", "planner.tuned", "launch.tuning"):
        reached.update(link.source_of(f"kgen.runtime.{file}").by_name)
    assert set(defined(render.render_runtime())) - reached == {"_VERSION"}


def test_ruff_finds_no_fault_in_any_of_those_modules(tmp_path):
    """Such as a name that a template uses and does not import."""
    pytest.importorskip("ruff")
    for number, command in enumerate(COMMANDS):
        text = render.formatted(render.render_module(parse_command(command)))
        (tmp_path / f"module_{number}.py").write_text(text)
    for words in (["check", "--extend-select", "B,I,UP"], ["format", "--diff"]):
        command = [sys.executable, "-m", "ruff", *words, "--isolated", "--no-cache", tmp_path]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout


def test_the_runtime_is_laid_out_as_black_would():
    """It is copied as it is. The shims and the swap in generated/ are held to Black by lint."""
    text = render.formatted(render.render_runtime())
    assert black.format_str(text, mode=black.Mode()) == text
