"""Makes a module plan as it would on a card that has neither TMA nor PDL."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from kgen.cases.jobs import Target
from kgen.runtime.tools import _machine_of

ARCH = "sm_80"


class PointerTarget(Target):
    """It changes its module for good, so no other target may share its file."""

    def function(self, module: ModuleType) -> Callable[..., Any]:
        machine = _machine_of(module)
        machine.gpu = lambda *args: type(machine).gpu(machine, *args)._replace(arch=ARCH)
        return super().function(module)
