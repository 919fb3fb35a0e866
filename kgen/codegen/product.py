"""A product, as templates/product.py.jinja prints it: a K loop, and an ending for each tile."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kgen.spec.variant import Spec


class Parameter(NamedTuple):
    """What an ending takes. Its kind says how a plan supplies it, and how a kernel declares it.

    read, write  A matrix of the result's shape, which TMA may take.
    number       A float, which may be another in each call.
    constant     What Triton compiles into the kernel.
    given, size  Whatever the family's own planning passes. No kernel is specialised on a size.
    """

    name: str
    kind: Literal["read", "write", "number", "constant", "given", "size"]
    form: str = "full"  # Of a matrix: also "row" or "column", or "any" for a bias.
    label: str = ""  # The public function's name for it.
    saved: bool = False  # Of a matrix that is read: whether `_differentiate` gets it too.
    value: str = ""  # Of a constant: the expression that `_plan` gives it.


class Step(NamedTuple):
    """One call in an ending. {block} stands for the sums at hand, and {n} for their column."""

    result: str  # Empty for a step that only stores.
    call: str
    when: str = ""  # A condition that Triton settles while it compiles.
    note: str = ""  # A comment on its condition.
    if_given: str = ""  # In place of `when`: a matrix that is read or written, and may be None.

    def condition(self, is_batched: bool) -> str:
        if not self.if_given:
            return self.when
        # In a batch, _pick has turned None into a tuple of one.
        return f"len({self.if_given}) > 1" if is_batched else f"{self.if_given} is not None"

    def line(self, block: str, n: str) -> str:
        statement = f"{self.result} = {self.call}" if self.result else self.call
        return statement.format(block=block, n=n)


def change(function: str, *arguments: str, **condition: str) -> Step:
    """A step whose function takes the block and its origin, and returns another block."""
    return Step("{block}", _call(function, arguments), **condition)


def store(function: str, *arguments: str, **condition: str) -> Step:
    """A step whose function takes the block and its origin, and returns nothing."""
    return Step("", _call(function, arguments), **condition)


def _call(function: str, arguments: tuple[str, ...]) -> str:
    return f"{function}({', '.join(['{block}', 'm', '{n}', *arguments])})"


@dataclass(frozen=True)
class Ending:
    """What becomes of a tile's sums. `a + b` has the steps of both, a's first in each list.

    The steps on the whole block run first. It is then cut into strips, which need less shared
    memory on their way in and out. So whatever loads or stores a full matrix is a step on a strip.
    """

    parameters: list[Parameter] = field(default_factory=list)
    on_block: list[Step] = field(default_factory=list)
    on_strip: list[Step] = field(default_factory=list)

    def __add__(self, other: "Ending") -> "Ending":
        return Ending(
            list(dict.fromkeys(self.parameters + other.parameters)),
            self.on_block + other.on_block,
            self.on_strip + other.on_strip,
        )

    def of_kind(self, *kinds: str) -> list[Parameter]:
        return [each for each in self.parameters if each.kind in kinds]

    def names(self, *kinds: str) -> list[str]:
        return [each.name for each in self.of_kind(*kinds)]

    @property
    def variables(self) -> list[str]:
        """All but the constants, and the result `out`, which every kernel has."""
        return self.names("write") + self.names("read") + self.names("number", "given", "size")

    @property
    def constants(self) -> list[str]:
        return self.names("constant")


class Loop(NamedTuple):
    """The Triton function that sums a tile. It takes its operands, the tile's origin, a range
    of K, TILE, its own constants, and then any optional operands.
    """

    function: str
    operands: tuple[str, ...]
    constants: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()

    @property
    def parameters(self) -> list[str]:
        return [*self.operands, "m", "n", "start", "stop", "TILE", *self.constants]

    @property
    def variables(self) -> list[str]:
        return [*self.operands, *self.optional]


HALF = Loop("_multiply", ("left", "right", "narrow"))
FLOAT32 = Loop("_multiply_float32", (*HALF.operands, "raw_a", "raw_b"))


def loop_for(dtypes: tuple[str, ...]) -> Loop:
    """The one for float32 hands half precision on to the plain one."""
    return FLOAT32 if "fp32" in dtypes else HALF


def loop_for_weight(spec: Spec) -> Loop:
    wide = loop_for(spec.dtypes)
    if spec.math:  # A block's 8-bit products are stacks, with a loop of their own.
        return wide if spec.op.is_block else Loop("_multiply_with_math", wide.operands, ("SPAN",))
    if spec.weights and spec.dtype != "fp32":  # Only half precision is widened in registers.
        return Loop("_multiply_by_weight", (*wide.operands, "scale"), ("SCALES",))
    return wide


@dataclass(frozen=True)
class Product:
    name: str  # Its kernels are _NAME_kernel, _NAME_slice_kernel and _NAME_sum_kernel.
    loop: Loop
    ending: Ending
    summary: str  # The docstring of its ending.
    is_batched: bool = False
    splits: bool = True  # Whether it has the two kernels of a split K.
    is_void_if: str = ""  # When the operands do not count, so that they are not read.
    has_live_count: bool = False  # Whether a number of tokens, on the GPU, cuts it short.
    # Of two products in a row: the first lets the second start, which waits only to end a tile.
    overlap: Literal["", "first", "second"] = ""
    may_store_raw_sums: bool = True  # Whether its ending might store a block unchanged.
    ends_as: str = ""  # Another product with this ending, whose functions for it serve both.

    @property
    def ending_name(self) -> str:
        return self.ends_as or self.name

    @property
    def result_sizes(self) -> list[str]:
        return ["B", "M", "N"] if self.is_batched else ["M", "N"]

    @property
    def tile_parameters(self) -> list[str]:
        variables = [*self.loop.variables, "out", "narrow_out", *self.ending.variables]
        constants = ["TILE", *self.loop.constants, "PIECES", "GRAIN", "STRIP"]
        constants += [name for name in self.ending.constants if name not in constants]
        if self.overlap:
            constants.append("OVERLAP")
        return self._parameters(variables, ["K", "first", "tiles"], constants)

    @property
    def slice_parameters(self) -> list[str]:
        sizes = ["K", "first", "tiles", "slice_k"]
        constants = ["TILE", *self.loop.constants]
        return self._parameters([*self.loop.variables, "partials"], sizes, constants)

    @property
    def sum_parameters(self) -> list[str]:
        sizes = ["BM", "BN", "first", "tiles", "slices"]
        variables = ["partials", "out", *self.ending.variables]
        return self._parameters(variables, sizes, self.ending.constants)

    def loop_arguments(self, start: str, stop: str) -> list[str]:
        operands = map(self._matrix, self.loop.operands)
        own = *self.loop.constants, *self.loop.optional
        return [*operands, "m", "n", start, stop, "TILE", *own]

    def finish_arguments(self, out: str, strip: str) -> list[str]:
        """What a kernel passes to its ending, after the block and its origin."""
        matrices = [out, *self.ending.names("write"), *self.ending.names("read")]
        others = self.ending.names("number", "given", "size")
        return [*map(self._matrix, matrices), *others, strip, *self.ending.constants]

    def _matrix(self, name: str) -> str:
        """How a kernel finds the matrix of this name that its tile lies in."""
        return f"_pick({name}, z)" if self.is_batched else name

    def _parameters(
        self, variables: list[str], sizes: list[str], constants: list[str]
    ) -> list[str]:
        if self.has_live_count:
            variables, constants = [*variables, "live"], [*constants, "ALONG_K"]
        return [*variables, *self.result_sizes, *sizes, *as_constants([*constants, "PDL"])]


@dataclass(frozen=True)
class GroupedProduct:
    """Its rows lie in groups, whose sizes only the GPU knows."""

    name: str
    loop: Loop
    ending: Ending
    summary: str  # The docstring of its kernel.
    left: str = "_ending_at(left, end)"  # A tile's views of the operands.
    right: str = "_pick(right, group)"
    reads: tuple[str, ...] = ()  # What those take, besides the operands.
    along_k: bool = False  # Whether the groups divide K, and not M.
    ends_by_group: bool = False  # Whether its ending reads something of the group's own.
    # A tile's views of an adapter's `low` and `lora`, which are the first steps of its K loop.
    adapter: tuple[str, str] | None = None

    @property
    def place(self) -> list[str]:
        """What its ending knows of a tile's group."""
        if self.along_k:
            return ["group"]
        return ["group", "end"] if self.ends_by_group else ["end"]

    @property
    def parameters(self) -> list[str]:
        thin, first_step = (["low", "lora"], ["FIRST_K"]) if self.adapter else ([], [])
        variables = ["left", "right", *thin, "table", *self.reads, "out", *self.ending.variables]
        sizes = ["M", "N"] if self.along_k else ["N", "K"]
        constants = ["TILE", "WIDTH", "STRIP", *first_step, *self.ending.constants, "PDL"]
        return [*variables, *sizes, *as_constants(constants)]

    @property
    def loop_operands(self) -> list[str]:
        """A tile is one block, and no operand is copied."""
        views = {"left": "a", "right": "b", "narrow": "None", "raw_a": "a", "raw_b": "b"}
        return [views[name] for name in self.loop.operands]


def as_constants(names: list[str]) -> list[str]:
    return [f"{name}: tl.constexpr" for name in names]
