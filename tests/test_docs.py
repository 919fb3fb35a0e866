"""The docs' links resolve, and the guides run as they are written."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
GUIDES = ROOT / "docs/guides"
PAGES = [ROOT / "README.md", *ROOT.glob("CONTRIBUTING.md"), *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them, which numbers the headings that repeat."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text("utf-8")), re.MULTILINE)
    slugs = Counter(re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings)
    return {f"{slug}-{i}" if i else slug for slug, count in slugs.items() for i in range(count)}


def relative_links(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", page.read_text("utf-8")))
    return [link for link in re.findall(r"\]\(([^)\s]+)", prose) if not re.match(r"\w+:", link)]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_resolve(page):
    assert [link for link in relative_links(page) if not resolves(page, link)] == []


INTERPRETER = f"""
import runpy
runpy.run_path({str(ROOT / "tests/kernels/interpreter_patch.py")!r})["apply"]()
"""
SEED = "import torch\ntorch.manual_seed(0)\n"

# A guide's modules run through torch on the CPU. Without that flag, their kernels must run.
on_both_paths = pytest.mark.parametrize(
    "interpreted", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["torch", "kernels"]
)


class Guide:
    """A guide's files and commands, in the current folder."""

    def __init__(self, name, kgen, interpreted=False):
        pytest.importorskip("torch")
        pytest.importorskip("triton")
        self.kgen, self.interpreted = kgen, interpreted
        self.blocks = FENCE.findall((GUIDES / name).read_text("utf-8"))
        self.loose_code = ""  # The blocks whose first line names no file.
        for code in self.texts("python"):
            if named := re.match(r"# (\S+\.py)\n", code):
                Path(named[1]).parent.mkdir(exist_ok=True)
                Path(named[1]).write_text(code)
            else:
                self.loose_code += code

    def texts(self, language):
        return [text for kind, text in self.blocks if kind == language]

    def commands(self, verb):
        lines = "".join(self.texts("sh")).replace("\\\n", "").splitlines()
        found = [line.removeprefix("kgen ") for line in lines if line.startswith(f"kgen {verb}")]
        assert found, f"the guide has no `kgen {verb}`"
        return found

    def emit(self):
        for command in self.commands("emit"):
            self.kgen(command.replace(" --cpu torch", "") if self.interpreted else command)

    def run(self, code):
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        if self.interpreted:
            code = INTERPRETER + SEED + code
            environment["TRITON_INTERPRET"] = "1"
        else:
            code = SEED + code
        command = [sys.executable, "-c", code]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout


OLD_KERNEL = """
def triton_addmm_fwd(x, w, y):
    return y + x @ w

def triton_addmm_bwd(x, w, dz, is_y_1d):
    return dz @ w.T, x.T @ dz, dz.sum(0) if is_y_1d else dz
"""
AUTOGRAD_AGREES = """
torch.testing.assert_close(z, torch.addmm(y.double(), x.double(), w.double()).bfloat16())
torch.testing.assert_close(w.grad, x.double().sum(0)[:, None].expand_as(w).bfloat16())
torch.testing.assert_close(y.grad, torch.full_like(y, len(x)))
"""
TIME_ON_THE_CPU = """
import pathlib, sys, triton.testing
triton.testing.do_bench = lambda call: (call(), 1.0)[1]
sys.argv = ["time_addmm.py", "32,48,16"]
exec(pathlib.Path(sys.argv[0]).read_text().replace('"cuda"', '"cpu"'))
"""


@on_both_paths
def test_replacing_a_kernel(kgen, interpreted):
    guide = Guide("replace-a-kernel.md", kgen, interpreted)
    Path("myapp/old_addmm.py").write_text(OLD_KERNEL)
    guide.emit()
    code = "import check_addmm\n" + guide.loose_code + AUTOGRAD_AGREES + TIME_ON_THE_CPU
    output = guide.run(code)
    assert "agree with torch on cpu" in output
    assert "myapp.old_addmm: forward" in output and "myapp.addmm: forward" in output
    kgen(*guide.commands("check"))


@on_both_paths
def test_fusing_a_model(kgen, interpreted):
    guide = Guide("fuse-your-own-model.md", kgen, interpreted)
    guide.emit()
    assert "agrees with the plain one on cpu" in guide.run(guide.loose_code + "import check\n")


@pytest.mark.slow
def test_the_scan_prints_what_the_guide_shows(kgen):
    guide = Guide("fuse-your-own-model.md", kgen)
    (command,), (shown,) = guide.commands("scan"), guide.texts("")
    assert shown in kgen(command)


@pytest.mark.parametrize("name", ["replace-a-kernel.md", "fuse-your-own-model.md"])
def test_measuring_lacks_only_a_gpu(kgen, monkeypatch, name):
    """Wrong flags or shapes would exit 2, before the command looks for a GPU."""
    guide = Guide(name, kgen)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    guide.emit()
    for command in guide.commands("bench") + guide.commands("tune"):
        assert "needs a GPU" in kgen(command, exit_code=1)
