"""Python runs this first in each process of a scan, whose PYTHONPATH names this folder.

The script imports torch itself, since it may first set variables that torch reads only once.
Nothing in this folder imports kgen, which a process that the script starts may not have.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

FOLDER = os.path.dirname(__file__)


def run_if_found(name: str, folders: list[str]) -> None:
    if (spec := PathFinder.find_spec(name, folders)) and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


class AfterTorch:
    """A finder that starts the recorder as soon as torch has been imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        specs = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            import_torch = spec.loader.exec_module

            def import_and_record(module: ModuleType) -> None:
                import_torch(module)
                sys.meta_path.remove(self)
                run_if_found("recorder", [FOLDER])

            spec.loader.exec_module = import_and_record
        return spec


if __name__ == "sitecustomize":
    sys.path.remove(FOLDER)
    sys.meta_path.insert(0, AfterTorch())
    run_if_found("sitecustomize", sys.path)  # The one that this file hides.
