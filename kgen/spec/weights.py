"""The formats of --weights. A new one is a row here, and a file in kgen/runtime/weights/."""

from typing import NamedTuple


class Weights(NamedTuple):
    name: str
    dtype: str  # torch's name for what holds them,
    per_item: int  # and how many values each of those holds.
    scales: str  # The shapes that a scale may have.
    groups: tuple[int, ...] = ()  # How many values along K may share a scale.
    usual_group: int | None = None  # That of `quantize`. None is a scale for each row.
    may_nest: bool = False  # Whether its scales may be quantised themselves.
    has_layer: bool = True  # Without one, it is another library's to load and to quantise.

    @property
    def key(self) -> str:
        """The weight's name in a layer and in a checkpoint."""
        return "weight" if self.per_item == 1 else "weight_packed"

    @property
    def k_multiple(self) -> int:
        """What must divide K. nf4 has no scale for a whole row."""
        return self.groups[0] if self.may_nest else self.per_item

    @property
    def bits(self) -> int:
        return 8 if self.per_item == 1 else 4

    @property
    def shape(self) -> str:
        return self.packed("(N, K)")

    def packed(self, shape: str) -> str:
        return shape if self.per_item == 1 else f"{shape[:-1]} / {self.per_item})"


WEIGHTS = {
    each.name: each
    for each in (
        Weights("fp8", "float8_e4m3fn", 1, "(1,), (N, 1) or (ceil(N / 128), ceil(K / 128))"),
        Weights("int8", "int8", 1, "(1,), (N, 1) or (N, K / 128)", (128,)),
        Weights(
            "int4",
            "int32",
            8,
            "(N, 1), or (N, K / group) for a group of 32, 64 or 128",
            (32, 64, 128),
            128,
        ),
        Weights("nf4", "uint8", 2, "(N, K / 64)", (64,), 64, may_nest=True, has_layer=False),
    )
}
