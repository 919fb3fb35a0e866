"""Runs kgen, modules and shims as a user does, for the tests and for the recording alike."""

import importlib.util
import itertools
import json
import os
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from click.testing import CliRunner
from release_records import stored_modules

from kgen.cli import main

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODULES_AT_HAND = {"mm_bf16", "addmm", "linear_gelu_tanh_bf16", "experts_bf16", "linear_int4_bf16"}
LLAMA = {"model_type": "llama", "num_hidden_layers": 1, "tie_word_embeddings": True}
FILES_AT_HAND = {
    "cases.csv": "op,m,n,k,layout,dtype,bias,suite\nmm,64,64,64,NT,bf16,,mine\n",
    "config.json": json.dumps(LLAMA),
    "train.py": "import sys\nsys.exit(len(sys.argv) - 1)\n",
}

_serial = itertools.count()


def kgen(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def adopt(adopted, folder):
    """Runs the command of an adopted folder, on a config that it puts beside the folder."""
    config = folder.with_suffix(".json")
    config.write_text(json.dumps(adopted.recipe["config"]))
    return kgen("adopt", config, "-o", folder, *adopted.recipe["flags"].split())


@cache
def load(path):
    spec = importlib.util.spec_from_file_location(f"promised_{next(_serial)}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def shim_of(module_path):
    return module_path.with_stem(f"{module_path.stem}_precompile")


def python_files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.py")}


def outcome_of_command(command, release, folder):
    """The exit code and the new files of a command line, run in `folder` with no GPU.

    So `bench` and `tune` exit 1 if they accept their flags, and 2 if they do not.
    """
    for stored in stored_modules(release):
        if stored.name in MODULES_AT_HAND:
            stored.unpack(folder)
    for name, text in FILES_AT_HAND.items():
        (folder / name).write_text(text)
    before, home = python_files(folder), Path.cwd()
    os.chdir(folder)
    try:
        with mock.patch("torch.cuda.is_available", lambda: False):
            result = kgen(*shlex.split(command)[1:])
    finally:
        os.chdir(home)
    return " ".join([f"exit {result.exit_code}", *sorted(python_files(folder).keys() - before)])


def outcomes_of_shims(runs, cache_folder):
    """Each run is a module's path and a use of its shim, as script_run_shims.py reads it."""
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache_folder)}
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("script_run_shims.py")],
        input=json.dumps([(str(shim_of(path)), use) for path, use in runs]),
        env=os.environ | env | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
