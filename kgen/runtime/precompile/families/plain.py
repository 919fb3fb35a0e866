"""What a family of ops may change in its shim"""

import argparse
import dataclasses
from collections.abc import Iterable

from kgen.runtime.precompile.calls import _plain_call, _SampleCall
from kgen.runtime.precompile.facts import _ModuleFacts
from kgen.runtime.precompile.requests import _Request, _Sample
from kgen.runtime.table import _TableRow


@dataclasses.dataclass(frozen=True)
class _PlainFamily:
    """Serves each op whose facts say it all. Any other family is a subclass."""

    facts: _ModuleFacts

    def add_flags(self, parser: argparse.ArgumentParser) -> None:
        """Adds the family's own flags to the command."""

    def with_flags(self) -> "_PlainFamily":
        """Takes each of those flags as a keyword, and gives a copy that holds them."""
        return self

    def size_columns(self) -> list[str]:
        """The sizes that a table's row must have."""
        return ["batch" if axis == "B" else axis.lower() for axis in self.facts.axes]

    def can_run(self, row: _TableRow) -> bool:
        """Whether the op allows the sizes of a row that fits it in all else."""
        return True

    def requests(self, request: _Request) -> Iterable[_Request]:
        """What to plan for a request. This runs before any planning."""
        yield request

    def calls(self, sample: _Sample) -> Iterable[_SampleCall]:
        """Each call has new tensors, since training changes them."""
        yield _plain_call(self.facts, sample)
