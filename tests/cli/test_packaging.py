"""kgen as it is installed, and modules as they are shipped."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def python(*arguments, **options) -> subprocess.CompletedProcess:
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.slow
def test_a_wheel_built_from_the_source_distribution_emits_and_adopts(kgen, tmp_path):
    pytest.importorskip("build.env")  # Plain `build` could be the checkout's folder.
    pytest.importorskip("setuptools", minversion="77")
    source = tmp_path / "source"
    for folder in ("kgen", "templates"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", "*ruff*")
        )
    shipped = {
        path.relative_to(source).as_posix().replace("templates/", "kgen_templates/")
        for path in source.rglob("*.*")
    }
    for name in ("pyproject.toml", "LICENSE"):
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--no-isolation", "--outdir", "dist", str(source))
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        assert shipped <= set(wheel.namelist())
        wheel.extractall("installed")
    # -S leaves out the editable install, which would stand in for any file that the wheel lacks.
    path = os.pathsep.join(["installed", *sys.path])
    command = "emit mm --no-backward --stdout"
    printed = python("-S", "-m", "kgen", *command.split(), env=os.environ | {"PYTHONPATH": path})
    assert printed.stdout == kgen(command)
    pytest.importorskip("transformers")
    Path("config.json").write_text('{"model_type": "llama", "num_hidden_layers": 1}')
    python("-S", "-m", "kgen", "adopt", "config.json", env=os.environ | {"PYTHONPATH": path})
    assert "18 files checked: all current" in kgen("check generated")


@pytest.mark.slow
def test_a_module_imports_from_a_zip_that_holds_its_source(kgen):
    kgen("emit mul_relu --no-backward -o app/alone")
    kgen("emit mul_relu --no-backward -o app/shared --shared")
    for folder in ("app", "app/alone", "app/shared"):
        Path(folder, "__init__.py").touch()
    archive = shutil.make_archive("shipped", "zip", base_dir="app")
    shutil.rmtree("app")
    imports = "import app.alone.mul_relu_bf16, app.shared.mul_relu_bf16"
    python("-c", imports, env=os.environ | {"PYTHONPATH": archive})
