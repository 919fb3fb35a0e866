"""What a shim knows of its module"""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class _ModuleFacts:
    module: str  # The name that it was emitted with.
    function: str
    axes: str  # A letter for each size of a shape, such as MNK.
    dtypes: Sequence[str]
    operands: dict[str, str]  # The axes of each.
    bias: str | None = None  # The argument's name.
    bias_forms: Sequence[str] = ()
    # The axes of the other tensors that may train. Each of them may be float32.
    inputs: dict[str, str] = dataclasses.field(default_factory=dict)
    scalars: Sequence[str] = ()
    op: str | None = None  # What it computes, where that is not its function's name.
    flags: Sequence[str] = ()  # Those that only some modules have.
    grads: Sequence[str] = ("dense", "transposed", "sum")  # The choices of --grad.
    takes_8_bits: bool = False  # Its operands come so.
    multiplies_fp8: bool = False

    @property
    def is_like_linear(self) -> bool:
        """It is called as nn.Linear is: in the layout NT, and maybe with no bias."""
        return self.takes_8_bits or "NK" in self.operands.values()

    @property
    def bias_and_inputs(self) -> list[str]:
        return [self.bias, *self.inputs] if self.bias else [*self.inputs]
