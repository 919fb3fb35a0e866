"""A module's public function, as templates/public.py.jinja prints it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kgen.spec import interface
from kgen.spec.flags import canonical_command
from kgen.spec.variant import DTYPES, Spec


@dataclass(frozen=True)
class Public:
    spec: Spec

    @cached_property
    def parameters(self) -> list[interface.Parameter]:
        return interface.parameters(self.spec)

    @property
    def function(self) -> str:
        return self.spec.function

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.parameters]

    @property
    def declared(self) -> list[str]:
        return interface.declare(self.parameters)

    @property
    def declared_bare(self) -> list[str]:
        return interface.declare(self.parameters, annotated=False)

    @property
    def passed(self) -> list[str]:
        return interface.passed(self.parameters)

    @property
    def tensors(self) -> list[str]:
        """Those that every call has."""
        return [each.name for each in self.parameters if each.annotation == "Tensor"]

    @property
    def optional_tensors(self) -> list[str]:
        return [each.name for each in self.parameters if each.annotation == "Tensor | None"]

    @property
    def numbers(self) -> list[str]:
        return [each.name for each in self.parameters if each.annotation == "float"]

    @property
    def declared_inputs(self) -> list[str]:
        """The epilogue's, as a layer's forward declares them."""
        return interface.declare(self._inputs)

    @property
    def passed_inputs(self) -> list[str]:
        return interface.passed(self._inputs)

    @property
    def dtypes(self) -> list[str]:
        return [f"torch.{DTYPES[dtype]}" for dtype in self.spec.dtypes]

    @property
    def shape_table(self) -> list[str]:
        shapes = interface.shapes(self.spec)
        width = max(12, *map(len, shapes))
        return [f"{name:{width}} {shape}" for name, shape in shapes.items()]

    def or_first(self, optional: Iterable[str]) -> list[str]:
        """For a test of tensors: each of these, or the first operand in place of None."""
        return [f"{self.spec.op.operands[0]} if {name} is None else {name}" for name in optional]

    def advice(self, what: str, **changes: Any) -> str:
        """What to tell a caller whom a module with these changes would serve."""
        other = replace(self.spec, **changes)
        imported = f"import {other.function} from {other.name}"
        return f"For every {what}, {imported} after you run: {canonical_command(other)}"

    @property
    def _inputs(self) -> list[interface.Parameter]:
        return [each for each in self.parameters if each.keyword_only and each.default is None]
