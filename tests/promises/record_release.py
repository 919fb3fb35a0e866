"""Records what a release does, by running it. Run it once, on the commit that is released:

    cp -r tests/promises/releases/PREVIOUS tests/promises/releases/VERSION
    python tests/promises/record_release.py

Before the second step, put what is new in the release into the copy, in place of what is there.

File            You write                          This script writes
modules.json    commands, and lines of tuning
files.tar.xz                                       each module and its shim
interface.json                                     kgen's flags, and the files' signatures
calls.tsv       a module, a GPU and a call         the tuning that serves each product
commands.tsv    a command line                     its exit code and its new files
shims.tsv       a module, and a use of its shim    the outcome
names.json      words                              those that an op refuses or gets wrong

The lines of tuning are not timed. Each has a tile that no planner would pick, with 2 or 16 warps,
so that a miss is seen. They go into a header, and the release's `kgen update` writes the files.
In modules.json, `saved` names what a user's repo then did to them, and `slow` marks their tests.
"""

import io
import json
import shlex
import tarfile
import tempfile
from pathlib import Path

import black
import conftest  # noqa: F401  It sets up Triton's interpreter.
from as_a_user import kgen, load, outcome_of_command, outcomes_of_shims, python_files, shim_of
from chosen_names import OPS, fault_of_inputs, fault_of_name, in_batches
from public_interface import callables_of, flags_of_commands, written_signature
from release_records import Stored, read_json, read_table, stored_modules
from tuned_calls import served

SAVED = {
    "with a banner": lambda text: f"# Copyright Müller & Söhne.\n# Licence: MIT\n\n{text}",
    "with a docstring": lambda text: f'"""Kernels of our own.\n\nAsk first.\n"""\n{text}',
    "with CRLF": lambda text: text.replace("\n", "\r\n"),
    "with a BOM": lambda text: f"\ufeff{text}",
    "wrapped anew": lambda text: black.format_str(text, mode=black.Mode(line_length=120)),
}


def write_files(stored, folder):
    path, recipe = folder / f"{stored.name}.py", stored.recipe
    assert kgen(*shlex.split(recipe["command"])[1:], "-o", folder).exit_code == 0
    lines = path.read_text("utf-8").splitlines(keepends=True)
    lines[2:2] = [f"# Tuned: {entry}\n" for entry in recipe.get("tuned", [])]
    path.write_text("".join(lines), "utf-8")
    assert kgen("update", path, shim_of(path)).exit_code == 0
    for file in (path, shim_of(path)):
        for change in recipe.get("saved", []):
            file.write_bytes(SAVED[change](file.read_bytes().decode()).encode())
    return path


def write_archive(path, files):
    with tarfile.open(path, "w:xz") as archive:
        for name, content in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n", "utf-8")


def fill_last_column(path, outcomes_of):
    heading = path.read_text("utf-8").splitlines()[0]
    rows = [row[: heading.count("\t")] for row in read_table(path)]
    lines = ["\t".join([*row, x]) for row, x in zip(rows, outcomes_of(rows), strict=True)]
    path.write_text("\n".join([heading, *lines]) + "\n", "utf-8")


def record_names(path, new_folder):
    words = read_json(path)["words"]
    names = {op: [x for x in words.split() if fault_of_name(op, x, new_folder())] for op in OPS}
    inputs = {
        op: [
            word
            for batch in in_batches(words.split())
            if fault_of_inputs(op, batch, new_folder())
            for word in batch
            if fault_of_inputs(op, [word], new_folder())
        ]
        for op in OPS
        if op != "swiglu"
    }
    unusable = {
        flag: {op: " ".join(found) for op, found in by_op.items()}
        for flag, by_op in (("--name", names), ("--input", inputs))
    }
    write_json(path, {"words": words, "unusable": unusable})


def record(release, scratch):
    def new_folder():
        return Path(tempfile.mkdtemp(dir=scratch))

    def serve(name, gpu, call):
        return served(load(paths[name]), Stored(release, name).recipe["tuned"], gpu, call)

    def run(command):
        return outcome_of_command(command, release, new_folder())

    folder = new_folder()
    paths = {stored.name: write_files(stored, folder) for stored in stored_modules(release)}
    assert kgen("check", folder).exit_code == 0
    write_archive(release / "files.tar.xz", python_files(folder))
    modules = {
        name: {label: written_signature(x) for label, x in callables_of(path).items()}
        for name, path in paths.items()
    }
    write_json(release / "interface.json", {"flags": flags_of_commands(), "modules": modules})
    fill_last_column(release / "calls.tsv", lambda rows: [serve(*row) for row in rows])
    fill_last_column(release / "commands.tsv", lambda rows: [run(*row) for row in rows])
    fill_last_column(
        release / "shims.tsv",
        lambda rows: outcomes_of_shims([(paths[name], use) for name, use in rows], new_folder()),
    )
    record_names(release / "names.json", new_folder)


if __name__ == "__main__":
    version = kgen("--version").output.split()[-1]
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(__file__).parent / "releases" / version, scratch)
