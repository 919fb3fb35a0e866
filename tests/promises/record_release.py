"""Records what a release does, by running it. Run it once, on the commit that is released:

    cp -r tests/promises/releases/PREVIOUS tests/promises/releases/VERSION
    python tests/promises/record_release.py

Before the second step, put what is new in the release into the copy, in place of what is there.

File            You write                          This script writes
modules.json    commands, and lines of tuning
adopted.json    configs, flags and tuning
files.tar.xz                                       those modules, and the adopted folders
states.pt                                          each quantised layer's state and its results
interface.json                                     kgen's flags, and the files' signatures
calls.tsv       a module, a GPU and a call         the tuning that serves each product
commands.tsv    a command line                     its exit code and its new files
shims.tsv       a module, and a use of its shim    the outcome

The lines of tuning are not timed. Each has a tile that no planner would pick, with 2 or 16 warps,
so that a miss is seen. They go into a header, and the release's `kgen update` writes the files.
In modules.json, `saved` names what a user's repo then did to them, `layers` lists the quantised
layers to store, and `slow` marks their tests. In adopted.json, `swaps` and `fuses` are parts of the
report of `swap`, and `shim` names a module whose shim is given the folder's cases.csv.
`quantises` marks a folder whose model's state dict must load.
"""

import io
import json
import shlex
import tarfile
import tempfile
from pathlib import Path

import black
import conftest  # noqa: F401  It sets up Triton's interpreter.
import torch
from as_a_user import adopt, kgen, load, outcome_of_command, outcomes_of_shims, shim_of
from public_interface import flags_of_commands, signatures_of
from quantised_states import make_layer, results_of
from release_records import Stored, adopted_folders, read_table, stored_modules
from tuned_calls import served

SAVED = {
    "with a banner": lambda text: f"# Copyright Müller & Söhne.\n# Licence: MIT\n\n{text}",
    "with a docstring": lambda text: f'"""Kernels of our own.\n\nAsk first.\n"""\n{text}',
    "with CRLF": lambda text: text.replace("\n", "\r\n"),
    "with a BOM": lambda text: f"\ufeff{text}",
    "wrapped anew": lambda text: black.format_str(text, mode=black.Mode(line_length=120)),
}


def add_tuning(path, entries):
    lines = path.read_text("utf-8").splitlines(keepends=True)
    lines[2:2] = [f"# Tuned: {entry}\n" for entry in entries]
    path.write_text("".join(lines), "utf-8")
    assert kgen("update", *filter(Path.exists, [path, shim_of(path)])).exit_code == 0


def write_files(stored, folder):
    path, recipe = folder / f"{stored.name}.py", stored.recipe
    assert kgen(*shlex.split(recipe["command"])[1:], "-o", folder).exit_code == 0
    add_tuning(path, recipe.get("tuned", []))
    for file in (path, shim_of(path)):
        for change in recipe.get("saved", []):
            file.write_bytes(SAVED[change](file.read_bytes().decode()).encode())
    return path


def write_adopted(adopted, parent):
    folder = parent / adopted.name
    assert adopt(adopted, folder).exit_code == 0
    for name, entries in adopted.recipe.get("tuned", {}).items():
        add_tuning(folder / f"{name}.py", entries)
    return folder / "swap.py"


def write_archive(path, folder):
    with tarfile.open(path, "w:xz") as archive:
        for file in sorted([*folder.rglob("*.py"), *folder.rglob("*.csv")]):
            member = tarfile.TarInfo(file.relative_to(folder).as_posix())
            member.size = file.stat().st_size
            archive.addfile(member, io.BytesIO(file.read_bytes()))


def layer_record(module, expression):
    layer = make_layer(module, expression)
    state = {key: tensor.cpu() for key, tensor in layer.state_dict().items()}
    return {"class": type(layer).__name__, "state": state, "results": results_of(layer)}


def record_states(release, paths):
    states = {
        stored.name: {x: layer_record(load(paths[stored.name]), x) for x in stored.recipe["layers"]}
        for stored in stored_modules(release)
        if "layers" in stored.recipe
    }
    torch.save(states, release / "states.pt")


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n", "utf-8")


def fill_last_column(path, outcomes_of):
    heading = path.read_text("utf-8").splitlines()[0]
    rows = [row[: heading.count("\t")] for row in read_table(path)]
    lines = ["\t".join([*row, x]) for row, x in zip(rows, outcomes_of(rows), strict=True)]
    path.write_text("\n".join([heading, *lines]) + "\n", "utf-8")


def record(release, scratch):
    def new_folder():
        return Path(tempfile.mkdtemp(dir=scratch))

    def serve(name, gpu, call):
        return served(load(paths[name]), Stored(release, name).recipe["tuned"], gpu, call)

    def run(command):
        return outcome_of_command(command, release, new_folder())

    folder = new_folder()
    paths = {stored.name: write_files(stored, folder) for stored in stored_modules(release)}
    swaps = {adopted.name: write_adopted(adopted, folder) for adopted in adopted_folders(release)}
    assert kgen("check", folder).exit_code == 0
    write_archive(release / "files.tar.xz", folder)
    interface = {
        "flags": flags_of_commands(),
        "modules": {name: signatures_of(path) for name, path in paths.items()},
        "adopted": {name: signatures_of(path) for name, path in swaps.items()},
    }
    write_json(release / "interface.json", interface)
    record_states(release, paths)
    fill_last_column(release / "calls.tsv", lambda rows: [serve(*row) for row in rows])
    fill_last_column(release / "commands.tsv", lambda rows: [run(*row) for row in rows])
    fill_last_column(
        release / "shims.tsv",
        lambda rows: outcomes_of_shims([(paths[name], use) for name, use in rows], new_folder()),
    )


if __name__ == "__main__":
    version = kgen("--version").output.split()[-1]
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(__file__).parent / "releases" / version, scratch)
