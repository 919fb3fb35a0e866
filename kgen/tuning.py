"""The results of `kgen tune`, and their form in a generated file's header."""

from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Entry:
    """What runs one kind of product, on one GPU, over a range of M."""

    @classmethod
    def parse(cls, text: str) -> "Entry":
        raise NotImplementedError
