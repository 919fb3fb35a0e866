"""Which lines are rewritten, and into what. No script runs here."""

import subprocess
import textwrap
from pathlib import Path

import pytest

from kgen.adopt.imports import Importing
from kgen.adopt.script import edits
from kgen.adopt.script.source import Source

EVERY_LINE = range(100)
START = "import torch\ndef forward(self, x):\n"


def rewritten(body, find):
    """The body's lines are joined by ` | `, and ` > ` starts one that is indented."""
    text = textwrap.indent(body.replace(" | ", "\n").replace(" > ", "\n    "), "    ")
    source = Source(Path("model.py"), f"{START}{text}\n".encode())
    patched = source.with_edits(filter(None, find(source)), ["import fused"]).decode()
    lines = textwrap.dedent(patched.partition("(self, x):\n")[2]).strip()
    return lines.replace("\n    ", " > ").replace("\n", " | ")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("x = f(n(x), m, k=1) + x  # é", "x = fused.residual(n, f)(x, m, k=1)  # é"),
        ("return x + s.d(s.f[0](s.n(x)))", "return fused.residual(s.n, s.f[0], s.d)(x)"),
        ("x = x + f(F.rms_norm(x, (x.size(-1),)))", "x = fused.residual(fused.rms_norm, f)(x)"),
        (
            "skip = x | x = n(x) | x = f(x) | x = d(x) | x = x + skip | skip = x",
            "x = fused.residual(n, f, d)(x) | skip = x",
        ),
        ("h = f(n(x), m) | return x + h", "return fused.residual(n, f)(x, m)"),
        ("x = y + f(n(x))", None),
        ("x = x + f(n(x, 2))", None),
        ("x = x + f(F.rms_norm(x, x.shape[-2:]))", None),
        ("x = x + g()(n(x))", None),
        ("x += f(n(x))", None),
        ("h = n(x) | x = x + f(h, h)", None),
        ("h = n(x) | x = x + f(h) | return x, h", None),
        ("x = n(x) | x = x + f(x)", None),
        ("h = n(x); g = 1 | x = x + f(h)", None),
        ("h = x | for f in fs: > g(h) > h = n(x) > x = x + f(h)", None),
    ],
)
def test_a_residual(before, after):
    assert rewritten(before, lambda x: edits.residuals(x, EVERY_LINE)) == (after or before)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("y = F.relu(F.linear(x, w)) * 2", "y = fused.activated(F.linear, F.relu)(x, w) * 2"),
        (
            "y = torch.addmm(b, x, w).relu()",
            "y = fused.activated(torch.addmm, torch.relu)(b, x, w)",
        ),
        ("y = F.silu((x + 1) @ w)", "y = fused.activated(torch.matmul, F.silu)(x + 1, w)"),
        ("x = addmm(b, x, w) | x = a(x)", "x = fused.activated(addmm, a)(b, x, w)"),
        (
            "y = addmm(b, x, w) | return a(y) if on else y",
            "y = fused.activated(addmm, a if on else None)(b, x, w) | return y",
        ),
        (
            "x = addmm(b, x, w) | if i < len(ws): > x = a(x)",
            "x = fused.activated(addmm, a if i < len(ws) else None)(b, x, w)",
        ),
        ("y = addmm(b, x, w) | z = a(y) | return y + z", None),
        ("y = addmm(b, x, w) | if y.ndim == 2: > y = a(y)", None),
        ("y = addmm(b, x, w) | if draw(): > y = a(y)", None),
        ("y = addmm(b, x, w) | if on: > y = a(y) | else: > y = -y", None),
    ],
)
def test_an_activation(before, after):
    assert rewritten(before, lambda x: edits.activations(x, 3, "")) == (after or before)


@pytest.mark.parametrize(
    ("before", "called", "after"),
    [
        ("y = self.out(self.ln(x)).float()", "out", "y = fused.head(self.out)(self.ln(x)).float()"),
        ("y = x @ self.e.weight.T", "", "y = fused.head(torch.matmul)(x, self.e.weight.T)"),
        ("y = self.out(x) + other.out(x)", "out", None),
    ],
)
def test_a_head(before, called, after):
    assert rewritten(before, lambda x: [edits.head(x, 3, called)]) == (after or before)


@pytest.mark.parametrize("start", ["", '"""Doc."""\n', "import torch\n"])
def test_the_import_comes_before_a_decorator_that_goes_in_the_same_place(start):
    function = "def apply_rope(x):\n    return x\n"
    source = Source(Path("model.py"), (start + function).encode())
    patched = source.with_edits(edits.rotations(source, EVERY_LINE), ["import fused"])
    assert patched.decode().endswith(f"import fused\n@fused.rope\n{function}")


@pytest.mark.parametrize("name", ["model.py", "my model.py"])
@pytest.mark.parametrize(
    "text",
    [
        "import torch\r\n\r\ndef f(x):\r\n    return x + g(n(x))\r\n",
        "\ufeffimport torch\ndef f(x):\n    return x + g(n(x))",
        '"""Doc."""\n\x0c\ndef f(x, fused):\n\t"ü"; return x + g(n(x))\n',
    ],
    ids=["crlf", "bom and no last newline", "no import and a clash"],
)
def test_git_applies_the_patch_in_any_folder_of_a_repo(tmp_path, name, text):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    path = tmp_path / "project" / name
    path.parent.mkdir()
    path.write_bytes(text.encode())
    source = Source(path, text.encode())
    new = source.with_edits(edits.residuals(source, EVERY_LINE), ["from ops.swap import fused"])
    patch = "".join(source.diff(new, name)).encode()
    subprocess.run(["git", "apply"], input=patch, cwd=path.parent, check=True)
    assert path.read_bytes() == new and new.count(b"\r") in (0, new.count(b"\n"))
    patched = Source(path, new)
    assert [edit.method for edit in patched.earlier_edits()] == ["residual"]
    assert patched.fused == ("kgen_fused" if "fused" in text else "fused")


def test_the_import_works_from_the_scripts_folder(tmp_path):
    script = tmp_path / "src" / "train.py"
    inside, outside = (Importing(x / "ops", script.parent) for x in (script.parent, tmp_path))
    assert inside.lines("fused", script) == ["from ops.swap import fused"]
    assert outside.lines("fused", script)[2:] == [
        "sys.path.append(os.path.join(os.path.dirname(__file__), '../ops'))",
        "from swap import fused",
    ]
