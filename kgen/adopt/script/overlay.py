"""Sends what a script writes to a scratch folder, where the script finds it again.

A script may open a log or save a checkpoint before its first step, over those of a real run.
"""

import builtins
import functools
import importlib
import importlib.util
import io
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
DEVICES = "/dev", "/proc", "/sys"
CACHES = (
    *("~/.cache", "$XDG_CACHE_HOME", "$HF_HOME", "$TORCH_HOME"),
    *("~/.triton", "$TRITON_HOME/.triton", "$TRITON_CACHE_DIR"),
)
# These write in C. Each has the place of its path among its arguments, and the keyword for it.
NATIVE_WRITERS = (
    ("torch", "save", 1, "f"),
    ("sqlite3", "connect", 0, "database"),
    ("safetensors.torch", "save_file", 1, "filename"),
)
# These may read in C, and must find what was written.
NATIVE_READERS = ("torch", "load", 0, "f"), ("safetensors", "safe_open", 0, "filename")
# Python's audit events that change a file, and how many of their arguments are paths.
CHANGES = {"os.mkdir": 1, "os.remove": 1, "os.rmdir": 1, "os.truncate": 1, "os.rename": 2}

_stat, _lstat, _mkdir, _listdir, _rmtree = os.stat, os.lstat, os.mkdir, os.listdir, shutil.rmtree


def _succeeds(function: Callable, path: str) -> bool:
    try:
        function(path)
    except (OSError, ValueError):
        return False
    return True


class Overlay:
    def __init__(self, scratch: Path) -> None:
        self.copies = str(scratch / "files")
        caches = [Path(os.path.expandvars(x)).expanduser() for x in CACHES]
        caches = [x for x in caches if x.is_absolute() and not Path.cwd().is_relative_to(x)]
        self.open_folders = tuple(f"{x}/" for x in (scratch, *DEVICES, *caches))
        self.removed: set[str] = set()

    def guarded(self, path: Any) -> str | None:
        """The whole path, if it is one of the user's. An open file's number is none."""
        if not isinstance(path, str | bytes | os.PathLike) or path in ("", ":memory:"):
            return None
        whole = os.path.abspath(os.fsdecode(path))
        return None if f"{whole}/".startswith(self.open_folders) else whole

    def is_removed(self, whole: str) -> bool:
        return any(f"{whole}/".startswith(f"{each}/") for each in self.removed)

    def to_read(self, path: Any) -> Any:
        if (whole := self.guarded(path)) is None:
            return path
        copy = self.copies + whole
        is_own_folder = _succeeds(_stat, f"{whole}/.")
        is_copied = _succeeds(_lstat, copy) and not is_own_folder
        return copy if is_copied or self.is_removed(whole) else path

    def to_write(self, path: Any, keeps_content: bool = True) -> Any:
        if (whole := self.guarded(path)) is None:
            return path
        copy, folder = self.copies + whole, os.path.dirname(whole)
        if os.path.isdir(folder):  # Or the script gets the error that it would have got.
            os.makedirs(self.copies + folder, exist_ok=True)
        if self.to_read(path) != copy:
            if os.path.isdir(whole):
                os.makedirs(copy, exist_ok=True)
            elif keeps_content and os.path.isfile(whole):
                shutil.copyfile(whole, f"{self.copies}.draft")
                os.replace(f"{self.copies}.draft", copy)
        return copy

    def to_fill(self, path: Any, keeps_content: bool = True) -> Any:
        """A link, even one that the script has made, may lead to a file of the user's."""
        return self.to_write(os.path.realpath(path) if self.guarded(path) else path, keeps_content)

    def to_remove(self, path: Any) -> Any:
        copy = self.to_write(path)
        self.removed.update(filter(None, [self.guarded(path)]))
        return copy

    def install(self) -> None:
        read, write, remove = self.to_read, self.to_write, self.to_remove
        for name in "stat", "lstat", "access", "scandir", "readlink", "chdir":
            _redirect(os, name, read)
        for name in "mkdir", "chmod", "utime", "truncate":
            _redirect(os, name, write)
        for name in "remove", "unlink", "rmdir":
            _redirect(os, name, remove)
        for name in "rename", "replace":
            _redirect(os, name, remove, functools.partial(write, keeps_content=False))
        _redirect(os, "link", write, write)
        _redirect(os, "symlink", lambda target: target, write)
        _redirect(shutil, "rmtree", remove)
        self.install_openers()
        sys.addaudithook(self.refuse_the_rest)
        # The readers come first, since safetensors.torch keeps the safe_open that it imports.
        for functions, way in (NATIVE_READERS, read), (NATIVE_WRITERS, self.to_fill):
            for module, name, place, keyword in functions:
                if importlib.util.find_spec(module.partition(".")[0]):
                    _redirect_one(importlib.import_module(module), name, place, keyword, way)

    def install_openers(self) -> None:
        open_file, open_number = io.open, os.open

        @functools.wraps(open_file)
        def file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            is_written = bool(set(mode) & set("wax+"))
            file = self.to_fill(file, "w" not in mode) if is_written else self.to_read(file)
            return open_file(file, mode, *args, **kwargs)

        @functools.wraps(open_number)
        def number(path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None) -> int:
            if dir_fd is None:
                path = self.to_fill(path) if flags & WRITING else self.to_read(path)
            return open_number(path, flags, mode, dir_fd=dir_fd)

        def listdir(path: Any = ".") -> list:
            names, whole = _listdir(self.to_read(path)), self.guarded(path)
            if whole and not isinstance(path, bytes) and _succeeds(_listdir, self.copies + whole):
                names = [*{*names, *_listdir(self.copies + whole)}]
                return [name for name in names if os.path.lexists(f"{whole}/{name}")]
            return names

        vars(builtins)["open"] = vars(io)["open"] = file
        vars(os).update(open=number, listdir=listdir)

    def refuse_the_rest(self, event: str, args: tuple) -> None:
        """For a library that took one of these functions before it was replaced."""
        if event == "open":
            paths = args[:1] if args[2] & WRITING else ()
        elif event in CHANGES and (event == "os.truncate" or args[-1] in (None, -1)):
            paths = args[: CHANGES[event]]
        else:
            return
        if path := next(filter(None, map(self.guarded, paths)), None):
            raise PermissionError(f"kgen adopt does not let the script change {path}")


def _redirect(owner: Any, name: str, *ways: Callable) -> None:
    """Each of `ways` maps one of the function's leading arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if all(value is None for key, value in kwargs.items() if key.endswith("dir_fd")):
            args = *(way(x) for way, x in zip(ways, args, strict=False)), *args[len(ways) :]
        return original(*args, **kwargs)

    setattr(owner, name, redirected)


def _redirect_one(owner: Any, name: str, place: int, keyword: str, way: Callable) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if keyword in kwargs:
            kwargs[keyword] = way(kwargs[keyword])
        return original(*(way(x) if i == place else x for i, x in enumerate(args)), **kwargs)

    setattr(owner, name, redirected)
